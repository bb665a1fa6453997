"""Partial moments that a kernel writes with its output, so that the next norm skips a pass.

M2 is the sum of squared deviations from the chunk's own mean, so nothing cancels when the
mean is large. Chunks are merged in a fixed order, with no atomics, so results are deterministic.
"""

from dataclasses import dataclass
from math import gcd

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from boxrt_kernels.language import ceil_div, jit, tl
from boxrt_kernels.launch import launch

_MIN_CHUNK_SIZE = 16  # below this, writing the moments costs more than reading the values again
_BLOCK = 64


@dataclass(frozen=True)
class RowMoments:
    """For LayerNorm: each token's moments over chunks of `chunk` channels."""

    values: Tensor  # [chunks, (mean, M2), tokens]
    chunk: int

    @classmethod
    def empty(cls, x: Tensor, chunk: int) -> RowMoments:
        shape = ceil_div(x.shape[-1], chunk), 2, x.shape[:-1].numel()
        return cls(x.new_empty(shape, dtype=torch.float32), chunk)

    @classmethod
    def from_tensor(cls, x: Tensor) -> RowMoments:
        """The moments attached to `x` by its producer, or else newly computed ones."""
        if isinstance(moments := get_attached_moments(x), cls):
            return moments
        moments = cls.empty(x, _BLOCK)
        chunks, _, tokens = moments.values.shape
        launch(
            _row_moments_kernel,
            ceil_div(tokens, _BLOCK) * chunks,
            x=x,
            moments=moments.values,
            total_rows=tokens,
            total_cols=x.shape[-1],
            BLOCK=_BLOCK,
        )
        return moments


@dataclass(frozen=True)
class ColumnMoments:
    """For GroupNorm: each channel's moments over chunks of `chunk` pixels of one frame."""

    values: Tensor  # [batch x frames, chunks, (mean, M2), channels]
    chunk: int

    @classmethod
    def empty(cls, x: Tensor, chunk: int) -> ColumnMoments:
        batch_size, frames, height, width, channels = x.shape
        shape = batch_size * frames, ceil_div(height * width, chunk), 2, channels
        return cls(x.new_empty(shape, dtype=torch.float32), chunk)

    @classmethod
    def allocate_for_tiles(cls, x: Tensor, pixels: int, tile_rows: int) -> ColumnMoments | None:
        """A buffer for a producer's moments, if its tiles can be split at frame boundaries."""
        chunk = gcd(pixels, tile_rows)
        return cls.empty(x, chunk) if chunk >= _MIN_CHUNK_SIZE else None

    @classmethod
    def from_tensor(cls, x: Tensor) -> ColumnMoments:
        """The moments attached to `x` by its producer, or else newly computed ones."""
        if isinstance(moments := get_attached_moments(x), cls):
            return moments
        moments = cls.empty(x, _BLOCK)
        frames, chunks, _, channels = moments.values.shape
        launch(
            _column_moments_kernel,
            frames * chunks * ceil_div(channels, _BLOCK),
            x=x,
            moments=moments.values,
            pixels=x.shape[2] * x.shape[3],
            total_cols=channels,
            BLOCK=_BLOCK,
        )
        return moments


Moments = RowMoments | ColumnMoments

# Keyed by identity and freed with the tensor. Ops never write to their inputs, so none goes stale.
_attached_moments = WeakTensorKeyDictionary()


def attach_moments(x: Tensor, moments: Moments | None) -> Tensor:
    _attached_moments[x] = moments
    return x


def get_attached_moments(x: Tensor) -> Moments | None:
    moments: Moments | None = _attached_moments.get(x)
    return moments


@jit
def merge_moments(
    count: tl.tensor,
    mean: tl.tensor,
    m2: tl.tensor,
    chunk_count: tl.tensor,
    chunk_mean: tl.tensor,
    chunk_m2: tl.tensor,
) -> tl.tensor:
    """Chan's update. Either side may be empty."""
    merged = count + chunk_count
    fraction = chunk_count / tl.maximum(merged, 1.0)
    delta = chunk_mean - mean
    return merged, mean + delta * fraction, m2 + chunk_m2 + delta * delta * (count * fraction)


@jit
def load_row_norm(
    moments: tl.tensor,
    rows: tl.tensor,
    total_rows: tl.tensor,
    channels: tl.tensor,
    chunk: tl.tensor,
    eps: tl.tensor,
) -> tl.tensor:
    """LayerNorm's mean and 1 / sigma for each row."""
    count = 0.0
    mean = tl.zeros(rows.shape, tl.float32)
    m2 = tl.zeros(rows.shape, tl.float32)
    for first in range(0, channels, chunk):
        size = tl.minimum(chunk, channels - first).to(tl.float32)
        count, mean, m2 = merge_moments(
            count, mean, m2, size, tl.load(moments + rows), tl.load(moments + total_rows + rows)
        )
        moments = moments + total_rows + total_rows  # in 64 bits, as 2 * total_rows would not be
    return mean, tl.rsqrt(m2 / count + eps)


@jit
def _sum_rows(block: tl.tensor, cols_remaining: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    if cols_remaining is not None:
        block = tl.where(
            tl.arange(FIRST, FIRST + block.shape[1])[None, :] < cols_remaining, block, 0.0
        )
    return tl.sum(block, 1)


@jit
def store_row_moments(
    moments: tl.tensor,
    chunk: tl.tensor,
    rows: tl.tensor,
    total_rows: tl.tensor,
    block: tl.tensor,
    side: tl.tensor,
    cols_remaining: tl.tensor,
) -> None:
    """One chunk: `block` and any `side` block after it, up to any `cols_remaining`."""
    WIDTH: tl.constexpr = block.shape[1] if side is None else block.shape[1] + side.shape[1]
    total = _sum_rows(block, cols_remaining, 0)
    if side is not None:
        total += _sum_rows(side, cols_remaining, block.shape[1])
    mean = total / (WIDTH if cols_remaining is None else tl.minimum(cols_remaining, WIDTH))
    centred = block - mean[:, None]
    m2 = _sum_rows(centred * centred, cols_remaining, 0)
    if side is not None:
        side_centred = side - mean[:, None]
        m2 += _sum_rows(side_centred * side_centred, cols_remaining, block.shape[1])
    pointers = moments + chunk.to(tl.int64) * 2 * total_rows + rows
    tl.store(pointers, mean, rows < total_rows)
    tl.store(pointers + total_rows, m2, rows < total_rows)


@jit
def store_column_moments(
    moments: tl.tensor,
    block: tl.tensor,
    first_row: tl.tensor,
    cols: tl.tensor,
    total_rows: tl.tensor,
    total_cols: tl.tensor,
    CHUNK: tl.constexpr,
    PHASES: tl.constexpr,
) -> None:
    """Split `block` into whole chunks. With phases, each stores every PHASES-th chunk."""
    CHUNKS: tl.constexpr = block.shape[0] // CHUNK
    pointers = moments + (first_row // CHUNK).to(tl.int64) * (2 * PHASES) * total_cols + cols
    mask = cols < total_cols
    if CHUNKS == 1:
        mean = tl.sum(block, 0) * (1 / CHUNK)
        centred = block - mean[None, :]
        m2 = tl.sum(centred * centred, 0)
    else:
        chunks = tl.reshape(block, (CHUNKS, CHUNK, block.shape[1]))
        mean = tl.sum(chunks, 1) * (1 / CHUNK)
        centred = chunks - mean[:, None, :]
        m2 = tl.sum(centred * centred, 1)
        chunk = tl.arange(0, CHUNKS)[:, None]
        pointers = pointers[None, :] + chunk * (2 * PHASES) * total_cols
        mask = mask[None, :] & (first_row + chunk * CHUNK < total_rows)
    tl.store(pointers, mean, mask)
    tl.store(pointers + total_cols, m2, mask)


@jit
def _row_moments_kernel(
    x: tl.tensor,
    moments: tl.tensor,
    total_rows: tl.tensor,
    total_cols: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    chunks = tl.cdiv(total_cols, BLOCK)
    chunk = tl.program_id(0) % chunks
    rows = tl.program_id(0) // chunks * BLOCK + tl.arange(0, BLOCK)
    cols = chunk * BLOCK + tl.arange(0, BLOCK)
    mask = (rows < total_rows)[:, None] & (cols < total_cols)[None, :]
    block = tl.load(x + rows.to(tl.int64)[:, None] * total_cols + cols[None, :], mask, 0.0)
    cols_remaining = total_cols - chunk * BLOCK
    store_row_moments(moments, chunk, rows, total_rows, block.to(tl.float32), None, cols_remaining)


@jit
def _column_moments_kernel(
    x: tl.tensor, moments: tl.tensor, pixels: tl.tensor, total_cols: tl.tensor, BLOCK: tl.constexpr
) -> None:
    col_tiles, chunks = tl.cdiv(total_cols, BLOCK), tl.cdiv(pixels, BLOCK)
    chunk = (tl.program_id(0) // col_tiles).to(tl.int64)
    cols = tl.program_id(0) % col_tiles * BLOCK + tl.arange(0, BLOCK)
    first_pixel = chunk % chunks * BLOCK
    count = tl.minimum(pixels - first_pixel, BLOCK)
    rows = chunk // chunks * pixels + first_pixel + tl.arange(0, BLOCK)
    mask = (tl.arange(0, BLOCK) < count)[:, None] & (cols < total_cols)[None, :]
    block = tl.load(x + rows[:, None] * total_cols + cols[None, :], mask, 0.0).to(tl.float32)
    mean = tl.sum(block, 0) / count.to(tl.float32)
    centred = tl.where(mask, block - mean[None, :], 0.0)
    pointers = moments + chunk * 2 * total_cols + cols
    tl.store(pointers, mean, cols < total_cols)
    tl.store(pointers + total_cols, tl.sum(centred * centred, 0), cols < total_cols)
