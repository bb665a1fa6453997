"""The input and the output of every control method."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.options import ControlMethod
from boxrt.request import Request
from boxrt.request.framing import FramedScene
from boxrt.sampling.constraints import LatentConstraint
from boxrt.sampling.runner import StepParameters
from boxrt.sampling.solver import NoiseSchedule
from boxrt.scene import BoxSchedule


@dataclass(frozen=True, eq=False)
class ControlContext:
    model: ModelDescriptor
    noise_schedule: NoiseSchedule
    request: Request
    settings: GenerationConfig
    methods: tuple[ControlMethod, ...]  # empty if there are no boxes
    scene: FramedScene
    first_frame: NDArray[np.uint8] | None  # cropped and resized to the video
    last_frame: NDArray[np.uint8] | None
    seed: int
    noise: Tensor  # the initial noise, [channels, latent frames, h, w]
    generator: torch.Generator  # after the initial noise was drawn

    @property
    def image(self) -> NDArray[np.uint8] | None:
        """`Request.image`, cropped and resized."""
        return self.last_frame if self.first_frame is None else self.first_frame


class ControlWindow(NamedTuple):
    steps: range  # indices in the full schedule, regardless of `ControlInputs.start_step`
    strength: float = 1.0


@dataclass(frozen=True, eq=False)
class ControlInputs:
    """Everything that conditions one video, as plain data. Instances combine with `|`."""

    boxes: BoxSchedule | None = None  # as the control method applies them
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the runner's inputs, unbatched
    windows: dict[ControlMethod, ControlWindow] = field(default_factory=dict)
    constraints: tuple[LatentConstraint, ...] = ()  # applied in order
    references: tuple[Request, ...] = ()  # generated first, for the constraints
    start_step: int = 0
    has_static_background: bool = False  # outside `boxes`
    shared_values: tuple[Hashable, ...] = ()  # must be equal throughout a batch

    def __or__(self, other: ControlInputs) -> ControlInputs:
        return ControlInputs(
            self.boxes or other.boxes,
            self.tensors | other.tensors,
            self.windows | other.windows,
            self.constraints + other.constraints,
            self.references + other.references,
            max(self.start_step, other.start_step),
            self.has_static_background or other.has_static_background,
            self.shared_values + other.shared_values,
        )

    @property
    def batch_key(self) -> Hashable:
        windows = frozenset(self.windows.items())
        return frozenset(self.tensors), windows, self.start_step, self.shared_values

    def create_step_parameters(self, timesteps: Tensor) -> StepParameters:
        """`timesteps` are those from `start_step` on."""
        indices = torch.arange(len(timesteps)) + self.start_step
        strengths = {
            method: ((steps.start <= indices) & (indices < steps.stop)).float() * strength
            for method, (steps, strength) in self.windows.items()
        }
        return StepParameters(timesteps, strengths)
