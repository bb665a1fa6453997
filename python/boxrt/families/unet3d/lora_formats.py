"""Converts a single-file LoRA, with diffusers' or kohya's keys, to PEFT's settings and tensors."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY
from diffusers.models.model_loading_utils import load_state_dict
from diffusers.utils import convert_unet_state_dict_to_peft, get_peft_kwargs
from torch import Tensor, nn

from boxrt.errors import ModelError

_PEFT_PREFIX = "base_model.model."
_KEY_PATTERN = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_magnitude_vector|alpha)")
# Spellings of `lora.down` and `lora.up` by kohya, and by diffusers for a text encoder.
_FACTOR_SPELLINGS = re.compile(r"\.(?:lora_|lora_linear_layer\.)(down|up)\.")
_UNSUPPORTED_FORMATS = {
    ".hada_": "a LyCORIS LoHa",
    ".lokr_": "a LyCORIS LoKr",
    ".lora_mid.": "a LyCORIS LoCon with Tucker decomposition",
    ".dora_scale": "a DoRA in kohya's format",
    _PEFT_PREFIX: "a PEFT LoRA without its adapter_config.json",
}


class PeftLora(NamedTuple):
    """The contents of PEFT's adapter_config.json and adapter_model.safetensors."""

    settings: dict[str, Any]
    tensors: dict[str, Tensor]


def read_single_file(
    subject: str, path: Path, networks: Mapping[str, nn.Module]
) -> dict[str, PeftLora]:
    """Return the LoRA of each network that the file targets, by the network's name."""
    stored = load_state_dict(str(path))
    metadata = json.loads(stored.metadata.get(LORA_ADAPTER_METADATA_KEY, "{}"))
    if not stored:
        raise ModelError(f"{subject} has no tensors")
    return {
        part: _create_peft_lora(tensors, _select_settings(metadata, part))
        for part, tensors in _convert_keys(subject, stored, networks).items()
    }


def _convert_keys(
    subject: str, stored: Mapping[str, Tensor], networks: Mapping[str, nn.Module]
) -> dict[str, dict[str, Tensor]]:
    # kohya replaces dots with underscores. diffusers restores them only for a 2D U-Net's layers.
    layers = {
        _normalize_layer_name(f"{part}.{name}"): (part, name)
        for part, network in networks.items()
        for name, _ in network.named_modules()
    }
    respelled = {_FACTOR_SPELLINGS.sub(r".lora.\1.", key): x for key, x in stored.items()}
    converted: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in convert_unet_state_dict_to_peft(respelled).items():
        for marker, format_name in _UNSUPPORTED_FORMATS.items():
            if marker in key:
                raise ModelError(f"{subject} is {format_name}, which boxrt cannot merge")
        if not (match := _KEY_PATTERN.fullmatch(key)):
            raise ModelError(f"{subject} is not in diffusers' or kohya's format: it has {key}")
        if (layer := layers.get(_normalize_layer_name(match[1]))) is None:
            raise ModelError(f"{subject} is for another model: this one has no layer {match[1]}")
        part, name = layer
        converted[part][f"{name}.{match[2]}"] = tensor
    return converted


def _normalize_layer_name(name: str) -> str:
    """Reduce each tool's name for a layer to one spelling. A U-Net's prefix is optional."""
    name = re.sub(r"^(lora_)?unet_", "", name.replace(".", "_"))
    return re.sub(r"^(lora_te1?|text_encoder)_(text_model_)?", "text_encoder_", name)


def _select_settings(metadata: Mapping[str, Any], part: str) -> dict[str, Any]:
    """A pipeline prefixes each setting with its network's name, and a lone U-Net does not."""
    return {
        key.removeprefix(f"{part}."): value
        for key, value in metadata.items()
        if key.startswith(f"{part}.") or "." not in key
    }


def _create_peft_lora(tensors: dict[str, Tensor], settings: dict[str, Any]) -> PeftLora:
    """Without stored `settings`, infer them from the tensors."""
    weights = {key: x for key, x in tensors.items() if not key.endswith(".alpha")}
    if not settings:
        ranks = {key: x.shape[1] for key, x in weights.items() if key.endswith(".lora_B.weight")}
        alphas: dict[str, float] = {
            key.replace("lora_B.weight", "alpha"): rank for key, rank in ranks.items()
        }
        alphas |= {key: x.item() for key, x in tensors.items() if key not in weights}
        settings = get_peft_kwargs(ranks, alphas, weights)
    return PeftLora(settings, {_PEFT_PREFIX + key: x for key, x in weights.items()})
