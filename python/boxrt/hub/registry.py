"""The named models and LoRAs, which registry.json lists."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from boxrt.errors import InputError
from boxrt.generation_config import GenerationConfig

BUNDLED = {"shapes": Path(__file__).parent / "shapes"}
DEFAULTS_FILE = "boxrt.json"
MODULE_DIRECTORY = "boximator/"  # a model's own Boximator control module


class RegistryEntry(BaseModel):
    """A location on the Hub, and what is known about it before any download."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    repository: str
    revision: str | None = None
    subfolder: str = ""
    architecture: str | None = None  # the denoiser's class; overrides model_index.json
    adapter: str | None = None  # the kind of adapter that the denoiser's weights include
    terms: str | None = None  # licence terms that the model card omits
    defaults: dict[str, Any] = {}  # as in boxrt.json


_REGISTRY = TypeAdapter(dict[str, dict[str, RegistryEntry]]).validate_json(
    Path(__file__).with_suffix(".json").read_bytes()
)
MODELS, LORAS = _REGISTRY["models"], _REGISTRY["loras"]


def read_named_defaults(model: str) -> GenerationConfig:
    """Return a named model's defaults without downloading it."""
    if model in BUNDLED:
        return GenerationConfig.model_validate_json((BUNDLED[model] / DEFAULTS_FILE).read_bytes())
    if model in MODELS:
        return GenerationConfig.model_validate(MODELS[model].defaults)
    raise InputError(
        f"model: expected one of {', '.join([*MODELS, *BUNDLED])}, got {model!r}; "
        "give its width, height, num_frames and fps instead"
    )
