"""Loads a bundle's graphs, and verifies them on this system."""

import hashlib
import warnings
from collections.abc import Callable
from contextlib import suppress

import torch
from safetensors.torch import load_file

from boxrt.backends.runtime_config import (
    BUNDLE_BACKENDS,
    DTYPES,
    RuntimeConfig,
    get_device_target,
    get_dtype_name,
    resolve_device,
)
from boxrt.bundle import native, onnxruntime, tensorrt
from boxrt.bundle.directory import Bundle
from boxrt.bundle.manifest import SAMPLE, Format
from boxrt.bundle.runner import BundleRunner, LoadGraphs
from boxrt.bundle.sample import find_sample_mismatch
from boxrt.errors import BackendError, InputError
from boxrt_kernels.cache import get_cache_directory

_LOADERS: dict[Format, LoadGraphs] = {
    "onnx": onnxruntime.load_graphs,
    "tensorrt": tensorrt.load_graphs,
    "native": native.load_graphs,
}


def resolve_bundle_config(
    bundle: Bundle,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    backend: str = "auto",
    attention: str = "sdpa",
) -> RuntimeConfig:
    """Export fixes everything but the device, so a conflicting keyword is an error."""
    manifest, subject = bundle.manifest, f"the {bundle.manifest.format} bundle {bundle.name!r}"
    bundle_backend = BUNDLE_BACKENDS[manifest.format]
    if backend not in ("auto", bundle_backend):
        raise InputError(f"backend: got {backend!r}, and {subject} runs only on {bundle_backend!r}")
    if backend == "auto" and manifest.format == "native":
        raise InputError(
            f"backend: {subject} is machine code. If you trust its source, "
            "run it with backend='native' or --backend native"
        )
    if dtype is not None and get_dtype_name(dtype) != manifest.dtype:
        raise InputError(f"dtype: got {dtype!r}, and {subject} was exported in {manifest.dtype}")
    if attention != "sdpa":
        raise InputError(f"attention: got {attention!r}, and {subject} has its own")
    device = resolve_device(_select_default_device(bundle) if device is None else device)
    _require_target(bundle, device)
    return RuntimeConfig(device, DTYPES[manifest.dtype], bundle_backend, True, attention)


def load_bundle_runner(
    bundle: Bundle, runtime_config: RuntimeConfig, *, force: bool = False
) -> BundleRunner:
    """`force` repeats the checks whose success is cached."""
    manifest, device = bundle.manifest, runtime_config.device
    bundle.check_sizes()
    fingerprint = bundle.compute_fingerprint()
    _run_cached_check(bundle.check_hashes, fingerprint, force=force)
    with torch.inference_mode(), runtime_config.device_context():
        buffers = {
            name: tensor_type.zeros(device) for name, tensor_type in manifest.tensors.items()
        }
        graphs, library = _LOADERS[manifest.format](bundle, buffers, device)
        runner = BundleRunner(runtime_config.backend, graphs, buffers)

        def check_sample() -> None:
            sample = load_file(bundle.directory / SAMPLE)
            if problem := find_sample_mismatch(runner, sample, manifest.batch_size, manifest.dtype):
                raise BackendError(
                    f"the bundle {bundle.name!r} does not reproduce its sample with {library} on "
                    f"{_get_hardware_name(device)}: {problem}. Export it again here, or in float32"
                )

        _run_cached_check(
            check_sample, fingerprint, library, _get_hardware_name(device), force=force
        )
    return runner


def _select_default_device(bundle: Bundle) -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if targets := bundle.manifest.targets:
        return "cuda" if _are_gpu_targets(targets) else "cpu"
    if reason := onnxruntime.get_cuda_unavailable_reason():
        warnings.warn(f"running on the CPU: {reason}", stacklevel=1)
        return "cpu"
    return "cuda"


def _require_target(bundle: Bundle, device: torch.device) -> None:
    targets = bundle.manifest.targets
    if not targets or (target := get_device_target(device)) in targets:
        return
    if _are_gpu_targets(targets) and device.type != "cuda":
        problem = "it needs such a GPU, and a PyTorch that can use it"
    else:
        problem = f"{_get_hardware_name(device)} is {target}; export one for it"
    raise BackendError(f"the bundle {bundle.name!r} was built for {', '.join(targets)}: {problem}")


def _are_gpu_targets(targets: tuple[str, ...]) -> bool:
    return targets[0].startswith("sm")


def _get_hardware_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def _run_cached_check(check: Callable[[], None], *subject: object, force: bool) -> None:
    """Run `check` unless it has passed for this subject before, in any process."""
    marker_file = (
        get_cache_directory("checked") / hashlib.sha256(repr(subject).encode()).hexdigest()
    )
    with suppress(OSError):
        if marker_file.exists() and not force:
            return
    check()
    with suppress(OSError):  # with a read-only cache, every load is checked
        marker_file.parent.mkdir(parents=True, exist_ok=True)
        marker_file.touch()
