"""The `triton` backend's attention kernel, compiled ahead of time for TensorRT to launch."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from boxrt.errors import ExportError
from boxrt_kernels import ops
from boxrt_kernels.flash import FlashTile, get_flash_tiles
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.launch import Launch, record_launches

MAX_SHARED_BYTES = 48 * 1024  # more takes an opt-in, which TensorRT does not make
_WARP, _ALIGNMENT = 32, 16
_OPTIONS = "num_warps", "num_stages", "enable_fp_fusion"


@dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    parameters: tuple[str, ...]
    tile: FlashTile
    programs: int
    threads: int
    shared: int


@cache
def compile_box_attention(
    sm: int, dtype: torch.dtype, qkv_shape: tuple[int, ...], slots: int, heads: int
) -> Kernel:
    """For `qkv` of [frames, tokens, 3 x channels], with the first tile that fits."""
    frames, tokens, channels = qkv_shape[0], qkv_shape[1], qkv_shape[2] // 3
    qkv = torch.empty(1, frames, 1, tokens, 3 * channels, dtype=dtype, device="meta")
    boxes, head_size = qkv.new_empty(1, frames, slots, 2 * channels), channels // heads
    for best in get_flash_tiles(GpuInfo("", sm), qkv, tokens, head_size):
        for stages in range(best.stages, 0, -1):
            tile = replace(best, stages=stages, tma=False)  # a plugin cannot pass descriptors
            (launch,) = record_launches(
                partial(ops.box_attention.launch, tile, qkv, boxes, head_size)
            )
            if (kernel := _compile(launch, tile, sm)).shared <= MAX_SHARED_BYTES:
                return kernel
    raise ExportError(f"no tile for heads of {head_size} in {dtype} fits a TensorRT plugin")


def _compile(launch: Launch, tile: FlashTile, sm: int) -> Kernel:
    """An engine has one size, so every number is a constant and only the tensors are passed."""
    names, given = launch.kernel.arg_names, launch.arguments
    tensors = tuple(name for name in names if isinstance(given[name], Tensor))
    source = ASTSource(
        launch.kernel,
        {name: mangle_type(given[name]) if name in tensors else "constexpr" for name in names},
        {name: given[name] for name in names if name not in tensors},
        {(names.index(name),): [["tt.divisibility", _ALIGNMENT]] for name in tensors},
    )
    options = {name: given[name] for name in _OPTIONS} | {"ptx_version": _get_ptx_version(sm)}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # it would embed the exporter's paths
        compiled = triton.compile(source, GPUTarget("cuda", sm, _WARP), options)
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise ExportError("the attention kernel asks for scratch memory, which a plugin lacks")
    ptx = _keep_parameters(compiled.asm["ptx"], metadata.name, len(tensors))
    name = f"boxrt_box_attention_{hashlib.sha256(ptx.encode()).hexdigest()[:16]}"
    threads = metadata.num_warps * _WARP
    return Kernel(
        name,
        ptx.replace(metadata.name, name),
        tensors,
        tile,
        launch.programs,
        threads,
        metadata.shared,
    )


def _get_ptx_version(sm: int) -> int | None:
    """CUDA 12.8's if that supports the GPU, because Triton's may be newer than the driver."""
    return 87 if sm <= 100 or sm == 120 else None


def _keep_parameters(ptx: str, name: str, count: int) -> str:
    """Drops the scratch pointers that Triton appends, which TensorRT would not pass."""
    ptx = re.sub(rf"({name}_param_{count - 1}),[^)]*\)", r"\1\n)", ptx, count=1)
    if set(re.findall(rf"{name}_param_(\d+)", ptx)) != set(map(str, range(count))):
        raise ExportError(f"Triton {triton.__version__} passes parameters that a plugin cannot")
    return ptx
