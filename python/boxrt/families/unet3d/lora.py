"""LoRAs, which are merged into the source model's weights at load time."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from diffusers.models.model_loading_utils import load_state_dict

from boxrt.errors import ModelError
from boxrt.families.unet3d.lora_formats import PeftLora, read_single_file
from boxrt.files import StrPath, expand_path
from boxrt.hub.registry import LORAS
from boxrt.hub.repository import Repository, translate_read_errors
from boxrt.hub.weights import require_same_tensors

_CONFIG = "adapter_config.json"
_PEFT_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin"
# Settings that describe the training run. One of them names a module for PEFT to import.
_TRAINING_ONLY_KEYS = (
    "megatron_config",
    "megatron_core",
    "task_type",
    "auto_mapping",
    "runtime_config",
)


@dataclass(frozen=True)
class Lora:
    repository: Repository
    weights: str
    scale: float

    @classmethod
    def find(cls, source: StrPath, scale: float | None) -> Self:
        """`source` is a name, a directory, a Hub id, or a file in either of the last two."""
        path = expand_path(source)
        if path.is_file() and path.name not in _PEFT_WEIGHTS:
            # Other files in its directory, such as a boxrt.json, may be unrelated.
            repository = Repository(os.fspath(source), frozenset([path.name]), path.parent)
            weights = path.name
        else:
            is_file = path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())
            directory, file = os.path.split(source) if is_file else (source, None)
            find_weights = partial(_find_weights, file=file)
            repository = Repository.find(directory or ".", LORAS, validate=find_weights)
            weights = find_weights(repository)
        return cls(repository, weights, 1.0 if scale is None else float(scale))

    @property
    def _subject(self) -> str:
        return f"the LoRA {self.repository.name!r}"

    def merge_into(self, unet: Any, text_encoder: Any) -> None:
        networks = {"unet": unet, "text_encoder": text_encoder}
        with translate_read_errors(self.repository.name, "the LoRA"):
            loras = self._read(networks)
        for part, lora in loras.items():
            self._merge(networks[part], lora)

    def _read(self, networks: Mapping[str, Any]) -> dict[str, PeftLora]:
        repository, settings = self.repository, None
        if self.weights in _PEFT_WEIGHTS and _CONFIG in repository.files:
            settings = repository.read_json(_CONFIG)
            if (peft_type := settings.get("peft_type")) != "LORA":
                raise ModelError(
                    f"{self._subject} has the peft_type {peft_type!r}; boxrt merges only 'LORA'"
                )
        repository.announce_download([self.weights])
        path = repository.fetch([self.weights]) / self.weights
        if settings is None:
            return read_single_file(self._subject, path, networks)
        return {"unet": PeftLora(settings, load_state_dict(str(path)))}

    def _merge(self, network: Any, lora: PeftLora) -> None:
        import peft

        settings = {key: x for key, x in lora.settings.items() if key not in _TRAINING_ONLY_KEYS}
        # Initialise normally, because methods such as PiSSA modify the base weights as they do.
        with translate_read_errors(self.repository.name, "the target layers"):
            config = peft.LoraConfig.from_peft_type(**settings | {"peft_type": "LORA"})
            wrapped = peft.get_peft_model(network, config)
        expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        require_same_tensors(self._subject, expected, lora.tensors)
        peft.set_peft_model_state_dict(wrapped, lora.tensors)
        with peft.helpers.rescale_adapter_scale(wrapped, self.scale):
            wrapped.merge_and_unload()
        network.eval().requires_grad_(False)


def _find_weights(repository: Repository, file: str | None) -> str:
    """Return `file`, or by default the only LoRA at the repository's top level."""
    files = repository.files
    if file is not None:
        if file not in files:
            raise repository.create_error(f"has no file {file}")
        return file
    if peft_weights := [name for name in _PEFT_WEIGHTS if name in files]:
        if _CONFIG not in files:
            raise repository.create_error(f"is not a PEFT LoRA: it lacks {_CONFIG}")
        return peft_weights[0]
    if diffusers_weights := [name for name in _DIFFUSERS_WEIGHTS if name in files]:
        return diffusers_weights[0]
    if _CONFIG in files:
        raise repository.create_error(f"is not a PEFT LoRA: it lacks {_PEFT_WEIGHTS[0]}")
    if nested := sorted(name for name in files if name.endswith(f"/{_CONFIG}")):
        example = nested[0].rpartition("/")[0]
        raise repository.create_error(
            f"is not a LoRA; name one of its directories, such as {example}"
        )
    candidates = sorted(name for name in files if name.endswith(".safetensors"))
    if len(candidates) != 1:
        hint = f"; name one, such as {candidates[0]}" if candidates else ""
        raise repository.create_error(f"has {len(candidates)} .safetensors files{hint}")
    return candidates[0]
