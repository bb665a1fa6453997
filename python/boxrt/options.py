"""The schema of generation options. Python keywords, CLI flags and HTTP fields derive from it.

This module imports neither pydantic nor NumPy, because `boxrt --help` reads it.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event
from typing import Annotated, Any, Literal, TypedDict, get_args, get_type_hints

DEFAULT_BATCH_SIZE = 4
DEFAULT_SLOT_COUNT = 8  # the number of objects that the paper's module controls


class _Limits:
    """pydantic metadata: constraints such as `ge` and `max_length`."""

    def __init__(self, **limits: float) -> None:
        self._limits = limits

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        schema = handler(source) | self._limits
        return schema | {"allow_inf_nan": False} if source is float else schema


class _Converter:
    """pydantic metadata: a function that is applied before validation."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self._convert, handler(source))


def _convert_number(value: Any) -> Any:
    """Without this, NumPy integers pass through a float and True counts as 1."""
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, bool):
        raise ValueError(f"got {value}; pass a number")
    return value


def _normalize_control(value: Any) -> Any:
    return value if value == "auto" else "+".join(split_control(value))


def split_control(control: str) -> tuple[ControlMethod, ...]:
    """Return the methods of a combination such as "adapter+drag", in their canonical order."""
    names = re.split(r"[+\s]+", str(control).strip())  # URL decoding turns + into a space
    if not set(names) <= set(CONTROL_METHODS):
        raise ValueError(
            f"got {control!r}; choose auto, or any of {', '.join(CONTROL_METHODS)} joined by +"
        )
    return tuple(method for method in CONTROL_METHODS if method in names)


PLAIN_NUMBER = _Converter(_convert_number)

Prompt = Annotated[str, _Limits(max_length=10_000)]
Seed = Annotated[int, _Limits(ge=0, lt=2**64), PLAIN_NUMBER]
SideLength = Annotated[int, _Limits(ge=1, le=4096), PLAIN_NUMBER]
FrameCount = Annotated[int, _Limits(ge=1, le=512), PLAIN_NUMBER]
StepCount = Annotated[int, _Limits(ge=1, le=1000), PLAIN_NUMBER]
# A scale below 1 would weaken the prompt and the boxes, whereas in diffusers it disables guidance.
GuidanceScale = Annotated[float, _Limits(ge=1, le=100), PLAIN_NUMBER]
FrameRate = Annotated[float, _Limits(ge=0.1, le=240), PLAIN_NUMBER]
UnitInterval = Annotated[float, _Limits(ge=0, le=1), PLAIN_NUMBER]
# Excludes 0, which would ignore the boxes.
StepFraction = Annotated[float, _Limits(gt=0, le=1), PLAIN_NUMBER]
CandidateCount = Annotated[int, _Limits(ge=1, le=16), PLAIN_NUMBER]
Preset = Literal["exact", "fast", "draft"]
# A model's descriptor lists the subset of each that it supports.
Sampler = Literal["ddim", "dpmsolver++", "lcm"]
ControlMethod = Literal["adapter", "phrase", "drag"]
CONTROL_METHODS: tuple[ControlMethod, ...] = get_args(ControlMethod)
Control = Annotated[str, _Converter(_normalize_control)]
Background = Literal["dynamic", "static"]

type StepCallback = Callable[[int, int], object]  # receives the completed and total step counts


@dataclass(frozen=True)
class Help:
    text: str
    flag_alias: str | None = None


class GenerationOptions(TypedDict, total=False):
    """The serialisable options. One that is omitted or None takes the model's default."""

    negative_prompt: Annotated[
        Prompt | None, Help('What guidance moves away from. "" disables the model default.')
    ]
    sampler: Annotated[Sampler | None, Help("ddim, dpmsolver++ or lcm.")]
    num_inference_steps: Annotated[StepCount | None, Help("The number of steps.", "--steps")]
    guidance_scale: Annotated[GuidanceScale | None, Help("1 disables guidance.", "--guidance")]
    num_frames: Annotated[FrameCount | None, Help("The number of frames.", "--frames")]
    width: Annotated[SideLength | None, Help("In pixels, a multiple of 8.")]
    height: Annotated[SideLength | None, Help("In pixels, a multiple of 8.")]
    fps: Annotated[FrameRate | None, Help("The playback frame rate.")]
    seed: Annotated[Seed | None, Help("Random by default, and reported with the result.")]
    preset: Annotated[
        Preset | None, Help("exact (the default), or fast or draft, which extrapolate some steps.")
    ]
    control: Annotated[
        Control | None, Help("auto (the default), or any of adapter, phrase and drag joined by +.")
    ]
    background: Annotated[
        Background | None, Help("dynamic (the default), or static to freeze it outside the boxes.")
    ]
    score: Annotated[
        bool | None, Help("Track the objects, and report each one's IoU with its boxes.")
    ]
    best_of: Annotated[
        CandidateCount | None, Help("Generate this many seeds, and keep the best-scoring video.")
    ]
    phrase_share: Annotated[
        UnitInterval | None, Help("The fraction of the steps in which phrases are boosted.")
    ]
    adapter_step_fraction: Annotated[
        StepFraction | None, Help("The fraction of the steps in which the LVD adapter runs.")
    ]


class Options(GenerationOptions, total=False):
    """The keywords of `generate`: the serialisable options, and those that only Python has."""

    last_frame: Any  # the image that the video ends on, of any type that `first_frame` accepts
    latents: Any  # the initial noise, [1, channels, frames, h, w], as a tensor or an array
    on_step: Callable[[int, int], object] | None
    cancel: Event | None


OPTION_TYPES = get_type_hints(GenerationOptions, include_extras=True)
SIZE_OPTIONS = "num_frames", "width", "height"
SAMPLING_OPTIONS = "sampler", "num_inference_steps", "guidance_scale"
EXPORT_OPTIONS = *SIZE_OPTIONS, *SAMPLING_OPTIONS, "fps"
