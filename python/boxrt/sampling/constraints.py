"""Latent constraints, which overwrite part of a video's latents between steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxrt.sampling.solver import Solver

type Encode = Callable[[Tensor], Tensor]  # `ModelRunner.encode`
# Modifies one video's latents, [channels, frames, h, w], given the number of completed steps.
type ApplyConstraint = Callable[[Tensor, int], None]


class SamplingState(NamedTuple):
    """What exists only once a request has left the queue."""

    noise: Tensor  # the video's initial noise
    solver: Solver
    encode: Encode
    references: Sequence[Tensor]  # frame 0 of each of `ControlInputs.references`


class LatentConstraint(Protocol):
    def prepare(self, state: SamplingState) -> ApplyConstraint:
        """Tensors are created here, so that queued requests stay small."""


@dataclass(frozen=True, eq=False)
class FrameConstraint:
    """Sets one latent frame to the encoded image, either `clean` or at each step's noise level."""

    image: NDArray[np.uint8]
    index: int
    clean: bool = False

    def prepare(self, state: SamplingState) -> ApplyConstraint:
        latent, noise = (
            state.encode(torch.tensor(self.image)[None])[:, 0],
            state.noise[:, self.index],
        )

        def apply(latents: Tensor, completed_steps: int) -> None:
            latents[:, self.index] = (
                latent if self.clean else state.solver.add_noise(latent, noise, completed_steps)
            )

        return apply
