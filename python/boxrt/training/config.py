"""The training configuration, read from a TOML file. Defaults follow the Boximator paper."""

import tomllib
from itertools import accumulate, pairwise
from typing import Annotated, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from boxrt.errors import InputError
from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.files import StrPath, expand_path
from boxrt.options import FrameCount, Seed, UnitInterval
from boxrt.validation import translate_validation_errors

# Version 1 runs have no validation split, and drop the boxes first from examples without text.
RUN_VERSION: Final = 2

FinitePositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Stage(_StrictModel):
    steps: PositiveInt
    rate: FinitePositiveFloat
    warm_up: NonNegativeInt = 7_500
    soft_share: UnitInterval = 0.8
    self_tracking: bool = True
    noise_shift: FinitePositiveFloat = 1  # above 1 favours high noise, where layout is decided
    frames: FrameCount | None = None  # defaults to the model's num_frames

    @model_validator(mode="after")
    def _validate_warm_up(self) -> Self:
        if self.warm_up > self.steps:
            raise ValueError(f"warm_up is {self.warm_up}, but steps is {self.steps}; lower warm_up")
        return self

    def get_learning_rate(self, step: int) -> float:
        """Linear warm-up followed by linear decay. The learning rate is never zero."""
        if step < self.warm_up:
            return self.rate * (step + 1) / self.warm_up
        return self.rate * (self.steps - step) / (self.steps - self.warm_up)


class NewModuleConfig(ControlConfig):
    first_frame: Literal["clean", "noised"] = "clean"
    skip_without_boxes: bool = True


class ExecutionConfig(_StrictModel):
    """Performance and output settings. Only these may change when a run resumes."""

    micro_batch_size: PositiveInt = 4
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = "auto"
    gradient_checkpointing: bool = True
    workers: NonNegativeInt | None = None
    checkpoint_every: PositiveInt = 500
    samples: NonNegativeInt = 2


class TrainingConfig(_StrictModel):
    version: Literal[1] = 1
    seed: Seed = 0
    batch_size: PositiveInt = 128
    optimizer: Literal["adam", "muon"] = "adam"
    max_grad_norm: FinitePositiveFloat = 1.0
    unfreeze_base: bool = False
    no_boxes_share: UnitInterval = 0.25
    no_text_share: UnitInterval = 0.1
    first_frame_share: UnitInterval = 0.5
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    module: NewModuleConfig = NewModuleConfig()
    stages: Annotated[list[Stage], Field(min_length=1)] = [
        Stage(steps=50_000, rate=2e-4, soft_share=0),
        Stage(steps=50_000, rate=3e-5),
        Stage(steps=10_000, rate=3e-5, self_tracking=False),
    ]
    execution: ExecutionConfig = ExecutionConfig()

    @classmethod
    def load(cls, path: StrPath) -> Self:
        try:
            table = tomllib.loads(expand_path(path).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"cannot read the config {path}: {error.strerror}") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None
        with translate_validation_errors(str(path)):
            return cls.model_validate(table)

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def scale_to_steps(self, steps: int) -> Self:
        """Scale stages and warm-ups proportionally to `steps`. The last stage is never dropped."""
        boundaries = accumulate((stage.steps for stage in self.stages), initial=0)
        scaled = (boundary * steps // self.steps for boundary in boundaries)
        lengths = [stop - start for start, stop in pairwise(scaled)]
        stages = [
            stage.model_copy(
                update={"steps": length, "warm_up": stage.warm_up * length // stage.steps}
            )
            for stage, length in zip(self.stages, lengths, strict=True)
            if length
        ]
        return self.model_copy(update={"stages": stages})

    def locate_step(self, step: int) -> tuple[Stage, int]:
        """Return the stage that contains the zero-based `step`, and the step's index within it."""
        for stage in self.stages:
            if step < stage.steps:
                return stage, step
            step -= stage.steps
        raise IndexError("step is beyond the last stage")
