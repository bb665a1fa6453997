"""Loads a diffusers or transformers network strictly, without running any remote code.

`from_pretrained` is not thread-safe: while it runs, it replaces PyTorch's default dtype, its
initialisers and `Module.register_parameter` for the whole process.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from posixpath import basename, join
from typing import Any, Self

import torch
from diffusers import ModelMixin
from diffusers.models.model_loading_utils import load_state_dict
from torch import Tensor, nn

from boxrt.backends.host_state import SkipInitialization
from boxrt.hub.repository import Repository, translate_read_errors
from boxrt.hub.weights import Weights, require_same_tensors


@dataclass(frozen=True)
class StoredNetwork:
    repository_name: str
    part: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # memory-mapped

    @classmethod
    def read(cls, repository: Repository, weights: Weights) -> Self:
        directory, tensors = repository.fetch(weights.with_config), {}
        with translate_read_errors(repository.name, weights.part):
            config = repository.read_json(join(weights.part, "config.json"))
            for file in _list_tensor_files(repository, weights):
                # It reads .bin files with weights_only, so a pickle cannot run code.
                tensors.update(load_state_dict(str(directory / file)))
        return cls(repository.name, weights.part, config, tensors)

    def load(self, network_class: Any, dtype: torch.dtype) -> Any:
        """Create the network on the CPU, with gradients disabled."""
        create = _create_diffusers if issubclass(network_class, ModelMixin) else _create_clip
        with translate_read_errors(self.repository_name, self.part):
            network, tensors = create(network_class, self.config, dict(self.tensors))
            subject = f"{self.part} of {self.repository_name!r}"
            assign_weights(subject, {"": network}, tensors, dtype)
        return network


def assign_weights(
    subject: str, modules: Mapping[str, nn.Module], stored: Mapping[str, Tensor], dtype: torch.dtype
) -> None:
    """Fill modules that were created on the meta device. Each has its name in `stored` as key."""
    prefixes = {module: name and f"{name}." for name, module in modules.items()}
    states = {module: module.state_dict() for module in prefixes}
    expected = {
        prefixes[module] + key: tensor
        for module, state in states.items()
        for key, tensor in state.items()
    }
    require_same_tensors(subject, expected, stored)
    for module, state in states.items():
        tensors = {key: stored[prefixes[module] + key].to(dtype).contiguous() for key in state}
        module.load_state_dict(tensors, assign=True)
        module.eval().requires_grad_(False)


def _list_tensor_files(repository: Repository, weights: Weights) -> list[str]:
    """A directory may also hold shards that an earlier save left, or a copy by another name."""
    if indexes := [file for file in weights.files if file not in weights.tensor_files]:
        shards = set(repository.read_json(indexes[0])["weight_map"].values())
        if files := [file for file in weights.tensor_files if basename(file) in shards]:
            return files
    return [file for file in weights.tensor_files if "-of-" not in basename(file)][:1]


def _create_diffusers(
    network_class: Any, config: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return an empty network, and `tensors` under their current names."""
    with torch.device("meta"), SkipInitialization():
        network = network_class.from_config(config)
    return network, network._fix_state_dict_keys_on_load(tensors)


def _create_clip(
    network_class: Any, config: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """As `_create_diffusers`, for the text encoder or the image encoder."""
    parsed_config = network_class.config_class.from_dict(config)
    parsed_config.dtype = None  # or a nested model would make it the process's default
    with torch.device("meta"), SkipInitialization():
        network = network_class(parsed_config)
    for module in network.modules():
        if hasattr(module, "position_ids"):  # the only buffer, which only older files store
            module.position_ids = torch.arange(module.position_ids.shape[1], device="cpu")[None]
    return network, {
        key.removeprefix("text_model."): tensor
        for key, tensor in tensors.items()
        if not key.endswith(".position_ids")
    }
