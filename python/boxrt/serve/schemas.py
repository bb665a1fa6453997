"""The schema of a video request. No field can name a path, an address or a model to load."""

import re
from base64 import b64decode
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model

from boxrt.errors import InputError
from boxrt.generation_config import GenerationConfig
from boxrt.options import OPTION_TYPES, PLAIN_NUMBER, Options, Prompt
from boxrt.serve.settings import Settings, Sides

OutputFormat = Literal["mp4", "gif", "webp"]
MEDIA_TYPES: dict[OutputFormat, str] = {
    "mp4": "video/mp4",
    "gif": "image/gif",
    "webp": "image/webp",
}
_DATA_URL_PREFIX = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def _read_image_bytes(value: object) -> bytes:
    if isinstance(value, dict) and value.keys() == {"image_url"}:  # as in OpenAI's API
        value = value["image_url"]
    if isinstance(value, bytes):
        return value
    if not (isinstance(value, str) and (prefix := _DATA_URL_PREFIX.match(value))):
        raise ValueError(
            "upload the image as a file, or send it as data:image/png;base64,... (in curl, with "
            "--form-string); the server opens no path or URL"
        )
    try:
        return b64decode(value[prefix.end() :].replace("\r", "").replace("\n", ""), validate=True)
    except ValueError as error:
        raise ValueError(f"the data URL is not valid base64: {error}") from None


def _require_one_video(count: int) -> int:
    if count != 1:
        raise ValueError(f"got {count}; a job makes one video, so send one request for each")
    return count


class _VideoFields(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: Prompt
    scene: str | bytes | None = Field(None, description="A scene file's JSON")
    input_reference: Annotated[bytes, BeforeValidator(_read_image_bytes)] | None = None
    last_frame: Annotated[bytes, BeforeValidator(_read_image_bytes)] | None = None
    model: str | None = Field(None, max_length=200)
    size: Sides | None = None
    seconds: Annotated[float, Field(gt=0, le=10_000), PLAIN_NUMBER] | None = None
    output_format: OutputFormat = "mp4"
    n: Annotated[int, PLAIN_NUMBER, AfterValidator(_require_one_video)] | None = None


_OPTION_FIELDS: dict[str, Any] = {
    name: (annotation, None) for name, annotation in OPTION_TYPES.items()
}
_OptionFields = create_model("_OptionFields", __base__=_VideoFields, **_OPTION_FIELDS)


class VideoRequest(_OptionFields):
    """The fields of `POST /v1/videos`. Those that `boxrt.generate` has mean the same here."""

    if TYPE_CHECKING:  # the derived fields that the server itself reads
        width: int | None = None
        height: int | None = None
        num_frames: int | None = None
        num_inference_steps: int | None = None
        fps: float | None = None

    def options(self, defaults: GenerationConfig, settings: Settings) -> Options:
        """Return the keywords of `generate`, after checking this server's limits."""
        if self.model not in (None, settings.public_name):
            raise InputError(
                f"model: got {self.model!r}, and this server runs only {settings.public_name!r}; "
                "name that, or omit it"
            )
        width, height = self._resolve_size(defaults)
        frames = self._count_frames(defaults)
        max_megapixels = settings.resolve_max_megapixels(defaults)
        if (megapixels := width * height * frames / 1e6) > max_megapixels:
            raise InputError(
                f"size: {frames} frames of {width}x{height} are {megapixels:,.1f} megapixels, and "
                f"this server makes at most {max_megapixels:g}; lower one of them"
            )
        max_frame_megapixels = settings.resolve_max_frame_megapixels(defaults)
        if (frame_megapixels := width * height / 1e6) > max_frame_megapixels:
            raise InputError(
                f"size: a frame of {width}x{height} is {frame_megapixels:,.2f} megapixels, and "
                f"this server's limit for one frame is {max_frame_megapixels:g}; lower the size"
            )
        steps = self.num_inference_steps or defaults.num_inference_steps
        if steps > settings.max_steps:
            raise InputError(
                f"num_inference_steps: got {steps}; this server takes at most {settings.max_steps}"
            )
        values: Any = self.model_dump(include={*_OPTION_FIELDS, "last_frame"})
        options: Options = values | {"num_frames": frames}
        if self.size:  # with no size at all, the image's aspect ratio selects a trained one
            options |= {"width": width, "height": height}
        return options

    def _resolve_size(self, defaults: GenerationConfig) -> tuple[int, int]:
        if self.size is None:
            return self.width or defaults.width, self.height or defaults.height
        width, height, _ = self.size
        for name, side, expected in ("width", self.width, width), ("height", self.height, height):
            if side not in (None, expected):
                raise InputError(f"{name}: got {side}, and size is {width}x{height}; omit one")
        return width, height

    def _count_frames(self, defaults: GenerationConfig) -> int:
        if self.seconds is None:
            return self.num_frames or defaults.num_frames
        fps = self.fps or defaults.fps
        frames = max(1, round(self.seconds * fps))
        if self.num_frames not in (None, frames):
            raise InputError(
                f"seconds: {self.seconds:g} at {fps:g} fps are {frames} frames, and num_frames is "
                f"{self.num_frames}; omit one of them"
            )
        return frames
