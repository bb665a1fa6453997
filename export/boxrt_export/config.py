"""An export's options, validated before any download."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from tempfile import gettempdir
from typing import Annotated, Self, cast, get_args

import torch
from pydantic import Field, TypeAdapter

from boxrt.backends.runtime_config import get_dtype_name, resolve_device
from boxrt.bundle.manifest import Format, Precision
from boxrt.errors import ExportError, InputError
from boxrt.extras import import_extra
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.options import EXPORT_OPTIONS, PLAIN_NUMBER, ControlMethod, Options
from boxrt.request.request import validate_options
from boxrt.validation import require_one_of, translate_validation_errors
from boxrt_export.tensorrt.toolchain import Toolchain

_BATCH_SIZE: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=64), PLAIN_NUMBER])


@dataclass(frozen=True)
class ExportConfig:
    format: Format
    dtype: Precision
    device: torch.device  # where the graphs are traced
    batch_size: int
    options: Options
    toolchain: Toolchain | None  # for the format "tensorrt"
    control: ControlMethod | None  # a method that the bundle must support

    @classmethod
    def create(
        cls,
        format: str,
        settings: Mapping[str, object],
        *,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        cards: Sequence[str] | None = None,
        plugin: bool = True,
        control: str | None = None,
    ) -> Self:
        require_one_of("format", format, get_args(Format))
        require_one_of("control", control or "auto", ("auto", *get_args(ControlMethod)))
        options = validate_options(settings, EXPORT_OPTIONS)
        with translate_validation_errors("batch_size"):
            batch_size = _BATCH_SIZE.validate_python(1 if batch_size is None else batch_size)
        if device is not None and format != "native":
            raise InputError(f"device: a bundle in {format} is given one when it is loaded")
        if cards and format != "tensorrt":
            raise InputError(f"cards: they are for the format tensorrt, not {format}")
        if not plugin and format != "tensorrt":
            raise InputError(f"plugin: it is for the format tensorrt, not {format}")
        if batch_size > 1 and format == "native":
            raise InputError("batch_size: the native runtime makes one video a call; omit it")
        if control == "phrase" and format == "native":
            raise InputError("control: the C library takes no phrases; export to onnx or tensorrt")

        device = resolve_device(device if format == "native" else "cpu")
        require_one_of("device", device.type, ("cpu", "cuda"))
        for_gpu = {
            "onnx": torch.cuda.is_available(),
            "tensorrt": True,
            "native": device.type == "cuda",
        }[format]
        precision = get_dtype_name(dtype or ("float16" if for_gpu else "float32"))
        require_one_of("dtype", precision, get_args(Precision))
        toolchain = Toolchain.find(cards, plugin=plugin) if format == "tensorrt" else None
        if format == "native":
            _require_compiler()
        else:
            import_extra("onnxscript", extra="onnx", error=ExportError)
        return cls(
            cast(Format, format),
            cast(Precision, precision),
            device,
            batch_size,
            options,
            toolchain,
            None if control == "auto" else cast(ControlMethod | None, control),
        )

    def require_supported(self, model: ModelDescriptor) -> None:
        if model.requires_first_frame:
            raise ExportError(
                f"{model.name!r} cannot be exported: a bundle has no graph for a U-Net's image "
                "inputs"
            )
        if self.control == "adapter" and model.adapter is None:
            raise InputError(f"control: {model.name!r} has no control module; give it an adapter")
        if self.format == "native" and model.adapter and model.adapter.requires_phrases:
            raise ExportError(
                f"the LVD adapter of {model.name!r} needs phrases, which the C library does not "
                "take; export to onnx or tensorrt, or take a model without it, such as 'modelscope'"
            )


def _require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        raise ExportError(
            "a native export needs a C++ compiler; install g++, or name one in the variable CXX"
        ) from None
    if re.search(r"""[\s'"]""", gettempdir()):  # Inductor does not quote the compiler's arguments
        raise ExportError(
            f"a native export cannot compile in {gettempdir()!r}; "
            "set TMPDIR to a directory whose path has no spaces or quotes"
        )
