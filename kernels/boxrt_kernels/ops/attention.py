"""A frame's tokens attending to each other, to each other and the boxes, or to the text."""

import torch
from torch import Tensor

from boxrt_kernels.flash import get_flash_tiles, launch_flash
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.op import LIBRARY, Op, Variant
from boxrt_kernels.regions import Regions, compute_region_bias
from boxrt_kernels.sdpa import attend, attend_with_bias

_MIN_CUDNN_LENGTH = 256  # from this length, cuDNN is faster on Hopper without box keys


def box_attention_torch(qkv: Tensor, boxes: Tensor | None, head_size: int) -> Tensor:
    """`boxes` is [batch, frames, slots, keys and values]; with none this is self-attention."""
    query, key, value = qkv.flatten(2, 3).flatten(0, 1).chunk(3, -1)
    if boxes is not None:
        box_key, box_value = boxes.flatten(0, 1).chunk(2, -1)
        key, value = torch.cat([key, box_key], 1), torch.cat([value, box_value], 1)
    return attend(query, key, value, head_size).reshape(*qkv.shape[:-1], -1)


def _launch_box_attention(
    variant: Variant, qkv: Tensor, boxes: Tensor | None, head_size: int
) -> Tensor:
    if variant == LIBRARY:
        return box_attention_torch(qkv, boxes, head_size)
    pixels = qkv.shape[2:4].numel()
    return launch_flash(variant, qkv, head_size=head_size, length=pixels, extra=boxes)


def _box_attention_variants(
    gpu: GpuInfo, qkv: Tensor, boxes: Tensor | None, head_size: int
) -> list[Variant]:
    pixels = qkv.shape[2:4].numel()
    tiles = get_flash_tiles(gpu, qkv, pixels, head_size)
    if boxes is None and gpu.is_hopper and pixels >= _MIN_CUDNN_LENGTH:
        return [LIBRARY, *tiles]
    return [*tiles, LIBRARY]


box_attention = Op(
    "box_attention", box_attention_torch, _launch_box_attention, _box_attention_variants
)


def text_attention_torch(
    query: Tensor,
    text: Tensor,
    head_size: int,
    regions: Regions | None = None,
    boost: Tensor | None = None,
) -> Tensor:
    """`text` is [batch, tokens, keys and values]. `regions` come with their `boost`, a scalar."""
    (key, value), tokens = text.chunk(2, -1), query.flatten(1, 3)
    if regions is None or boost is None:
        return attend(tokens, key, value, head_size).reshape(query.shape)
    bias = compute_region_bias(regions, boost, query.shape[2], query.shape[3], text.shape[1])
    return attend_with_bias(tokens, key, value, head_size, bias.flatten(1, 2)).reshape(query.shape)


def _launch_text_attention(
    variant: Variant,
    query: Tensor,
    text: Tensor,
    head_size: int,
    regions: Regions | None = None,
    boost: Tensor | None = None,
) -> Tensor:
    if variant == LIBRARY:
        return text_attention_torch(query, text, head_size, regions, boost)
    return launch_flash(
        variant,
        query,
        head_size=head_size,
        length=query.shape[1:4].numel(),
        own_keys=False,
        extra=text,
        regions=regions,
        boost=boost,
    )


def _text_attention_variants(
    gpu: GpuInfo,
    query: Tensor,
    text: Tensor,
    head_size: int,
    regions: Regions | None = None,
    boost: Tensor | None = None,
) -> list[Variant]:
    return [*get_flash_tiles(gpu, query, query.shape[1:4].numel(), head_size), LIBRARY]


text_attention = Op(
    "text_attention", text_attention_torch, _launch_text_attention, _text_attention_variants
)
