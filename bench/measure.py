"""Timing functions and FLOP counts."""

import time
from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.families.unet3d.engine import lower
from boxrt.families.unet3d.engine.backend import EngineBackend
from boxrt.families.unet3d.reference import ReferenceBackend
from boxrt.families.unet3d.runner import Backend
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.sampling.runner import StepParameters
from boxrt_kernels import ops
from boxrt_kernels.op import Op
from boxrt_kernels.tuning.call import Call
from boxrt_kernels.tuning.search import time_in_graph

_META = torch.device("meta")


def time_calls(function: Callable[[], object], device: torch.device, runs: int) -> list[float]:
    """Return the wall time of each run in seconds, including device synchronization."""
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(runs):
        synchronize(device)
        start = time.perf_counter()
        function()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return times


def time_op(function: Callable[[], object], device: torch.device) -> float:
    """Return the time in microseconds; on a GPU, it is measured inside a CUDA graph."""
    return (
        time_in_graph(function)
        if device.type == "cuda"
        else 1e6 * time_calls(function, device, runs=1)[0]
    )


def measure_matmul_throughput(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of one large matmul, which is the upper bound for any step."""
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / float(np.median(time_calls(lambda: matrix @ matrix.T, device, runs=9)))


def measure_memory_bandwidth(device: torch.device) -> float:
    """Return the bytes read and written per second by a copy far larger than any cache."""
    block = torch.empty(2**30 if device.type == "cuda" else 2**27, dtype=torch.uint8, device=device)
    return 2 * block.nbytes / float(np.median(time_calls(block.clone, device, runs=9)))


def count_op_flops(call: Call, *, on_kernels: bool) -> tuple[Tensor, float]:
    """Return the output of the op's PyTorch implementation, and the op's matmul FLOPs."""
    with FlopCounterMode(display=False) as counter:
        out = call.run_torch()
    is_exact_doubling = call.op is ops.upsample_conv and not (out.shape[2] % 2 or out.shape[3] % 2)
    tap_fraction = 4 / 9 if is_exact_doubling and on_kernels else 1  # PyTorch uses all nine taps
    return out, counter.get_total_flops() * tap_fraction


def count_step_flops(
    source: SourceModel, backend: str, latents: Tensor, conditioning: Conditioning
) -> float:
    """Return the matmul FLOPs that `backend` executes. The engine needs fewer than diffusers."""
    flops_by_op = []

    def run_and_count[**P](op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        out, flops = count_op_flops(Call(op, args, kwargs), on_kernels=backend == "triton")
        flops_by_op.append(flops)
        return out

    meta_parameters = {
        id(x): nn.Parameter(x.to(_META).float(), False) for x in source.unet.parameters()
    }
    unet = deepcopy(source.unet, meta_parameters)
    meta_backend: Backend = ReferenceBackend(unet)
    if backend not in ("reference", "compiled"):
        meta_backend = EngineBackend.eager(
            backend, lower(unet, _META, torch.float32), run_and_count
        )
    conditioning = tree_map_only(Tensor, lambda x: x.to(_META).float(), conditioning)
    denoise = meta_backend.prepare(
        conditioning,
        StepParameters(torch.ones(1), {"adapter": torch.ones(1), "phrase": torch.ones(1)}),
    )
    with FlopCounterMode(display=False) as counter:
        denoise(latents.to(_META), 0)
    return sum(flops_by_op) or float(counter.get_total_flops())
