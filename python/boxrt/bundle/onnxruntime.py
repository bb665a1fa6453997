"""An ONNX bundle's graphs in ONNX Runtime, bound to the buffers so that nothing is copied."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from boxrt.bundle.directory import Bundle
from boxrt.bundle.manifest import GraphEntry
from boxrt.bundle.runner import Buffers, Graphs
from boxrt.errors import BackendError, GenerationError
from boxrt.extras import import_extra

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ERRORS_ONLY = 3


def get_cuda_unavailable_reason() -> str | None:
    if _CUDA in _library().get_available_providers():
        return None
    return "this ONNX Runtime has no CUDA provider; replace it with boxrt's onnx-gpu extra"


def load_graphs(bundle: Bundle, buffers: Buffers, device: torch.device) -> tuple[Graphs, str]:
    if device.type not in ("cpu", "cuda"):
        raise BackendError(f"backend 'onnxruntime' runs on cpu or cuda, not {str(device)!r}")
    if device.type == "cuda":
        if reason := get_cuda_unavailable_reason():
            raise BackendError(f"backend 'onnxruntime' cannot run on {str(device)!r}: {reason}")
        _library().preload_dlls()  # pip installs the CUDA libraries outside the loader's path
    graphs = {}
    for name, entry in bundle.manifest.network_graphs.items():
        graphs[name] = _bind(_open(bundle.folder / entry.file, device), entry, buffers, device)
    return graphs, f"ONNX Runtime {_library().__version__}"


def _library() -> Any:
    # Its own builds report each model that they load to Microsoft, unless told before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", extra="onnx", error=BackendError)


def _open(path: Path, device: torch.device) -> Any:
    library = _library()
    options = library.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    # Each session has a pool of its own, which would go on spinning while the others work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider, settings = (
        (_CPU, {}) if device.type == "cpu" else (_CUDA, {"device_id": device.index})
    )
    try:
        # Left to itself it maps the weights for good, and a copy over them would change its clips.
        weights = np.memmap(weights_file := path.with_suffix(".weights"), mode="r")
        options.add_external_initializers_from_files_in_memory(
            [weights_file.name], [weights], [len(weights)]
        )
        session = library.InferenceSession(path, options, [(provider, settings)], enable_fallback=0)
    except Exception as error:  # its errors have no common base
        raise BackendError(f"ONNX Runtime cannot load {path}: {error}") from error
    if provider not in session.get_providers():  # it moves to the CPU with only a log line
        raise BackendError(
            f"ONNX Runtime could not start on {str(device)!r}; check the NVIDIA driver, and "
            "install boxrt's onnx-gpu extra, which includes the CUDA and cuDNN libraries"
        )
    return session


def _bind(
    session: Any, entry: GraphEntry, buffers: Buffers, device: torch.device
) -> Callable[[], None]:
    binding = session.io_binding()
    for bind, tensors in (binding.bind_input, entry.inputs), (binding.bind_output, entry.outputs):
        for name, kind in tensors.items():
            address = buffers[name].data_ptr()
            bind(name, device.type, device.index or 0, np.dtype(kind.dtype), kind.shape, address)

    def run() -> None:
        if device.type == "cuda":  # the session has its own stream, and waits for it at the end
            torch.cuda.current_stream(device).synchronize()
        try:
            session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise GenerationError(f"ONNX Runtime failed in {entry.file}: {error}") from error

    return run
