"""The matmul's epilogue: from a block's accumulator to global memory."""

from boxrt_kernels.language import jit, tl
from boxrt_kernels.moments import store_column_moments


@jit
def add_bias(
    acc: tl.tensor,
    cols: tl.tensor,
    mask: tl.tensor,
    bias: tl.tensor,
    weight_sums: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """With `weight_sums`, first turn x @ w into ((x - mean) * scale) @ w, still in fp32."""
    if weight_sums is not None:
        acc -= mean[:, None] * tl.load(weight_sums + cols, mask, 0.0)[None, :]
        acc *= scale[:, None]
    return acc + tl.load(bias + cols, mask, 0.0).to(tl.float32)[None, :]


@jit
def gelu(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        # A logistic curve fitted to the erf form: within 3e-5, at a third of the instructions.
        square = tl.minimum(x * x, 50.0)
        y = tl.fdiv(
            x, 1.0 + tl.exp2(x * (-2.3011213 + square * (-0.1067757 + square * 1.01426e-3)))
        )
    return y


@jit
def store_block(
    block: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    column_moments: tl.tensor,
    first_row: tl.tensor,
    out_rows: tl.tensor,
    cols: tl.tensor,
    total_rows: tl.tensor,
    total_cols: tl.tensor,
    CHUNK: tl.constexpr,
    PHASES: tl.constexpr,
) -> tl.tensor:
    """Add the residual and store. Returns the values as rounded, which moments must describe."""
    rows = first_row + tl.arange(0, block.shape[0])
    mask = (rows < total_rows)[:, None] & (cols < total_cols)[None, :]
    offsets = out_rows.to(tl.int64)[:, None] * total_cols + cols[None, :]
    if residual is not None:
        block += tl.load(residual + offsets, mask).to(tl.float32)
    rounded = block.to(out.dtype.element_ty)
    tl.store(out + offsets, rounded, mask)
    block = rounded.to(tl.float32)
    if column_moments is not None:
        store_column_moments(
            column_moments, block, first_row, cols, total_rows, total_cols, CHUNK, PHASES
        )
    return block
