"""A TensorRT bundle's engines on the fixed buffers, in CUDA graphs where possible."""

import warnings
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from boxrt.backends.cuda_graphs import CudaCapture
from boxrt.backends.runtime_config import get_device_target
from boxrt.bundle.directory import Bundle
from boxrt.bundle.manifest import GraphEntry
from boxrt.bundle.runner import Buffers, Graphs
from boxrt.bundle.tensorrt_library import FULL, RTX, TensorRT, read_cache, write_cache
from boxrt.errors import BackendError


def load_graphs(bundle: Bundle, buffers: Buffers, device: torch.device) -> tuple[Graphs, str]:
    module = RTX if RTX in bundle.manifest.libraries else FULL
    trt = TensorRT(module, BackendError)
    runtime = trt.require(trt.api.Runtime(trt.logger), "start")
    built_with = bundle.manifest.libraries.get(module)
    entries = bundle.manifest.network_graphs
    engines = {
        name: _read_engine(trt, runtime, bundle.directory / entry.file, built_with)
        for name, entry in entries.items()
    }
    # The engines run sequentially, so they share one scratch buffer.
    scratch_size = max(engine.device_memory_size_v2 for engine in engines.values())
    scratch = torch.empty(scratch_size, dtype=torch.uint8, device=device)
    graphs = {
        name: _CapturedEngine(trt, runtime, engine, entries[name], buffers, scratch)
        for name, engine in engines.items()
    }
    return graphs, trt.name


def _read_engine(trt: TensorRT, runtime: Any, path: Path, built_with: str | None) -> Any:
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as plan:
        engine = runtime.deserialize_cuda_engine(plan)
    try:
        return trt.require(engine, f"load {path}, which version {built_with} built")
    except BackendError as error:
        raise BackendError(
            f"{error}; rebuild it on this system with `boxrt export --format tensorrt`"
        ) from None


class _CapturedEngine:
    def __init__(
        self,
        trt: TensorRT,
        runtime: Any,
        engine: Any,
        entry: GraphEntry,
        buffers: Buffers,
        scratch: Tensor,
    ) -> None:
        config = trt.require(engine.create_runtime_config(), f"configure {entry.file}")
        config.set_execution_context_allocation_strategy(
            trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        # RTX engines contain no machine code: it is compiled here, and is worth keeping.
        kernels_file = trt.cache_file(f"kernels-{entry.file}", get_device_target(scratch.device))
        kernels = _attach_kernel_cache(trt, config, kernels_file) if trt.is_rtx else None
        context = trt.require(engine.create_execution_context(config), f"prepare {entry.file}")
        context.set_device_memory(scratch.data_ptr(), len(scratch))
        for name in entry.tensors:
            trt.require(context.set_tensor_address(name, buffers[name].data_ptr()), f"bind {name}")

        def enqueue() -> None:
            stream = torch.cuda.current_stream(scratch.device).cuda_stream
            trt.require(context.execute_async_v3(stream), f"run {entry.file}")

        enqueue()  # a first run does work that cannot be captured
        # Queried on a new stream, because the default stream never supports capture.
        if not trt.is_rtx or context.is_stream_capturable(torch.cuda.Stream().cuda_stream):
            self._run = CudaCapture()(enqueue)
        else:
            warnings.warn(
                f"{trt.name} cannot capture {entry.file} in a CUDA graph, so it runs more slowly; "
                "if an older boxrt built the bundle, export it again",
                stacklevel=1,
            )
            self._run = enqueue
        if kernels is not None:
            write_cache(kernels_file, trt.require(kernels.serialize(), "save its kernels"))
        # The graph holds only their addresses.
        self._references = trt, runtime, engine, kernels, config, scratch, context

    def __call__(self) -> None:
        self._run()


def _attach_kernel_cache(trt: TensorRT, config: Any, path: Path) -> Any:
    cache = trt.require(config.create_runtime_cache(), "make a kernel cache")
    if (stored := read_cache(path)) and not cache.deserialize(stored):
        trt.errors.clear()  # another driver wrote it, so the cache starts empty
    trt.require(config.set_runtime_cache(cache), "use a kernel cache")
    return cache
