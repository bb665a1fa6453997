"""A model's device, dtype and backend, resolved before any download."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch

from boxrt.errors import BackendError, InputError
from boxrt.validation import require_one_of
from boxrt_kernels.gpu_info import MIN_SM, GpuInfo
from boxrt_kernels.language import HAS_TRITON

BACKENDS = ("auto", "triton", "torch", "reference")
BUNDLE_BACKENDS = {"onnx": "onnxruntime", "tensorrt": "tensorrt", "native": "native"}  # by format
ATTENTIONS = ("sdpa", "xformers")
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True)
class RuntimeConfig:
    device: torch.device
    dtype: torch.dtype
    backend: str
    is_backend_explicit: bool  # if so, falling back to another backend is an error
    attention: str

    @classmethod
    def resolve(
        cls,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        attention: str = "sdpa",
    ) -> Self:
        """For a source model. Bundles use `resolve_bundle_config`."""
        require_one_of("backend", backend, (*BACKENDS, *BUNDLE_BACKENDS.values()))
        for bundle_format, name in BUNDLE_BACKENDS.items():
            if backend == name:
                raise InputError(
                    f"backend: {name!r} runs a bundle, and the model is not a bundle's directory; "
                    f"create one with `boxrt export --format {bundle_format}`"
                )
        require_one_of("attention", attention, ATTENTIONS)
        device = resolve_device(device)
        dtype_name = get_dtype_name(dtype or ("float32" if device.type == "cpu" else "float16"))
        require_one_of("dtype", dtype_name, tuple(DTYPES))
        resolved_backend = _resolve_backend(backend, device, attention)
        if attention == "xformers":
            _require_xformers(device, DTYPES[dtype_name])
        is_backend_explicit = backend != "auto" or attention == "xformers"
        return cls(device, DTYPES[dtype_name], resolved_backend, is_backend_explicit, attention)

    def move_to_device[Network: torch.nn.Module](self, network: Network) -> Network:
        """Copies the parameters even on the CPU, because they may be memory-mapped."""
        for parameter in network.parameters():
            parameter.data = parameter.data.to(self.device, copy=True)
        return network.to(self.device)

    @contextmanager
    def device_context(self) -> Iterator[None]:
        """Disables the caller's autocast, and selects the GPU for Triton and CUDA graphs."""
        context = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with context, torch.autocast(self.device.type, enabled=False):
            yield


def get_dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def format_target(sm: int) -> str:
    return f"sm{sm}"


def get_device_target(device: torch.device) -> str:
    """The kind of machine code that `device` runs, such as "sm80" or "AVX2"."""
    if device.type == "cuda":
        return format_target(GpuInfo.from_device(device).sm)
    return torch.backends.cpu.get_cpu_capability()


def resolve_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError, TypeError:
        raise InputError(f"device: got {name!r}; use a name such as cpu, cuda or cuda:1") from None
    try:
        return torch.zeros(1, device=device).device  # this resolves the index of plain "cuda"
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(f"device {str(device)!r} is not usable here: {cause}") from error


def _resolve_backend(backend: str, device: torch.device, attention: str) -> str:
    if attention == "xformers":
        if backend not in ("auto", "torch"):
            raise InputError(f"attention: xformers serves the torch backend, not {backend!r}")
        return "torch"
    if backend in ("torch", "reference"):
        return backend
    if (reason := _get_triton_unavailable_reason(device)) is None:
        return "triton"
    if backend == "triton":
        raise BackendError(f"backend 'triton' cannot run here: {reason}; use backend 'torch'")
    if device.type == "cuda":
        warnings.warn(f"running on the slower torch backend: {reason}", stacklevel=1)
    return "torch"


def _get_triton_unavailable_reason(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the kernels need an NVIDIA GPU, and the device is {str(device)!r}"
    if (gpu := GpuInfo.from_device(device)).sm < MIN_SM:
        return f"the kernels need sm {MIN_SM} or newer, and the {gpu.name} is sm {gpu.sm}"
    if not HAS_TRITON:
        return "Triton is not installed"
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:  # it builds a C module first, and may lack a compiler or headers
        return f"Triton does not start ({error})"
    return None


def _require_xformers(device: torch.device, dtype: torch.dtype) -> None:
    """Tests with a call, because some releases import but have no attention function."""
    # 0.0.35's C++ extension does not load beside a CUDA 13 PyTorch, and it then warns that
    # attention is unavailable. That is false: it dispatches to PyTorch's attention kernels.
    logger = logging.getLogger("xformers")
    logger.addFilter(_is_relevant_xformers_record)
    try:
        from xformers.ops import memory_efficient_attention

        tokens = torch.zeros(1, 16, 1, 64, device=device, dtype=dtype)
        memory_efficient_attention(tokens, tokens, tokens)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(
            f"xformers does not work on {str(device)!r} ({cause}); it needs a GPU and "
            "boxrt's xformers extra. Omit `attention` to use PyTorch's own."
        ) from error
    finally:
        logger.removeFilter(_is_relevant_xformers_record)


def _is_relevant_xformers_record(record: logging.LogRecord) -> bool:
    return "can't load C++/CUDA extensions" not in record.getMessage()
