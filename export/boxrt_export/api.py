"""`boxrt.export`: from a model to a bundle, stopping at the first error."""

from collections.abc import Sequence
from functools import partial
from os import fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.fx.config

from boxrt.backends.runtime_config import DTYPES
from boxrt.bundle.directory import Bundle
from boxrt.data.training_record import RECORD_FILE, TrainingRecord
from boxrt.errors import InputError
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.files import StrPath, expand_path
from boxrt.hub.weights_spec import WeightsSpec
from boxrt_export.config import ExportConfig
from boxrt_export.destination import atomic_write_bundle
from boxrt_export.subprocess_runner import run_in_subprocess
from boxrt_export.tensorrt.write import write_engines


def export(
    model: StrPath,
    output: StrPath,
    *,
    format: str = "onnx",
    adapter: StrPath | None = None,
    lora: StrPath | None = None,
    lora_scale: float | None = None,
    control: str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    cards: Sequence[str] | None = None,
    plugin: bool = True,
    batch_size: int | None = None,
    **settings: Any,
) -> Path:
    """Write a bundle that generates videos of one size, and return its directory.

    Args:
        model: As for `load`. For the format "tensorrt" it may also be an ONNX bundle.
        output: A new or empty directory, or a bundle to replace. It is written atomically.
        format: "onnx", "tensorrt" or "native".
        adapter: This and the next two keywords are as for `load`.
        control: A method that the bundle must support. Every bundle can drag, and has its
            model's adapter. "phrase" adds phrases, and is the default if there is no adapter.
        dtype: float16 or float32. By default float16, unless the bundle is meant for a CPU.
        device: What a native bundle is compiled for; by default the GPU, if there is one.
        cards: What TensorRT builds for, such as ["sm80", "sm89"]; by default this system's GPU.
        plugin: False leaves box attention to TensorRT's own kernels.
        batch_size: The number of videos in a batch; by default 1.
        **settings: `width`, `height` and `num_frames` fix the size. `guidance_scale`,
            `sampler`, `num_inference_steps` and `fps` are the bundle's defaults; at a guidance
            of 1 it has no negative branch.
    """
    config = ExportConfig.create(
        format,
        settings,
        dtype=dtype,
        device=device,
        batch_size=batch_size,
        cards=cards,
        plugin=plugin,
        control=control,
    )
    weights = WeightsSpec(model, adapter, lora, lora_scale).validate()
    if (bundle := Bundle.find(model)) is not None:
        given = {"control": config.control, "dtype": dtype, "batch_size": batch_size, **settings}
        _require_buildable(bundle, config, output, given)
        weights.require_model_only()
    with atomic_write_bundle(output) as staging_directory:
        if bundle and config.toolchain:
            bundle.check_sizes()
            bundle.check_hashes()
            write_engines(bundle, config.toolchain, staging_directory)
        else:
            checkpoint = Checkpoint.find(*weights)
            if descriptor := checkpoint.describe():
                config.require_supported(descriptor)
            write_bundle(checkpoint, config, staging_directory)
    return expand_path(output)


def write_bundle(model: Checkpoint | SourceModel, config: ExportConfig, directory: Path) -> None:
    def write_graphs(into: Path) -> Bundle:
        return run_in_subprocess("export the model", partial(_write_graphs, model, config, into))

    if config.toolchain is None:
        write_graphs(directory)
    else:
        with TemporaryDirectory(dir=directory.parent) as scratch:
            write_engines(write_graphs(Path(scratch)), config.toolchain, directory)


def _write_graphs(model: Checkpoint | SourceModel, config: ExportConfig, directory: Path) -> Bundle:
    torch.fx.config.do_not_emit_stack_traces = True  # one for each node, which no bundle keeps
    if isinstance(model, Checkpoint):
        _write_training_record(model, directory)
    source = model.load(DTYPES[config.dtype]) if isinstance(model, Checkpoint) else model
    # Imported here, since a native export needs none of ONNX's libraries.
    if config.format == "native":
        from boxrt_export.native.write import write_native

        return write_native(source, config, directory)
    from boxrt_export.onnx.write import write_onnx

    return write_onnx(source, config, directory)


def _write_training_record(checkpoint: Checkpoint, directory: Path) -> None:
    """So that `boxrt eval` excludes the same clips for the bundle as for its model."""
    record = TrainingRecord.read(checkpoint.base)
    if checkpoint.control:
        record |= TrainingRecord.read(checkpoint.control.repository)
    if record != TrainingRecord():
        (directory / RECORD_FILE).write_text(record.model_dump_json(), encoding="utf-8")


def _require_buildable(
    bundle: Bundle, config: ExportConfig, output: StrPath, given: dict[str, object]
) -> None:
    if (bundle.manifest.format, config.format) != ("onnx", "tensorrt"):
        raise InputError(
            f"model: {bundle.name!r} is already a bundle, and only an onnx bundle can be exported "
            "again, to tensorrt; give the model that it came from"
        )
    if names := [name for name, value in given.items() if value is not None]:
        raise InputError(f"{names[0]}: the bundle {bundle.name!r} has fixed it; omit it")
    if expand_path(output).resolve() == bundle.directory.resolve():
        raise InputError(f"cannot write {fspath(output)}: it is the model; choose another name")
