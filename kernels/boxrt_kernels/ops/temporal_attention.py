"""LayerNorm, the QKV matmul, and each pixel's attention over its frames, with no transpose."""

from dataclasses import dataclass

from torch import Tensor

from boxrt_kernels.flash import (
    FlashTile,
    compute_score_scale,
    get_flash_tiles,
    launch_flash,
    pad_to_dot_size,
)
from boxrt_kernels.gpu_info import MEDIUM_ROW_COUNT, GpuInfo
from boxrt_kernels.language import TensorDescriptor, ceil_div, jit, tl
from boxrt_kernels.launch import is_tma_aligned, launch
from boxrt_kernels.layers import NormLinear
from boxrt_kernels.matmul.epilogue import add_bias
from boxrt_kernels.matmul.kernel import load_input, load_weight
from boxrt_kernels.moments import RowMoments, load_row_norm
from boxrt_kernels.op import LIBRARY, Op, Variant
from boxrt_kernels.ops.norm_linear import norm_linear, norm_linear_torch
from boxrt_kernels.sdpa import attend

_MAX_FUSED_HEAD_SIZE = 64  # three accumulators of wider heads do not fit in registers


@dataclass(frozen=True)
class FusedTile:
    """Attention as the epilogue of its own matmul. `rows` holds all frames of a few pixels."""

    rows: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None


@dataclass(frozen=True)
class TwoPassVariant:
    problem: Variant
    flash: FlashTile


def temporal_attention_torch(x: Tensor, layer: NormLinear, head_size: int) -> Tensor:
    batch_size, frames, height, width, _ = x.shape
    by_pixel = norm_linear_torch(x, layer).permute(0, 2, 3, 1, 4).flatten(0, 2)
    query, key, value = by_pixel.chunk(3, -1)
    attended = attend(query, key, value, head_size).reshape(batch_size, height, width, frames, -1)
    return attended.permute(0, 3, 1, 2, 4).contiguous()


def _launch(variant: Variant, x: Tensor, layer: NormLinear, head_size: int) -> Tensor:
    if isinstance(variant, FusedTile):
        return _launch_fused(variant, x.contiguous(), layer, head_size)
    if isinstance(variant, TwoPassVariant):
        qkv = norm_linear.launch(variant.problem, x, layer)
        frames, pixels = x.shape[1], x.shape[2:4].numel()
        return launch_flash(variant.flash, qkv, head_size=head_size, length=frames, spacing=pixels)
    return temporal_attention_torch(x, layer, head_size)


def _get_variants(gpu: GpuInfo, x: Tensor, layer: NormLinear, head_size: int) -> list[Variant]:
    frames = x.shape[1]
    flash = get_flash_tiles(gpu, x, frames, head_size)[0]
    split = [TwoPassVariant(problem, flash) for problem in norm_linear.variants(gpu, x, layer)]
    fused = []
    if head_size <= _MAX_FUSED_HEAD_SIZE:
        fused = [tile for tile in _get_fused_tiles(gpu, x) if frames <= tile.rows]
    # With fewer rows, one wide matmul has a higher occupancy than a matmul per head.
    many_rows = x.shape[:-1].numel() > MEDIUM_ROW_COUNT
    return [*fused, *split, LIBRARY] if many_rows else [*split, *fused, LIBRARY]


def _get_fused_tiles(gpu: GpuInfo, x: Tensor) -> list[FusedTile]:
    if x.itemsize > 2:
        return [FusedTile(32, 16, warps=4, stages=2)]
    if gpu.is_hopper:
        return [
            FusedTile(64, 64, warps=4, stages=2, tma=True, registers=168),  # three programs per SM
            FusedTile(64, 64, warps=4, stages=3, tma=True),
            FusedTile(128, 64, warps=8, stages=4, tma=True),
        ]
    return [FusedTile(64, 32, warps=4, stages=3), FusedTile(128, 32, warps=8, stages=3)]


temporal_attention = Op("temporal_attention", temporal_attention_torch, _launch, _get_variants)


def _launch_fused(tile: FusedTile, x: Tensor, layer: NormLinear, head_size: int) -> Tensor:
    batch_size, frames, height, width, channels = x.shape
    out = x.new_empty((*x.shape[:-1], len(layer.bias) // 3))
    moments, weight, block_d = (
        RowMoments.from_tensor(x),
        layer.weight.contiguous(),
        pad_to_dot_size(head_size),
    )
    tile_pixels = tile.rows // frames
    tma = tile.tma and is_tma_aligned(weight)
    launch(
        _fused_kernel,
        batch_size * ceil_div(height * width, tile_pixels) * (out.shape[-1] // head_size),
        x=x,
        channels=channels,
        norm_moments=moments.values,
        norm_chunk=moments.chunk,
        norm_eps=layer.eps,
        weight=TensorDescriptor.from_tensor(weight, [block_d, tile.depth]) if tma else weight,
        weight_sums=layer.weight_sums,
        bias=layer.bias,
        out=out,
        total_rows=x.shape[:-1].numel(),
        total_cols=out.shape[-1],
        pixels=height * width,
        SCALE=compute_score_scale(head_size),
        FRAMES=frames,
        PIXELS=tile_pixels,
        HEAD_SIZE=head_size,
        BLOCK_D=block_d,
        BLOCK_M=tile.rows,
        BLOCK_K=tile.depth,
        EVEN_K=channels % tile.depth == 0,
        TMA=tma,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    return out


@jit(do_not_specialize=["norm_chunk", "pixels"])
def _fused_kernel(
    x: tl.tensor,
    channels: tl.tensor,
    norm_moments: tl.tensor,
    norm_chunk: tl.tensor,
    norm_eps: tl.tensor,
    weight: tl.tensor,
    weight_sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total_rows: tl.tensor,
    total_cols: tl.tensor,
    pixels: tl.tensor,
    SCALE: tl.constexpr,
    FRAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """One head of PIXELS pixels: a single score matrix, masked block-diagonally by pixel."""
    heads, pixel_tiles = total_cols // HEAD_SIZE, tl.cdiv(pixels, PIXELS)
    head = tl.program_id(0) % heads * HEAD_SIZE
    first_pixel = tl.program_id(0) // heads % pixel_tiles * PIXELS
    batch_index = tl.program_id(0) // (heads * pixel_tiles)
    frame, pixel = tl.arange(0, BLOCK_M) // PIXELS, tl.arange(0, BLOCK_M) % PIXELS
    # Padding rows repeat valid ones; they are neither attended to nor stored.
    image_row = batch_index * FRAMES + tl.minimum(frame, FRAMES - 1)
    rows = image_row * pixels + tl.minimum(first_pixel + pixel, pixels - 1)
    mean, scale = load_row_norm(norm_moments, rows, total_rows, channels, norm_chunk, norm_eps)

    query = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    key = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    value = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    k_indices = tl.arange(0, BLOCK_K)[None, :]
    pointers = x + rows.to(tl.int64)[:, None] * channels + k_indices
    weight_rows = 3 * total_cols
    # fmt: off
    for k_offset in range(0, channels, BLOCK_K):
        k_remaining = channels - k_offset
        a = load_input(pointers + k_offset, k_indices, k_remaining, None, EVEN_K)
        to_query = load_weight(weight, head, k_offset, k_remaining, weight_rows, channels,
                               BLOCK_D, BLOCK_K, EVEN_K, TMA)
        query = tl.dot(a, to_query, query, input_precision="ieee")
        to_key = load_weight(weight, total_cols + head, k_offset, k_remaining, weight_rows,
                             channels, BLOCK_D, BLOCK_K, EVEN_K, TMA)
        key = tl.dot(a, to_key, key, input_precision="ieee")
        to_value = load_weight(weight, 2 * total_cols + head, k_offset, k_remaining, weight_rows,
                               channels, BLOCK_D, BLOCK_K, EVEN_K, TMA)
        value = tl.dot(a, to_value, value, input_precision="ieee")
    # fmt: on

    cols, in_head = head + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_D) < HEAD_SIZE
    query = add_bias(query, cols, in_head, bias, weight_sums, mean, scale)
    key = add_bias(key, total_cols + cols, in_head, bias, weight_sums, mean, scale)
    value = add_bias(value, 2 * total_cols + cols, in_head, bias, weight_sums, mean, scale)
    if HEAD_SIZE < BLOCK_D:
        query, key = tl.where(in_head[None, :], query, 0.0), tl.where(in_head[None, :], key, 0.0)

    DTYPE: tl.constexpr = out.dtype.element_ty
    scores = tl.dot(query.to(DTYPE), key.to(DTYPE).T, input_precision="ieee") * SCALE
    score_mask = (pixel[:, None] == pixel[None, :]) & (frame < FRAMES)[None, :]
    scores = tl.where(score_mask, scores, float("-inf"))
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    attended = tl.dot(weights.to(DTYPE), value.to(DTYPE), input_precision="ieee")
    attended /= tl.sum(weights, 1)[:, None]
    row_mask = (frame < FRAMES) & (first_pixel + pixel < pixels)
    out_pointers = out + rows.to(tl.int64)[:, None] * total_cols + cols[None, :]
    tl.store(out_pointers, attended.to(DTYPE), row_mask[:, None] & in_head[None, :])
