"""Runs a matmul on the tiled kernel, or on a library with the epilogue as a second pass."""

import torch
from torch import Tensor
from torch.nn import functional

from boxrt_kernels.gpu_info import MEDIUM_ROW_COUNT
from boxrt_kernels.language import TensorDescriptor, ceil_div
from boxrt_kernels.launch import is_tma_aligned, launch
from boxrt_kernels.matmul.kernel import epilogue_kernel, matmul_kernel
from boxrt_kernels.matmul.problem import ConvGeometry, MatmulProblem
from boxrt_kernels.matmul.tiles import MatmulTile
from boxrt_kernels.moments import ColumnMoments, Moments, RowMoments, attach_moments
from boxrt_kernels.op import Library

_MIN_TMA_ROWS = 128
_EPILOGUE_COLS = 64


def launch_matmul(variant: MatmulTile | Library, problem: MatmulProblem) -> Tensor:
    if isinstance(variant, Library):
        return _launch_library(problem)
    return _launch_tiled(variant, problem)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry) -> Tensor:
    """PyTorch's convolution on token-major rows: channels-last views, so nothing is copied."""
    images = x.reshape(-1, geometry.height, geometry.width, x.shape[-1]).permute(0, 3, 1, 2)
    padding = geometry.taps[0] // 2, geometry.taps[1] // 2
    out = functional.conv2d(images, weight.permute(0, 3, 1, 2), bias, geometry.stride, padding)
    return out.permute(0, 2, 3, 1)


def _launch_tiled(tile: MatmulTile, problem: MatmulProblem) -> Tensor:
    geometry, norm = problem.geometry, problem.norm
    inputs = [x.contiguous() for x in problem.inputs]
    out = inputs[0].new_empty(problem.shape)
    tile_cols = tile.cols if problem.gated else tile.cols + tile.side_cols
    moments, epilogue = _prepare_epilogue(problem, out, tile.rows, tile_cols)
    uniform_taps = geometry.taps == (1, 1) or (
        geometry.taps == (3, 1) and geometry.width % tile.rows == 0
    )
    tma = tile.tma and is_tma_aligned(*inputs, *problem.weights)
    # Short tiles read shifted rows faster through pointers.
    input_tma = tma and uniform_taps and (geometry.taps == (1, 1) or tile.rows >= _MIN_TMA_ROWS)

    def source(x: Tensor, weight: Tensor) -> dict[str, object]:
        def reader(matrix: Tensor, rows: int, by_tma: bool) -> object:
            return TensorDescriptor.from_tensor(matrix, [rows, tile.depth]) if by_tma else matrix

        weight = weight.flatten(1).contiguous()
        return {
            "x": reader(x.flatten(0, -2), tile.rows, input_tma),
            "weight": reader(weight, tile.cols, tma),
            "side_weight": reader(weight, tile.side_cols, tma) if tile.side_cols else None,
            "channels": x.shape[-1],
        }

    first, *others = map(source, inputs, problem.weights)
    second = others[0] if others else dict.fromkeys(first)
    norm_moments = RowMoments.from_tensor(inputs[0]) if norm else None
    launch(
        matmul_kernel,
        ceil_div(problem.rows, tile.rows) * geometry.phases * ceil_div(problem.cols, tile_cols),
        **first,
        **{f"second_{name}": value for name, value in second.items()},
        height=geometry.height,
        width=geometry.width,
        norm_moments=norm_moments and norm_moments.values,
        norm_chunk=norm_moments and norm_moments.chunk,
        norm_eps=norm and norm.eps,
        weight_sums=norm and norm.weight_sums,
        **epilogue,
        TAPS_Y=geometry.taps[0],
        TAPS_X=geometry.taps[1],
        STRIDE=geometry.stride,
        PHASES=geometry.phases,
        GATED=problem.gated,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.cols,
        SIDE_BLOCK_N=tile.side_cols,
        BLOCK_K=tile.depth,
        EVEN_K=all(x.shape[-1] % tile.depth == 0 for x in inputs),
        RAGGED_N=problem.cols % tile_cols != 0,
        UNIFORM_TAPS=uniform_taps,
        INPUT_TMA=input_tma,
        WEIGHT_TMA=tma,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    return attach_moments(out, moments)


def _launch_library(problem: MatmulProblem) -> Tensor:
    """For matmuls with no norm, gate or phases."""
    (x, weight), *others = zip(problem.inputs, problem.weights, strict=True)
    if problem.geometry.taps == (1, 1):
        out = torch.mm(x.flatten(0, -2), weight.T)
    else:
        out = convolve(x, weight, None, problem.geometry).contiguous()
    for x, weight in others:
        out.addmm_(x.flatten(0, -2), weight.T)
    out = out.view(problem.shape)
    rows = 64 if problem.rows > MEDIUM_ROW_COUNT else 16
    moments, epilogue = _prepare_epilogue(problem, out, rows, _EPILOGUE_COLS)
    programs = ceil_div(problem.rows, rows) * ceil_div(problem.cols, _EPILOGUE_COLS)
    launch(epilogue_kernel, programs, **epilogue, BLOCK_M=rows, BLOCK_N=_EPILOGUE_COLS)
    return attach_moments(out, moments)


def _prepare_epilogue(
    problem: MatmulProblem, out: Tensor, tile_rows: int, tile_cols: int
) -> tuple[Moments | None, dict[str, object]]:
    """The moments that tiles of this size produce, and the arguments that both kernels share."""
    row_moments = column_moments = None
    if problem.moments == "row moments":
        row_moments = RowMoments.empty(out, tile_cols)
    elif problem.moments == "column moments":
        pixels = out.shape[2] * out.shape[3] // problem.geometry.phases
        column_moments = ColumnMoments.allocate_for_tiles(out, pixels, tile_rows)
    return row_moments or column_moments, {
        "bias": problem.bias.contiguous(),
        "residual": None if problem.residual is None else problem.residual.contiguous(),
        "out": out,
        "row_moments": row_moments and row_moments.values,
        "column_moments": column_moments and column_moments.values,
        "total_rows": problem.rows,
        "total_cols": problem.cols,
        "CHUNK": column_moments and column_moments.chunk,
    }
