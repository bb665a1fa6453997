"""The interface between the denoising loop and a model's networks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from boxrt.options import ControlMethod


class StepParameters(NamedTuple):
    """The values that change between steps. Each tensor is [steps], on the CPU."""

    timesteps: Tensor
    strengths: Mapping[ControlMethod, Tensor]  # 0 where the method is inactive

    def get_strengths(self, method: ControlMethod) -> Tensor:
        return self.strengths.get(method, torch.zeros_like(self.timesteps, dtype=torch.float32))


# Maps latents [batch, channels, frames, h, w] and a step index to the prediction of each guidance
# branch, [branches x batch, channels, frames, h, w]. Both are fp32 and owned by the caller.
type Denoiser = Callable[[Tensor, int], Tensor]


class ModelRunner(Protocol):
    """All of a model's networks, on one backend."""

    name: str  # of the backend

    def prepare(self, inputs: Mapping[str, Tensor], steps: StepParameters) -> Denoiser:
        """Compute, once, whatever does not depend on the latents. `inputs` are batched."""

    def encode(self, frames: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3] to fp32 [channels, latent frames, h, w]."""

    def decode(self, latents: Tensor) -> Tensor:
        """[channels, latent frames, h, w] to uint8 [frames, height, width, 3], on the CPU."""
