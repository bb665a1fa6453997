"""The inputs for one video."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Unpack, cast

from PIL.Image import Image
from pydantic import ConfigDict, TypeAdapter, with_config

from boxrt.errors import InputError
from boxrt.media import ImageSource, read_image
from boxrt.options import Options, Prompt
from boxrt.scene import Boxes, Scene, Track, as_scene
from boxrt.scene.values import set_frozen_fields
from boxrt.validation import prefix_errors, translate_validation_errors

_PROMPT: TypeAdapter[str] = TypeAdapter(Prompt)
_OPTIONS = TypeAdapter(with_config(ConfigDict(arbitrary_types_allowed=True))(Options))
# Names from the CLI and from diffusers, for suggestions.
_SYNONYMS = {
    "scene": "boxes",
    "image": "first_frame",
    "generator": "seed",
    "scheduler": "sampler",
    "steps": "num_inference_steps",
}


@dataclass(frozen=True, init=False, eq=False)
class Request:
    """The arguments of `generate`, with files read and model-independent validation done."""

    prompt: str
    scene: Scene | None  # also None if it has no tracks
    first_frame: Image | None
    last_frame: Image | None
    options: Options  # without `last_frame`

    def __init__(
        self,
        prompt: str,
        boxes: Boxes | None = None,
        first_frame: ImageSource | None = None,
        **options: Unpack[Options],
    ) -> None:
        with translate_validation_errors("prompt"):
            prompt = _PROMPT.validate_python(prompt)
        options = validate_options(options)
        with prefix_errors("last_frame"):
            source = options.pop("last_frame", None)
            last_frame = None if source is None else read_image(source)
        scene = None if boxes is None else as_scene(boxes)
        set_frozen_fields(
            self,
            prompt=prompt,
            scene=scene if scene and scene.tracks else None,
            first_frame=None if first_frame is None else read_image(first_frame),
            last_frame=last_frame,
            options=options,
        )

    @property
    def image(self) -> Image | None:
        """The image that the scene's coordinates refer to."""
        return self.first_frame or self.last_frame

    @property
    def tracks(self) -> tuple[Track, ...]:
        return self.scene.tracks if self.scene else ()


def validate_options(
    options: Mapping[str, object], allowed: Collection[str] = tuple(Options.__annotations__)
) -> Options:
    """Return the converted options, without those that are None."""
    for name in options:
        if name not in allowed:
            matches = [_SYNONYMS[name]] if name in _SYNONYMS else get_close_matches(name, allowed)
            hint = f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(allowed)}"
            raise InputError(f"{name}: unknown keyword; {hint}")
    with translate_validation_errors():
        validated = _OPTIONS.validate_python(options)
    return cast(Options, {name: value for name, value in validated.items() if value is not None})
