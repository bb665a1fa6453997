"""The server's configuration."""

import re
from functools import cached_property
from typing import Annotated, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    WithJsonSchema,
    field_validator,
)

from boxrt.files import expand_path
from boxrt.generation_config import GenerationConfig
from boxrt.hub import DEFAULT_MODEL
from boxrt.options import DEFAULT_BATCH_SIZE

_DEFAULT_MAX_MEGAPIXELS = 32
# Admits 1024x1024. The cost of spatial attention is quadratic in a frame's pixels.
_DEFAULT_MAX_FRAME_MEGAPIXELS = 1.05


class Size(NamedTuple):
    width: int
    height: int
    num_frames: int | None = None

    @classmethod
    def parse(cls, text: object, *, with_frames: bool = False) -> Self:
        if not isinstance(text, str):
            raise ValueError("expected text, such as 256x256")
        pattern = r"\d{1,6}x\d{1,6}" + r"(x\d{1,6})?" * with_frames
        written = "x".join(side.strip() for side in text.lower().split("x", 3))
        if not re.fullmatch(pattern, written) or 0 in (sides := [*map(int, written.split("x"))]):
            form = "WIDTHxHEIGHT or WIDTHxHEIGHTxFRAMES" if with_frames else "WIDTHxHEIGHT"
            raise ValueError(f"got {written[:40]!r}; write {form}, such as 256x256")
        return cls(*sides)


Sides = Annotated[Size, BeforeValidator(Size.parse), WithJsonSchema({"type": "string"})]
VideoSize = Annotated[Size, BeforeValidator(lambda text: Size.parse(text, with_frames=True))]


class Settings(BaseModel):
    """The flags of `boxrt serve`, and the arguments of its Ray application."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # As in `boxrt.load`.
    model: str = DEFAULT_MODEL
    adapter: str | None = None
    lora: str | None = None
    lora_scale: float | None = None
    backend: str = "auto"
    device: str | None = None
    dtype: str | None = None

    name: str | None = None
    api_key: tuple[SecretStr, ...] = ()
    warm: tuple[VideoSize, ...] = ()
    batch_size: PositiveInt = DEFAULT_BATCH_SIZE
    max_jobs: PositiveInt = 64
    max_upload_mib: PositiveInt = 32
    max_scene_mib: PositiveInt = 4
    max_megapixels: PositiveFloat | None = None
    max_frame_megapixels: PositiveFloat | None = None
    max_steps: PositiveInt = 200
    keep_seconds: PositiveFloat = 3600
    drain_seconds: float = Field(default=15, ge=0)
    stall_seconds: PositiveFloat = 900
    upload_timeout_seconds: PositiveFloat = 30

    @field_validator("api_key", mode="before")
    @classmethod
    def _split_api_keys(cls, value: object) -> list[str]:
        """An environment variable or a Ray argument separates its keys with whitespace."""
        if value is None:
            return []
        keys: list[str] = []
        for text in value if isinstance(value, list | tuple) else [value]:
            if not (isinstance(text, str) and re.fullmatch(r"\s*[!-~][\s!-~]*", text)):
                raise ValueError("it must be one or more printable ASCII characters")
            keys += text.split()
        return keys

    @field_validator("warm", mode="before")
    @classmethod
    def _split_sizes(cls, sizes: object) -> object:
        """Ray's command line gives each argument once, as text."""
        return sizes.split(",") if isinstance(sizes, str) else sizes

    def resolve_max_megapixels(self, defaults: GenerationConfig) -> float:
        """Unless it is set, the limit is never below the model's default video."""
        default_megapixels = defaults.width * defaults.height * defaults.num_frames / 1e6
        return self.max_megapixels or max(_DEFAULT_MAX_MEGAPIXELS, default_megapixels)

    def resolve_max_frame_megapixels(self, defaults: GenerationConfig) -> float:
        """Unless it is set, the limit is never below the model's default size or a `warm` size."""
        sizes = Size(defaults.width, defaults.height), *self.warm
        largest = max(size.width * size.height / 1e6 for size in sizes)
        return self.max_frame_megapixels or max(_DEFAULT_MAX_FRAME_MEGAPIXELS, largest)

    @cached_property
    def public_name(self) -> str:
        """The model's name for clients, which never includes a path."""
        directory = expand_path(self.model)
        return self.name or (directory.resolve().name if directory.is_dir() else self.model)
