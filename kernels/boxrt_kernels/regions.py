"""Regions bind prompt tokens to boxes, by scaling each pixel's attention to those tokens.

An object's tokens get the factor `coverage * exp(boost * coverage * (1 - box area))`, where
`coverage` is the fraction of the pixel inside its box. Factors add where objects share a token, and
the factor of every other token is 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxrt_kernels.language import jit, tl

MAX_OBJECTS = 16  # the minimum K of a matmul on tensor cores


class Regions(NamedTuple):
    boxes: Tensor  # [batch, frames, MAX_OBJECTS, 4]: xyxy as fractions, in fp32
    words: Tensor  # [batch, MAX_OBJECTS, tokens]: 1 at an object's tokens, in fp32


def compute_region_bias(
    regions: Regions, boost: Tensor, height: int, width: int, keys: int
) -> Tensor:
    """The factors as logits, [batch, frames, pixels, keys]. Keys past the prompt get 0."""
    x0, y0, x1, y1 = regions.boxes[:, :, None, None].unbind(-1)
    image_rows, columns = (
        torch.arange(side, device=x0.device)[:, None] for side in (height, width)
    )
    coverage = _compute_coverage_torch(
        y0 * height, y1 * height, image_rows[:, None]
    ) * _compute_coverage_torch(x0 * width, x1 * width, columns)
    factors = coverage * torch.exp(boost * coverage * (1 - (x1 - x0) * (y1 - y0)))
    words = functional.pad(regions.words, (0, keys - regions.words.shape[-1]))[:, None]
    token_factors = factors.flatten(2, 3) @ words + (1 - words.amax(2, keepdim=True))
    return token_factors.clamp(min=1e-30).log()


def _compute_coverage_torch(start: Tensor, end: Tensor, cell: Tensor) -> Tensor:
    """A box smaller than a cell counts in full, so that coarse levels still represent it."""
    overlap = (torch.minimum(end, cell + 1) - torch.maximum(start, cell)).clamp(min=0)
    return overlap / (end - start).clamp(1e-6, 1.0)


@jit
def _compute_coverage(start: tl.tensor, end: tl.tensor, cell: tl.tensor) -> tl.tensor:
    overlap = tl.maximum(tl.minimum(end, cell + 1.0) - tl.maximum(start, cell), 0.0)
    return overlap / tl.minimum(tl.maximum(end - start, 1e-6), 1.0)


@jit
def compute_object_factors(
    boxes: tl.tensor,
    boost: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    MAX_OBJECTS: tl.constexpr,
) -> tl.tensor:
    """[rows, MAX_OBJECTS], where `rows` are flat pixel indices over the batch."""
    frame, image_row, column = rows // (height * width), rows // width % height, rows % width
    pointers = boxes + (frame[:, None] * MAX_OBJECTS + tl.arange(0, MAX_OBJECTS)[None, :]) * 4
    x0, y0, x1, y1 = (
        tl.load(pointers),
        tl.load(pointers + 1),
        tl.load(pointers + 2),
        tl.load(pointers + 3),
    )
    coverage = _compute_coverage(y0 * height, y1 * height, image_row.to(tl.float32)[:, None])
    coverage *= _compute_coverage(x0 * width, x1 * width, column.to(tl.float32)[:, None])
    return coverage * tl.exp(tl.load(boost) * coverage * (1.0 - (x1 - x0) * (y1 - y0)))


@jit
def compute_token_bias(
    factors: tl.tensor,
    words: tl.tensor,
    token_count: tl.tensor,
    first_key: tl.tensor,
    BLOCK_KV: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """Logits in base 2, [rows, BLOCK_KV], from one video's token masks."""
    objects, keys = (
        tl.arange(0, factors.shape[1])[:, None],
        first_key + tl.arange(0, BLOCK_KV)[None, :],
    )
    token_mask = tl.load(words + objects * token_count + keys, keys < token_count, 0.0)
    token_factors = tl.dot(factors, token_mask, input_precision="ieee" if EXACT else "tf32")
    return tl.log2(tl.maximum(token_factors + (1.0 - tl.max(token_mask, 0))[None, :], 1e-30))
