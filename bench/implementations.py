"""The implementations of one model that the latency benchmark compares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

from baseline import CompiledBaseline
from boxrt.backends.runtime_config import BUNDLE_BACKENDS, RuntimeConfig
from boxrt.bundle.directory import Bundle
from boxrt.bundle.loading import load_bundle_runner, resolve_bundle_config
from boxrt.bundle.manifest import Format
from boxrt.bundle.onnxruntime import get_cuda_unavailable_reason
from boxrt.errors import BackendError
from boxrt.families.unet3d.reference import ReferenceBackend
from boxrt.families.unet3d.runner import Backend, UNetRunner
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.sampling.runner import ModelRunner
from boxrt_export.api import write_bundle
from boxrt_export.config import ExportConfig
from stage import Size

EAGER, COMPILED, BOXRT = "diffusers eager", "diffusers compiled", "boxrt"
FORMATS: tuple[Format, ...] = get_args(Format)

type RunnerFactory = Callable[[SourceModel], ModelRunner]  # may modify the model


class GenerationSettings(Size):
    num_inference_steps: int


@dataclass(frozen=True)
class BenchmarkConfig:
    """The settings that are common to all implementations."""

    runtime_config: RuntimeConfig
    size: GenerationSettings
    batch_size: int
    temporary_directory: Path

    def list_implementations(
        self, *, compiled: bool, formats: Sequence[Format]
    ) -> list[tuple[str, RunnerFactory]]:
        runtime_config = self.runtime_config

        def create_factory(backend: Callable[[SourceModel], Backend]) -> RunnerFactory:
            return lambda source: UNetRunner(source, backend(source), runtime_config)

        baseline = (
            COMPILED,
            create_factory(lambda source: CompiledBaseline(source, runtime_config.device)),
        )
        return [
            *([baseline] if compiled else []),  # first, so that it compiles while other stages run
            (
                EAGER,
                create_factory(
                    lambda source: ReferenceBackend(runtime_config.move_to_device(source.unet))
                ),
            ),
            (BOXRT, lambda source: source.create_runner(runtime_config)),
            *((f"{BOXRT} {name}", partial(self._export_and_load, name)) for name in formats),
        ]

    def _export_and_load(self, format: Format, source: SourceModel) -> ModelRunner:
        device, directory = self.runtime_config.device, self.temporary_directory / format
        if format == "tensorrt" and device.type != "cuda":
            raise BackendError("it needs an NVIDIA GPU")
        if format == "onnx" and (reason := get_cuda_unavailable_reason()) and device.type == "cuda":
            raise BackendError(reason)
        trace_device = device if format == "native" else None
        export_config = ExportConfig.create(
            format,
            self.size,
            dtype=self.runtime_config.dtype,
            device=trace_device,
            batch_size=self.batch_size,
        )
        directory.mkdir()
        write_bundle(source, export_config, directory)
        bundle, backend = Bundle.read(directory), BUNDLE_BACKENDS[format]
        return load_bundle_runner(
            bundle, resolve_bundle_config(bundle, device=device, backend=backend)
        )
