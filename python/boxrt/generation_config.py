"""A model's default generation options, and a request's options once they are resolved."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from boxrt.options import (
    Control,
    FrameCount,
    FrameRate,
    GuidanceScale,
    Prompt,
    Sampler,
    SideLength,
    StepCount,
    StepFraction,
    UnitInterval,
)


class GenerationConfig(BaseModel):
    """The format of a model's boxrt.json. The defaults are those of the Boximator paper."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    width: SideLength = 256
    height: SideLength = 256
    num_frames: FrameCount = 16
    fps: FrameRate = 4
    sampler: Sampler = "ddim"
    num_inference_steps: StepCount = 50
    guidance_scale: GuidanceScale = 9
    negative_prompt: Prompt = ""  # unused at a guidance_scale of 1
    phrase_share: UnitInterval = 0.1
    adapter_step_fraction: StepFraction | None = None  # resolved by `ModelDescriptor`

    # A request cannot override the remaining fields.
    # The sizes that the model was trained for besides width x height, as (width, height).
    other_sizes: tuple[tuple[SideLength, SideLength], ...] = ()
    auto_control: tuple[Control, ...] = ("adapter", "drag", "phrase")  # best first
    tracker: str | None = None  # for `score_video`; None for SAM 2.1
    # Whether boxes between hard keys are hard too, unless control is "adapter" alone.
    hard_interpolation: bool = False
    # The alphas_cumprod at which drag starts sampling, and releases the objects. Unlike step
    # indices they transfer between schedules. On ModelScope's, they are steps 15 and 25 of 50.
    drag_interval: tuple[UnitInterval, UnitInterval] = (0.09, 0.25)
    max_reference_steps: StepCount | None = None  # for the objects that drag must generate

    @property
    def guided(self) -> bool:
        """At a guidance_scale of 1 the negative branch has zero weight, so it is not run."""
        return self.guidance_scale != 1
