"""Writes trained weights in the layouts that `boxrt.load` reads."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save
from torch import Tensor

from boxrt.data.training_record import RECORD_FILE, TrainingRecord
from boxrt.families.unet3d.adapters import CONFIG, WEIGHTS
from boxrt.families.unet3d.scheduler import get_explicit_config
from boxrt.files import atomic_write
from boxrt.hub.registry import DEFAULTS_FILE, MODULE_DIRECTORY
from boxrt.training.training_module import TrainingModule

_MODEL_INDEX_FILE = "model_index.json"
_UNET_WEIGHTS_FILE = "unet/diffusion_pytorch_model.safetensors"


def write_module(directory: Path, training_module: TrainingModule, record: TrainingRecord) -> None:
    _stage_files(directory, _encode_module(training_module, record)).close()


def write_pipeline(
    directory: Path, training_module: TrainingModule, record: TrainingRecord
) -> None:
    """A failed write keeps the earlier pipeline, and an interrupted commit cannot be loaded."""
    source = training_module.source
    source.vae.register_to_config(_name_or_path="")  # keep the local path out of shared output
    frozen_components = {
        name: getattr(source, name) for name in ("text_encoder", "tokenizer", "vae")
    }
    for name, component in frozen_components.items():
        if not (directory / name).exists():
            with TemporaryDirectory(dir=directory, prefix=".boxrt-") as temporary_directory:
                component.save_pretrained(Path(temporary_directory, name))
                Path(temporary_directory, name).rename(directory / name)
    # `save_pretrained` would make DDIM's defaults explicit, and other samplers would inherit them.
    scheduler_config = {"_class_name": "DDIMScheduler"} | get_explicit_config(source.scheduler)
    # An LVD checkpoint's attention_type would create layers that the module replaces.
    unet_config = {"_class_name": "UNet3DConditionModel"} | {
        key: value
        for key, value in source.unet.config.items()
        if not key.startswith("_") and key != "attention_type"
    }
    model_index = {
        name: [type(component).__module__.partition(".")[0], type(component).__name__]
        for name, component in frozen_components.items()
    }
    model_index["scheduler"] = ["diffusers", "DDIMScheduler"]
    model_index["unet"] = ["diffusers", "UNet3DConditionModel"]
    files = {
        _MODEL_INDEX_FILE: _encode_json({"_class_name": "TextToVideoSDPipeline", **model_index}),
        DEFAULTS_FILE: _encode_json(source.preprocessor.defaults.model_dump()),
        "scheduler/scheduler_config.json": _encode_json(scheduler_config),
        "unet/config.json": _encode_json(unet_config),
        _UNET_WEIGHTS_FILE: _encode_tensors(training_module.get_base_weights()),
    }
    with _stage_files(directory, files | _encode_module(training_module, record)):
        (directory / _MODEL_INDEX_FILE).unlink(missing_ok=True)


def _encode_module(training_module: TrainingModule, record: TrainingRecord) -> dict[str, bytes]:
    files = {
        WEIGHTS: _encode_tensors(training_module.get_control_weights()),
        CONFIG: _encode_json(training_module.box_encoder.config.model_dump()),
        RECORD_FILE: _encode_json(record.model_dump()),
    }
    return {MODULE_DIRECTORY + name: content for name, content in files.items()}


def _stage_files(directory: Path, files: Mapping[str, bytes]) -> ExitStack:
    """Write temporary files, which replace `files` in reverse order when the result is closed."""
    with ExitStack() as stack:
        for name, content in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            stack.enter_context(atomic_write(directory / name)).write_bytes(content)
        return stack.pop_all()


def _encode_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _encode_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
