"""The tiled matmul. A convolution is the same matmul with its rows shifted for each tap.

A tile is a main block of columns and an optional side block: block sizes are powers of two, while
256 + 64 and 128 + 32 divide the U-Net's widths. In a gated matmul the side block is the gate.
"""

from boxrt_kernels.language import jit, tl
from boxrt_kernels.matmul.epilogue import add_bias, gelu, store_block
from boxrt_kernels.moments import load_row_norm, store_row_moments


@jit
def load_input(
    pointers: tl.tensor,
    k_indices: tl.tensor,
    k_remaining: tl.tensor,
    row_mask: tl.tensor,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M, BLOCK_K] of an input, with zeros past `k_remaining` and outside any `row_mask`."""
    mask = row_mask
    if not EVEN_K:
        mask = k_indices < k_remaining if row_mask is None else row_mask & (k_indices < k_remaining)
    return tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)


@jit
def load_weight(
    weight: tl.tensor,
    first_col: tl.tensor,
    k_offset: tl.tensor,
    k_remaining: tl.tensor,
    weight_rows: tl.tensor,
    total_k: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_K, BLOCK_N] of a weight. Past `k_remaining` it is finite, and the input is zero."""
    if TMA:
        block = weight.load([first_col, k_offset]).T
    else:
        cols = tl.minimum(first_col + tl.arange(0, BLOCK_N), weight_rows - 1)
        k_indices = tl.arange(0, BLOCK_K)[:, None]
        pointers = weight + (cols[None, :] * total_k + k_indices) + k_offset
        block = tl.load(pointers) if EVEN_K else tl.load(pointers, k_indices < k_remaining, 0.0)
    return block


@jit
def _accumulate(
    acc: tl.tensor,
    side: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    side_weight: tl.tensor,
    channels: tl.tensor,
    weight_rows: tl.tensor,
    first_col: tl.tensor,
    first_side_col: tl.tensor,
    first_row: tl.tensor,
    first_tap_row: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TAPS_Y: tl.constexpr,
    TAPS_X: tl.constexpr,
    SIDE_BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    UNIFORM_TAPS: tl.constexpr,
    INPUT_TMA: tl.constexpr,
    WEIGHT_TMA: tl.constexpr,
) -> tl.tensor:
    """Add one input's matmul. Each row's first tap is `first_tap_row`, at (`top`, `left`).

    UNIFORM_TAPS means that a tap is inside the image for all rows of the tile or for none,
    which INPUT_TMA needs.
    """
    TAPS: tl.constexpr = TAPS_Y * TAPS_X
    k_blocks = tl.cdiv(channels, BLOCK_K)
    first_tap, end_tap = 0, TAPS
    if UNIFORM_TAPS and TAPS > 1:
        image_row = first_row // width % height
        first_tap, end_tap = tl.where(image_row == 0, 1, 0), tl.where(image_row == height - 1, 2, 3)
    k_indices = tl.arange(0, BLOCK_K)[None, :]
    if not INPUT_TMA:
        first_tap_pointers = x + first_tap_row.to(tl.int64)[:, None] * channels + k_indices
    for step in range(first_tap * k_blocks, end_tap * k_blocks):
        tap = step // k_blocks if TAPS > 1 else 0
        k_offset = (step - tap * k_blocks) * BLOCK_K
        k_remaining = channels - k_offset
        down, right = tap // TAPS_X, tap % TAPS_X
        if INPUT_TMA:
            # Flat on purpose: a TMA block that is reshaped and feeds two dots may race on Hopper.
            a = x.load([first_row + (down - TAPS_Y // 2) * width, k_offset])
        else:
            offset = tl.cast(down * width + right, tl.int64) * channels + k_offset
            row_mask = None
            if not UNIFORM_TAPS:
                y, x_ = top + down, left + right
                row_mask = ((y >= 0) & (y < height) & (x_ >= 0) & (x_ < width))[:, None]
            a = load_input(first_tap_pointers + offset, k_indices, k_remaining, row_mask, EVEN_K)
        weight_k = tap * channels + k_offset
        # fmt: off
        b = load_weight(weight, first_col, weight_k, k_remaining, weight_rows,
                        TAPS * channels, acc.shape[1], BLOCK_K, EVEN_K, WEIGHT_TMA)
        acc = tl.dot(a, b, acc, input_precision="ieee")
        if SIDE_BLOCK_N > 0:
            side_b = load_weight(side_weight, first_side_col, weight_k, k_remaining, weight_rows,
                                 TAPS * channels, SIDE_BLOCK_N, BLOCK_K, EVEN_K, WEIGHT_TMA)
            side = tl.dot(a, side_b, side, input_precision="ieee")
        # fmt: on
    return acc, side


@jit(do_not_specialize=["height", "width", "norm_chunk"])
def matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    side_weight: tl.tensor,
    channels: tl.tensor,
    second_x: tl.tensor,
    second_weight: tl.tensor,
    second_side_weight: tl.tensor,
    second_channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    norm_moments: tl.tensor,
    norm_chunk: tl.tensor,
    norm_eps: tl.tensor,
    weight_sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row_moments: tl.tensor,
    column_moments: tl.tensor,
    total_rows: tl.tensor,
    total_cols: tl.tensor,
    TAPS_Y: tl.constexpr,
    TAPS_X: tl.constexpr,
    STRIDE: tl.constexpr,
    PHASES: tl.constexpr,
    GATED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SIDE_BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    RAGGED_N: tl.constexpr,
    UNIFORM_TAPS: tl.constexpr,
    INPUT_TMA: tl.constexpr,
    WEIGHT_TMA: tl.constexpr,
) -> None:
    TILE_N: tl.constexpr = BLOCK_N if GATED else BLOCK_N + SIDE_BLOCK_N
    col_tiles = tl.cdiv(total_cols, TILE_N)
    col_tile = tl.program_id(0) % col_tiles
    phase = tl.program_id(0) // col_tiles % PHASES
    first_row = tl.program_id(0) // (col_tiles * PHASES) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    read_rows = tl.minimum(rows, total_rows - 1)  # rows past the end repeat the last, unstored

    out_rows = rows
    if TAPS_Y == 1:
        first_tap_row, top, left = read_rows, 0, 0
    else:
        out_height, out_width = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
        image_row, pixel = read_rows // out_width, read_rows % out_width
        top = image_row % out_height * STRIDE - TAPS_Y // 2 + phase // 2
        left = pixel * STRIDE - TAPS_X // 2 + phase % 2
        first_tap_row = (image_row // out_height * height + top) * width + left
        if PHASES > 1:
            out_rows = (2 * image_row + phase // 2) * (2 * width) + 2 * pixel + phase % 2

    weight_rows = total_cols * (2 if GATED else PHASES)
    first_col = phase * total_cols + col_tile * TILE_N
    first_side_col = first_col + (total_cols if GATED else BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    side = tl.zeros((BLOCK_M, SIDE_BLOCK_N), tl.float32) if SIDE_BLOCK_N > 0 else 0.0
    cols = col_tile * TILE_N + tl.arange(0, BLOCK_N)
    # fmt: off
    acc, side = _accumulate(
        acc, side, x, weight, side_weight, channels, weight_rows, first_col, first_side_col,
        first_row, first_tap_row, top, left, height, width, TAPS_Y, TAPS_X, SIDE_BLOCK_N, BLOCK_K,
        EVEN_K, UNIFORM_TAPS, INPUT_TMA, WEIGHT_TMA)
    if second_x is not None:
        acc, side = _accumulate(
            acc, side, second_x, second_weight, second_side_weight, second_channels, weight_rows,
            first_col, first_side_col, first_row, first_tap_row, top, left, height, width,
            TAPS_Y, TAPS_X, SIDE_BLOCK_N, BLOCK_K, EVEN_K, UNIFORM_TAPS, INPUT_TMA, WEIGHT_TMA)

    # After the main loop, which has no registers to spare under a cap.
    mean, scale = 0.0, 1.0
    if norm_moments is not None:
        mean, scale = load_row_norm(
            norm_moments, read_rows, total_rows, channels, norm_chunk, norm_eps)
    acc = add_bias(acc, cols, cols < total_cols, bias, weight_sums, mean, scale)
    if GATED:
        side = add_bias(side, total_cols + cols, cols < total_cols, bias, weight_sums, mean, scale)
        acc *= gelu(side, out.dtype.element_ty == tl.float32)
    if column_moments is not None:
        column_moments += phase * 2 * total_cols
    acc = store_block(acc, out, residual, column_moments, first_row, out_rows, cols, total_rows,
                      total_cols, CHUNK, PHASES)
    if TILE_N > BLOCK_N:
        side_cols = col_tile * TILE_N + BLOCK_N + tl.arange(0, SIDE_BLOCK_N)
        side = add_bias(side, side_cols, side_cols < total_cols, bias, weight_sums, mean, scale)
        side = store_block(side, out, residual, column_moments, first_row, out_rows, side_cols,
                           total_rows, total_cols, CHUNK, PHASES)
    if row_moments is not None:
        store_row_moments(row_moments, col_tile, rows, total_rows, acc,
                          side if TILE_N > BLOCK_N else None,
                          total_cols - col_tile * TILE_N if RAGGED_N else None)
    # fmt: on


@jit
def epilogue_kernel(
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row_moments: tl.tensor,
    column_moments: tl.tensor,
    total_rows: tl.tensor,
    total_cols: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The same epilogue as a pass of its own, over a library's result in `out`."""
    col_tiles = tl.cdiv(total_cols, BLOCK_N)
    col_tile, first_row = tl.program_id(0) % col_tiles, tl.program_id(0) // col_tiles * BLOCK_M
    rows, cols = first_row + tl.arange(0, BLOCK_M), col_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (rows < total_rows)[:, None] & (cols < total_cols)[None, :]
    block = tl.load(out + rows.to(tl.int64)[:, None] * total_cols + cols[None, :], mask, 0.0)
    block = add_bias(block.to(tl.float32), cols, cols < total_cols, bias, None, 0.0, 1.0)
    block = store_block(
        block,
        out,
        residual,
        column_moments,
        first_row,
        rows,
        cols,
        total_rows,
        total_cols,
        CHUNK,
        1,
    )
    if row_moments is not None:
        cols_remaining = total_cols - col_tile * BLOCK_N
        store_row_moments(row_moments, col_tile, rows, total_rows, block, None, cols_remaining)
