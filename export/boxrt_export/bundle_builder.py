"""The parts of a bundle that every format has."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save
from torch import nn

import boxrt
from boxrt.bundle.directory import Bundle, describe_file
from boxrt.bundle.manifest import (
    MANIFEST,
    SAMPLE,
    TOKENIZER,
    FileEntry,
    Format,
    GraphEntry,
    Manifest,
)
from boxrt.errors import ExportError
from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.families.unet3d.engine import get_unsupported_reason
from boxrt.families.unet3d.preprocessor import UNetPreprocessor
from boxrt.families.unet3d.scheduler import serialize_scheduler
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.request.settings import resolve_settings
from boxrt_export.config import ExportConfig
from boxrt_export.destination import list_files
from boxrt_export.graphs import Graph, trace_networks
from boxrt_export.sample import get_batched_types, record_sample
from boxrt_export.stage import stage
from boxrt_kernels.op import Runner


class BundleBuilder:
    """Writes a model's tokenizer and sample, and then the manifest for its graphs."""

    def __init__(self, source: SourceModel, config: ExportConfig, directory: Path) -> None:
        if reason := get_unsupported_reason(source.unet):
            raise ExportError(f"{source.name!r} cannot be exported: {reason}")
        self.preprocessor = create_bundle_preprocessor(source.preprocessor, config)
        self._source, self._config, self._directory = source, config, directory
        self._weights = {
            name: _compute_digest(network) for name, network in source.networks.items()
        }
        with stage("make the sample"):
            sample = record_sample(source, self.preprocessor)
        if not all(tensor.isfinite().all() for tensor in sample.values()):
            raise ExportError(f"{source.name!r} has corrupt weights: its results are not finite")
        self._examples = get_batched_types(sample, config.batch_size)
        with stage("write the sample and the tokenizer"):
            (directory / SAMPLE).write_bytes(save(dict(sample)))
            source.tokenizer.save_pretrained(directory / TOKENIZER)

    def trace(self, run: Runner) -> Iterator[Graph]:
        return trace_networks(self._source, self._examples, self._config.device, run)

    def finish(
        self,
        format: Format,
        graphs: Mapping[str, GraphEntry],
        libraries: Sequence[str] = (),
        targets: Sequence[str] = (),
    ) -> Bundle:
        # torch's package metadata can omit the build suffix, such as "+cu132".
        versions = {"boxrt": boxrt.__version__, "torch": str(torch.__version__)}
        versions |= {name: version(name) for name in ("diffusers", "transformers", *libraries)}
        manifest = Manifest(
            format=format,
            model=Path(self._source.name).name,  # without the exporting machine's directories
            dtype=self._config.dtype,
            batch_size=self._config.batch_size,
            defaults=self.preprocessor.defaults,
            targets=tuple(targets),
            libraries=versions,
            weights=self._weights,
            control=self.preprocessor.control,
            scheduler=serialize_scheduler(self.preprocessor.scheduler),
            graphs=dict(graphs),
            files=describe_files(self._directory),
        )
        return write_manifest(self._directory, manifest)


def create_bundle_preprocessor(model: UNetPreprocessor, config: ExportConfig) -> UNetPreprocessor:
    config.require_supported(model.descriptor)
    settings = resolve_settings(model.descriptor, config.options)
    model.noise_schedule.validate_steps(settings.sampler, settings.num_inference_steps)
    descriptor = replace(model.descriptor, defaults=settings.model_copy(update={"other_sizes": ()}))
    phrase_is_default = (
        config.control is None and model.control is None and config.format != "native"
    )
    if not (phrase_is_default or config.control == "phrase"):
        descriptor = replace(descriptor, max_phrase_objects=0)
    control = model.control
    if config.format == "native" and isinstance(control, ControlConfig):  # it has no gate input
        control = control.model_copy(update={"skip_without_boxes": False})
    return replace(model, descriptor=descriptor, control=control)


def describe_files(directory: Path) -> dict[str, FileEntry]:
    return {name: describe_file(directory / name) for name in list_files(directory)}


def write_manifest(directory: Path, manifest: Manifest) -> Bundle:
    (directory / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    return Bundle(manifest.model, directory, manifest)


def _compute_digest(network: nn.Module) -> str:
    """Hashes the values in the bundle's dtype, so that file format and sharding do not matter."""
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
