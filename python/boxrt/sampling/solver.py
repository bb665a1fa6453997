"""Solvers, and the noise schedule from which a model family creates them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from boxrt.options import Sampler


class NoiseLevel(NamedTuple):
    """Noisy latents are `alpha * clean + sigma * noise`. A flow schedule has alpha = 1 - sigma."""

    alpha: float
    sigma: float

    @property
    def alpha_cumprod(self) -> float:
        """That of the variance-preserving schedule with the same signal-to-noise ratio."""
        return self.alpha**2 / (self.alpha**2 + self.sigma**2)


class Solver:
    """Wraps a diffusers scheduler for one batch, because schedulers are stateful.

    Args:
        scheduler: Its timesteps must already be set.
        noise_levels: The level before each step of the full schedule.
        start_step: The number of initial steps to skip. Step indices count from there.
        generators: One for each video, if the scheduler draws noise.
    """

    def __init__(
        self,
        scheduler: Any,
        noise_levels: Sequence[NoiseLevel],
        start_step: int = 0,
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(start_step)
        self._scheduler = scheduler
        self._step_kwargs = {"generator": list(generators)} if generators else {}
        self.timesteps: Tensor = scheduler.timesteps[start_step : len(noise_levels)]
        self.noise_levels = [*noise_levels[start_step:], NoiseLevel(1.0, 0.0)]

    def step(self, prediction: Tensor, step: int, latents: Tensor) -> Tensor:
        output = self._scheduler.step(
            prediction, self.timesteps[step], latents, **self._step_kwargs
        )
        result: Tensor = output.prev_sample
        return result

    def add_noise(self, clean: Tensor, noise: Tensor, completed_steps: int) -> Tensor:
        alpha, sigma = self.noise_levels[completed_steps]
        return alpha * clean + sigma * noise


class NoiseSchedule(Protocol):
    @property
    def num_train_timesteps(self) -> int: ...

    def validate_steps(self, sampler: Sampler, steps: int) -> None:
        """Raise `InputError` if `sampler` cannot take `steps` steps on this schedule."""

    def create_solver(
        self,
        sampler: Sampler,
        steps: int,
        start_step: int = 0,
        generators: Sequence[torch.Generator] = (),
    ) -> Solver: ...


def draw_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same noise on every device and in any batch."""
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
