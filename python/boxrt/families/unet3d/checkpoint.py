"""Assembles a source model: a diffusers-layout pipeline, any LoRA, and any adapter."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from diffusers import AutoencoderKL, DDIMScheduler, I2VGenXLUNet, UNet3DConditionModel
from torch import Tensor
from transformers import CLIPTextModel, CLIPTokenizer, CLIPVisionModelWithProjection

from boxrt.backends.host_state import SkipInitialization
from boxrt.backends.stored_network import StoredNetwork
from boxrt.errors import ModelError
from boxrt.families.unet3d.adapters import (
    AdapterEncoder,
    ControlModule,
    attach_stored_lvd,
    split_lvd,
)
from boxrt.families.unet3d.image_input import ImageEncoder
from boxrt.families.unet3d.lora import Lora
from boxrt.families.unet3d.lvd import LvdConfig
from boxrt.families.unet3d.preprocessor import create_descriptor
from boxrt.families.unet3d.scheduler import create_scheduler, deserialize_scheduler
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.files import StrPath
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import LatentGeometry, ModelDescriptor
from boxrt.hub.registry import MODULE_DIRECTORY
from boxrt.hub.repository import Repository, translate_read_errors
from boxrt.hub.weights import select_weights
from boxrt.hub.weights_spec import WeightsSpec
from boxrt.validation import translate_validation_errors

_SHARED_PARTS = {"vae": AutoencoderKL, "text_encoder": CLIPTextModel}
_LAYOUTS: dict[str, dict[str, Any]] = {  # by the U-Net's class
    "UNet3DConditionModel": {"unet": UNet3DConditionModel, **_SHARED_PARTS},
    "I2VGenXLUNet": {
        "unet": I2VGenXLUNet,
        "image_encoder": CLIPVisionModelWithProjection,
        **_SHARED_PARTS,
    },
}
_INDEX, _SCHEDULER = "model_index.json", "scheduler/scheduler_config.json"
_IMAGE_PROCESSOR_CONFIG = "feature_extractor/preprocessor_config.json"
_IMAGE_CONFIGS = "image_encoder/config.json", _IMAGE_PROCESSOR_CONFIG
_REQUIRED = [_INDEX, _SCHEDULER, *(f"{part}/config.json" for part in ("unet", *_SHARED_PARTS))]
_STABLE_DIFFUSION_LATENTS = LatentGeometry(channels=4, spatial_scale=8)
_MODULE_SPECIFIC_DEFAULTS = {"auto_control", "hard_interpolation"}
_TOKENIZER_FILES = re.compile(r"tokenizer/[^/]+\.(json|txt)")
_VOCABULARIES = {"tokenizer/tokenizer.json"}, {"tokenizer/vocab.json", "tokenizer/merges.txt"}


@dataclass(frozen=True)
class Checkpoint:
    """A U-Net pipeline whose files have been located, but not yet downloaded or read."""

    base: Repository
    control: ControlModule | None
    lora: Lora | None = None

    @classmethod
    def find(
        cls,
        model: StrPath,
        adapter: StrPath | None = None,
        lora: StrPath | None = None,
        lora_scale: float | None = None,
    ) -> Self:
        """For training and export, which support only this family."""
        weights = WeightsSpec(model, adapter, lora, lora_scale)
        base = Repository.find(model, validate=partial(cls.validate_files, weights=weights))
        return cls.from_repository(base, weights)

    @staticmethod
    def matches(repository: Repository) -> bool:
        return "unet/config.json" in repository.files

    @staticmethod
    def validate_files(repository: Repository, weights: WeightsSpec) -> None:
        _require_pipeline(repository)
        if weights.adapter is None:
            _find_own_module(repository)

    @classmethod
    def from_repository(cls, repository: Repository, weights: WeightsSpec) -> Self:
        lora = None if weights.lora is None else Lora.find(weights.lora, weights.lora_scale)
        if weights.adapter is None:
            return cls(repository, _find_own_module(repository), lora)
        adapter = Repository.find(weights.adapter, validate=ControlModule.from_repository)
        return cls(repository, ControlModule.from_repository(adapter), lora)

    def describe(self) -> ModelDescriptor | None:
        """From the registry and configs, so that an invalid request downloads no weights."""
        entry = self.base.entry
        if entry is None or entry.architecture is None:
            return None
        own_adapter = LvdConfig() if entry.adapter == "lvd" else None
        return create_descriptor(
            self.base.name,
            self._read_defaults(),
            _STABLE_DIFFUSION_LATENTS,
            self.control.read_config() if self.control else own_adapter,
            requires_first_frame="image_encoder" in _LAYOUTS[entry.architecture],
        )

    def load(self, dtype: torch.dtype) -> SourceModel:
        """Load the model on the CPU, with gradients disabled."""
        base, name = self.base, self.base.name
        with translate_read_errors(name, "its configuration"):
            layout = self._read_layout()
            scheduler = self._read_scheduler()
        defaults = self._read_defaults()
        with translate_read_errors(name, "tokenizer"):
            directory = base.fetch(list(filter(_TOKENIZER_FILES.fullmatch, base.files)))
            tokenizer = CLIPTokenizer.from_pretrained(directory / "tokenizer")
        prefer_fp16 = dtype == torch.float16
        weights = {part: select_weights(base, part, prefer_fp16=prefer_fp16) for part in layout}
        base.announce_download([file for part in weights.values() for file in part.files])

        def load_part(part: str) -> Any:
            return StoredNetwork.read(base, weights[part]).load(layout[part], dtype)

        vae, text_encoder = load_part("vae"), load_part("text_encoder")
        stored_unet, stored_lvd = split_lvd(StoredNetwork.read(base, weights["unet"]))
        unet = stored_unet.load(layout["unet"], dtype)
        box_encoder = self._extend_unet(unet, text_encoder, stored_lvd)
        _require_matching_parts(name, unet, vae, text_encoder, tokenizer)
        if defaults.adapter_step_fraction is not None and not stored_lvd:
            raise ModelError(
                f"boxrt.json sets adapter_step_fraction, but {name!r} has no LVD adapter; remove it"
            )
        image_encoder = None
        if "image_encoder" in layout:
            with translate_read_errors(name, _IMAGE_PROCESSOR_CONFIG):
                image_config = base.read_json(_IMAGE_PROCESSOR_CONFIG)
                mean, std = image_config["image_mean"], image_config["image_std"]
            image_encoder = ImageEncoder(load_part("image_encoder"), mean, std)
        return SourceModel(
            name=name,
            unet=unet,
            box_encoder=box_encoder,
            vae=vae,
            text_encoder=text_encoder,
            tokenizer=tokenizer,
            scheduler=scheduler,
            defaults=defaults,
            image_encoder=image_encoder,
        )

    def _read_layout(self) -> dict[str, Any]:
        base, index = self.base, self.base.read_json(_INDEX)
        if base.entry and base.entry.architecture:
            index["unet"] = ["diffusers", base.entry.architecture]
        match index.get("unet"):
            case [_, str(class_name)]:
                layout = _LAYOUTS.get(class_name, _LAYOUTS["UNet3DConditionModel"])
            case _:
                raise base.create_corrupt_file_error(_INDEX, "it lists no U-Net")
        for part, network_class in layout.items():
            expected = [network_class.__module__.partition(".")[0], network_class.__name__]
            # diffusers 0.15 saved null as the library of a class from outside its own package.
            if index.get(part) not in (expected, [None, network_class.__name__]):
                raise ModelError(
                    f"{part} of {base.name!r} is {index.get(part)}, where boxrt needs {expected}; "
                    "it never runs code that comes with a model"
                )
        if "image_encoder" in layout:
            _require_files(base, _IMAGE_CONFIGS)
        return layout

    def _read_scheduler(self) -> DDIMScheduler:
        config = self.base.read_json(_SCHEDULER)
        # Older training runs used `save_pretrained`, which also wrote the implicit values.
        if "training.json" in self.base.files and "_diffusers_version" in config:
            return deserialize_scheduler(config)
        return create_scheduler(config)

    def _read_defaults(self) -> GenerationConfig:
        """A LoRA's defaults override the base model's: a few-step LoRA needs its own sampler."""
        defaults = GenerationConfig()
        for source in [self.base, *([self.lora.repository] if self.lora else [])]:
            with translate_validation_errors(f"boxrt.json of {source.name!r}", ModelError):
                defaults = GenerationConfig.model_validate(
                    defaults.model_dump() | source.read_defaults()
                )
        if _has_own_module(self.base) and not (
            self.control and self.control.repository is self.base
        ):
            # These were measured with the model's own module, and would hide another's behaviour.
            return GenerationConfig(**defaults.model_dump(exclude=_MODULE_SPECIFIC_DEFAULTS))
        return defaults

    def _extend_unet(
        self, unet: Any, text_encoder: Any, stored_lvd: dict[str, Tensor]
    ) -> AdapterEncoder | None:
        """Merge any LoRA and attach any adapter. Returns the adapter's encoder."""
        # Before the adapter, whose layers have names that a LoRA's patterns would match too.
        if self.lora is not None:
            with SkipInitialization():
                self.lora.merge_into(unet, text_encoder)
        if self.control is not None:
            return self.control.attach(unet)
        return attach_stored_lvd(self.base.name, unet, stored_lvd) if stored_lvd else None


def _require_pipeline(base: Repository) -> None:
    parts = ["unet", *_SHARED_PARTS]
    _require_files(base, _REQUIRED)
    if any(file.startswith("image_encoder/") for file in base.files):
        _require_files(base, _IMAGE_CONFIGS)
        parts.append("image_encoder")
    for part in parts:
        select_weights(base, part, prefer_fp16=False)


def _has_own_module(base: Repository) -> bool:
    return any(file.startswith(MODULE_DIRECTORY) for file in base.files)


def _find_own_module(base: Repository) -> ControlModule | None:
    return ControlModule.from_repository(base) if _has_own_module(base) else None


def _require_files(base: Repository, expected: Iterable[str]) -> None:
    missing = [file for file in expected if file not in base.files]
    if not any(vocabulary <= base.files for vocabulary in _VOCABULARIES):
        missing.append("tokenizer/tokenizer.json")
    if missing:
        raise base.create_error(
            f"is not a diffusers video pipeline: it lacks {', '.join(missing)}. "
            "Nor is it a bundle's own directory, which contains manifest.json"
        )


def _require_matching_parts(
    name: str, unet: Any, vae: Any, text_encoder: Any, tokenizer: Any
) -> None:
    pairs = {
        "latent channels in": (unet.config.in_channels, vae.config.latent_channels),
        "latent channels out": (unet.config.out_channels, vae.config.latent_channels),
        "text channels": (unet.config.cross_attention_dim, text_encoder.config.hidden_size),
    }
    for quantity, (expected, actual) in pairs.items():
        if expected != actual:
            raise ModelError(
                f"the U-Net of {name!r} has {expected} {quantity}, "
                f"but its other parts have {actual}"
            )
    # Without a vocabulary, transformers builds a tokenizer that maps all prompts to the same ids.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"the tokenizer of {name!r} has no vocabulary")
