"""Loads a Boximator module or an LVD adapter strictly, and attaches it to a U-Net."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from boxrt.backends.stored_network import StoredNetwork, assign_weights
from boxrt.errors import ModelError
from boxrt.families.unet3d import lvd
from boxrt.families.unet3d.boximator import BoxEncoder, ControlConfig, attach_control
from boxrt.hub.registry import MODULE_DIRECTORY
from boxrt.hub.repository import Repository, translate_read_errors
from boxrt.validation import translate_validation_errors

AdapterConfig = ControlConfig | lvd.LvdConfig
AdapterEncoder = BoxEncoder | lvd.PhraseBoxEncoder

CONFIG, WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class ControlModule:
    """The location of a Boximator module's files."""

    repository: Repository
    prefix: str

    @classmethod
    def from_repository(cls, repository: Repository) -> Self:
        for prefix in (MODULE_DIRECTORY, ""):
            if {prefix + CONFIG, prefix + WEIGHTS} <= repository.files:
                return cls(repository, prefix)
        raise repository.create_error(
            f"has no complete control module, which needs "
            f"{CONFIG} and {WEIGHTS}, at the top or in {MODULE_DIRECTORY}"
        )

    @property
    def _subject(self) -> str:
        return f"the control module of {self.repository.name!r}"

    def read_config(self) -> ControlConfig:
        with (
            translate_read_errors(self.repository.name, "the control module"),
            translate_validation_errors(self._subject, ModelError),
        ):
            return ControlConfig.model_validate(self.repository.read_json(self.prefix + CONFIG))

    def attach(self, unet: Any) -> BoxEncoder:
        repository, weights, config = self.repository, self.prefix + WEIGHTS, self.read_config()
        with translate_read_errors(repository.name, "the control module"):
            repository.announce_download([weights])
            stored = load_file(repository.fetch([weights]) / weights)
        with torch.device("meta"):
            encoder, modules = attach_control(unet, config)
        assign_weights(self._subject, modules, stored, unet.dtype)
        return encoder


def split_lvd(unet: StoredNetwork) -> tuple[StoredNetwork, dict[str, Tensor]]:
    """Return the plain U-Net, and the tensors of the adapter that its files include, if any."""
    adapter = {key: x for key, x in unet.tensors.items() if re.search(lvd.KEY_PATTERN, key)}
    tensors = {key: x for key, x in unet.tensors.items() if key not in adapter}
    config = {name: value for name, value in unet.config.items() if name != "attention_type"}
    return replace(unet, config=config, tensors=tensors), adapter


def attach_stored_lvd(name: str, unet: Any, stored: Mapping[str, Tensor]) -> lvd.PhraseBoxEncoder:
    with torch.device("meta"):
        encoder, modules = lvd.attach_lvd(unet, unet.config.cross_attention_dim)
    assign_weights(f"the LVD adapter of {name!r}", modules, stored, unet.dtype)
    return encoder
