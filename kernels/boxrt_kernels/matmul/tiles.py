"""The matmul's tiles for each GPU architecture, and the defaults that run without tuning."""

from dataclasses import dataclass, replace

import torch

from boxrt_kernels.gpu_info import MEDIUM_ROW_COUNT, SMALL_ROW_COUNT, GpuInfo
from boxrt_kernels.matmul.problem import MatmulProblem
from boxrt_kernels.op import LIBRARY, Library


@dataclass(frozen=True)
class MatmulTile:
    rows: int
    cols: int
    side_cols: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None  # a cap, so that one more program fits on each SM


# Hopper: asynchronous tensor cores and 227 KiB of shared memory suit wide tiles and deep pipelines.
_TALL_320 = MatmulTile(128, 256, 64, 64, warps=8, stages=4, tma=True)
_TALL_160 = MatmulTile(128, 128, 32, 64, warps=8, stages=3, tma=True)
_TALL_160_IN_PAIRS = replace(_TALL_160, registers=128)  # for light epilogues, or it would spill
_TALL_128 = MatmulTile(128, 128, 0, 64, warps=8, stages=3, tma=True)
_TALL_64 = MatmulTile(128, 64, 0, 64, warps=4, stages=3, tma=True)
_SHORT_160 = MatmulTile(64, 128, 32, 64, warps=4, stages=4, tma=True)
_SHORT_80 = MatmulTile(64, 64, 16, 128, warps=4, stages=6, tma=True)
_SHORT_64 = MatmulTile(64, 64, 0, 64, warps=4, stages=4, tma=True)
_GATED_128 = MatmulTile(128, 128, 128, 64, warps=8, stages=4, tma=True)
_GATED_64 = MatmulTile(128, 64, 64, 64, warps=8, stages=3, tma=True)
_HOPPER = [_TALL_320, _TALL_160, _TALL_128, _TALL_64, _SHORT_160, _SHORT_80, _SHORT_64]
_HOPPER_GATED = [_GATED_64, _GATED_128]

# Every other GPU: all of these fit in 99 KiB.
_SQUARE = MatmulTile(128, 128, 0, 32, warps=4, stages=4)
_NARROW = MatmulTile(128, 64, 0, 32, warps=4, stages=4)
_SMALL = MatmulTile(64, 64, 0, 64, warps=4, stages=4)
_PORTABLE = [
    _SQUARE,
    _NARROW,
    _SMALL,
    MatmulTile(128, 128, 0, 64, warps=8, stages=3),
    MatmulTile(128, 128, 32, 32, warps=8, stages=4),
    MatmulTile(64, 128, 0, 64, warps=4, stages=3),
]
_PORTABLE_GATED = [
    MatmulTile(128, 64, 64, 32, warps=4, stages=4),
    MatmulTile(128, 64, 64, 64, warps=8, stages=3),
    MatmulTile(64, 64, 64, 32, warps=4, stages=4),
]

# fp32 does not use tensor cores, and needs twice the shared memory.
_FP32 = MatmulTile(64, 64, 0, 16, warps=4, stages=2)
_FP32_GATED = MatmulTile(64, 32, 32, 16, warps=4, stages=2)

_MIN_CHANNELS = 32  # with fewer, as in the first and last convolutions, a tile is mostly padding


def get_matmul_variants(gpu: GpuInfo, problem: MatmulProblem) -> list[MatmulTile | Library]:
    """Every variant worth timing on this GPU, with the default first."""
    default: MatmulTile | Library
    if problem.inputs[0].dtype == torch.float32:
        tiles = [_FP32_GATED if problem.gated else _FP32]
        default = tiles[0]
    elif gpu.is_hopper:
        tiles = _HOPPER_GATED if problem.gated else _HOPPER
        default = LIBRARY if _prefers_library(problem) else _select_hopper_tile(problem)
    else:
        tiles = _PORTABLE_GATED if problem.gated else _PORTABLE
        default = LIBRARY if _prefers_library(problem) else _select_portable_tile(problem)
        if gpu.has_tma:
            tiles = [*tiles, *(replace(tile, tma=True) for tile in tiles)]
    return list(dict.fromkeys([default, *tiles, LIBRARY]))


def _prefers_library(problem: MatmulProblem) -> bool:
    """A small M with a large K needs split-K, which only the libraries implement."""
    geometry = problem.geometry
    if problem.gated or geometry.taps in ((3, 1), (2, 2)):
        return False
    thin = min(problem.cols, problem.inputs[0].shape[-1]) < _MIN_CHANNELS
    long = problem.depth > 4 * problem.cols
    return (
        thin
        or geometry.stride > 1
        or problem.rows <= (MEDIUM_ROW_COUNT if long else SMALL_ROW_COUNT)
    )


def _select_hopper_tile(problem: MatmulProblem) -> MatmulTile:
    geometry = problem.geometry
    if problem.gated:
        return _GATED_128 if SMALL_ROW_COUNT < problem.rows <= MEDIUM_ROW_COUNT else _GATED_64
    if problem.rows <= SMALL_ROW_COUNT and geometry.phases == 1:
        return _find_dividing_tile(problem, _SHORT_80, _SHORT_64)
    if problem.rows <= MEDIUM_ROW_COUNT:
        widening = problem.cols > 2 * problem.depth
        return _find_dividing_tile(
            problem,
            _TALL_160_IN_PAIRS if widening and not problem.moments else _SHORT_160,
            _SHORT_64,
        )
    if geometry.phases > 1:
        return _find_dividing_tile(problem, _TALL_128, _TALL_64)
    if problem.moments == "row moments" and problem.residual is not None:
        return _TALL_64  # a small K and a heavy epilogue: small tiles overlap each other
    return _find_dividing_tile(
        problem, _TALL_320 if problem.moments else _TALL_160_IN_PAIRS, _TALL_128, _TALL_64
    )


def _select_portable_tile(problem: MatmulProblem) -> MatmulTile:
    if problem.gated:
        return _PORTABLE_GATED[0]
    return (
        _SMALL
        if problem.rows <= SMALL_ROW_COUNT
        else _find_dividing_tile(problem, _SQUARE, _NARROW)
    )


def _find_dividing_tile(problem: MatmulProblem, *tiles: MatmulTile) -> MatmulTile:
    """The first tile that wastes no columns, or else the last."""
    fitting = (tile for tile in tiles if problem.cols % (tile.cols + tile.side_cols) == 0)
    return next(fitting, tiles[-1])
