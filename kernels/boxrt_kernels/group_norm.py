"""GroupNorm, the first half of `norm_conv` and `group_norm_linear`.

Given its input's moments, it is a small reduction and one pass, which also applies SiLU and
concatenates a skip connection.
"""

import torch
from torch import Tensor
from torch.nn import functional

from boxrt_kernels.gpu_info import MEDIUM_ROW_COUNT
from boxrt_kernels.language import ceil_div, jit, next_power_of_two, tl
from boxrt_kernels.launch import launch
from boxrt_kernels.layers import GroupNorm
from boxrt_kernels.moments import ColumnMoments, merge_moments

_COLS = 64
_MOMENTS_PER_PROGRAM, _MOMENTS_PER_WARP = 2048, 256  # moments held in registers


def group_norm_torch(x: Tensor, norm: GroupNorm, skip: Tensor | None = None) -> Tensor:
    if skip is not None:
        x = torch.cat([x, skip], -1)
    # PyTorch loses precision with a large mean in two ways: its channels-last kernel takes
    # uncentred moments, and on a GPU it rounds them to the input's type.
    exact = torch.promote_types(x.dtype, torch.float32)
    samples = (
        x.reshape(_count_samples(x, norm), -1, x.shape[-1]).transpose(1, 2).contiguous().to(exact)
    )
    out = functional.group_norm(
        samples, norm.groups, norm.weight.to(exact), norm.bias.to(exact), norm.eps
    )
    return out.to(x.dtype).transpose(1, 2).contiguous().view(x.shape)


def launch_group_norm(
    x: Tensor, norm: GroupNorm, skip: Tensor | None = None, *, silu: bool
) -> Tensor:
    x, skip = x.contiguous(), None if skip is None else skip.contiguous()
    samples, pixels = _count_samples(x, norm), x.shape[2] * x.shape[3]
    frames = x.shape[1] if norm.over_frames else 1
    channels, skip_channels = x.shape[-1], 0 if skip is None else skip.shape[-1]
    moments, skip_moments = (
        ColumnMoments.from_tensor(x),
        None if skip is None else ColumnMoments.from_tensor(skip),
    )

    affine = x.new_empty((samples, 2, channels + skip_channels), dtype=torch.float32)
    group_block = next_power_of_two((channels + skip_channels) // norm.groups)
    chunks = next_power_of_two(frames * moments.values.shape[1])
    chunk_block = max(1, min(max(chunks, 8), _MOMENTS_PER_PROGRAM // group_block))
    launch(
        _affine_kernel,
        samples * norm.groups,
        moments=moments.values,
        chunk=moments.chunk,
        channels=channels,
        skip_moments=skip_moments and skip_moments.values,
        skip_chunk=skip_moments and skip_moments.chunk,
        skip_channels=skip_channels,
        frames=frames,
        pixels=pixels,
        groups=norm.groups,
        weight=norm.weight,
        bias=norm.bias,
        eps=norm.eps,
        affine=affine,
        CHUNKS=chunk_block,
        GROUP=group_block,
        num_warps=min(8, ceil_div(chunk_block * group_block, _MOMENTS_PER_WARP)),
    )

    out = x.new_empty((*x.shape[:-1], channels + skip_channels))
    span = frames * pixels
    rows = 16 if span <= 16 else 64 if samples * span > MEDIUM_ROW_COUNT else 32
    col_tiles = ceil_div(channels, _COLS) + ceil_div(skip_channels, _COLS)
    launch(
        _apply_kernel,
        samples * ceil_div(span, rows) * col_tiles,
        x=x,
        channels=channels,
        skip=skip,
        skip_channels=skip_channels,
        affine=affine,
        out=out,
        span=span,
        SILU=silu,
        BLOCK_M=rows,
        BLOCK_N=_COLS,
    )
    return out


def _count_samples(x: Tensor, norm: GroupNorm) -> int:
    return x.shape[0] if norm.over_frames else x.shape[0] * x.shape[1]


@jit
def _merge_group_moments(
    moments: tl.tensor,
    chunk: tl.tensor,
    channels: tl.tensor,
    first_col: tl.tensor,
    size: tl.tensor,
    sample: tl.tensor,
    frames: tl.tensor,
    pixels: tl.tensor,
    CHUNKS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Count, mean and M2 of a group's channels within one input; the range may be empty."""
    per_frame = tl.cdiv(pixels, chunk)
    chunks = frames * per_frame
    start, end = tl.maximum(first_col, 0), tl.minimum(first_col + size, channels)
    cols = start + tl.arange(0, GROUP)[None, :]
    moments += sample * chunks * 2 * channels
    # Running moments are elementwise, so that there is one cross-thread reduction, at the end.
    count = tl.zeros((CHUNKS, 1), tl.float32)
    mean = tl.zeros((CHUNKS, GROUP), tl.float32)
    m2 = tl.zeros((CHUNKS, GROUP), tl.float32)
    for first in range(0, chunks, CHUNKS):
        index = first + tl.arange(0, CHUNKS)[:, None]
        mask = (index < chunks) & (cols < end)
        pointers = moments + index.to(tl.int64) * 2 * channels + cols
        rows = tl.where(index < chunks, tl.minimum(chunk, pixels - index % per_frame * chunk), 0)
        chunk_mean, chunk_m2 = tl.load(pointers, mask, 0.0), tl.load(pointers + channels, mask, 0.0)
        count, mean, m2 = merge_moments(count, mean, m2, rows.to(tl.float32), chunk_mean, chunk_m2)
    total = tl.maximum(end - start, 0).to(tl.float32) * (frames * pixels)
    group_mean = tl.sum(count * mean) / tl.maximum(total, 1.0)
    delta = tl.where(cols < end, mean - group_mean, 0.0)
    return total, group_mean, tl.sum(m2 + count * delta * delta)


@jit(do_not_specialize=["frames", "pixels", "groups"])
def _affine_kernel(
    moments: tl.tensor,
    chunk: tl.tensor,
    channels: tl.tensor,
    skip_moments: tl.tensor,
    skip_chunk: tl.tensor,
    skip_channels: tl.tensor,
    frames: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    affine: tl.tensor,
    CHUNKS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """One group of one sample, as a scale and a shift for each channel."""
    total_cols = channels + skip_channels
    size = total_cols // groups
    sample = (tl.program_id(0) // groups).to(tl.int64)
    first_col = tl.program_id(0) % groups * size
    cols = first_col + tl.arange(0, GROUP)
    in_group = tl.arange(0, GROUP) < size
    gamma = tl.load(weight + cols, in_group, 0.0).to(tl.float32)
    offset = tl.load(bias + cols, in_group, 0.0).to(tl.float32)

    # fmt: off
    count, mean, m2 = _merge_group_moments(
        moments, chunk, channels, first_col, size, sample, frames, pixels, CHUNKS, GROUP)
    if skip_moments is not None:
        skip_count, skip_mean, skip_m2 = _merge_group_moments(
            skip_moments, skip_chunk, skip_channels, first_col - channels, size, sample, frames,
            pixels, CHUNKS, GROUP)
        count, mean, m2 = merge_moments(count, mean, m2, skip_count, skip_mean, skip_m2)
    # fmt: on
    scale = gamma * tl.rsqrt(m2 / count + eps)
    pointers = affine + sample * 2 * total_cols + cols
    tl.store(pointers, scale, in_group)
    tl.store(pointers + total_cols, offset - mean * scale, in_group)


@jit
def _apply_kernel(
    x: tl.tensor,
    channels: tl.tensor,
    skip: tl.tensor,
    skip_channels: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    span: tl.tensor,
    SILU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    own_tiles, row_tiles = tl.cdiv(channels, BLOCK_N), tl.cdiv(span, BLOCK_M)
    col_tiles = own_tiles + tl.cdiv(skip_channels, BLOCK_N)
    col_tile, row_tile = tl.program_id(0) % col_tiles, tl.program_id(0) // col_tiles
    sample = (row_tile // row_tiles).to(tl.int64)
    tokens = row_tile % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = (sample * span + tokens)[:, None]

    source, source_cols, first_out_col = x, channels, 0
    if skip is not None:  # noqa: SIM102 (a compile-time condition, then a run-time one)
        if col_tile >= own_tiles:
            source, source_cols, first_out_col = skip, skip_channels, channels
            col_tile -= own_tiles
    cols = col_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (tokens < span)[:, None] & (cols < source_cols)[None, :]
    block = tl.load(source + rows * source_cols + cols[None, :], mask, 0.0).to(tl.float32)

    total_cols = channels + skip_channels
    pointers = affine + sample * 2 * total_cols + first_out_col + cols
    scale = tl.load(pointers, cols < source_cols, 0.0)
    shift = tl.load(pointers + total_cols, cols < source_cols, 0.0)
    block = block * scale[None, :] + shift[None, :]
    if SILU:
        block = tl.fdiv(block, 1.0 + tl.exp(-block))
    out_pointers = out + rows * total_cols + (first_out_col + cols)[None, :]
    tl.store(out_pointers, block.to(out.dtype.element_ty), mask)
