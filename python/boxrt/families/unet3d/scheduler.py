"""The U-Net's noise schedule, stored as a `DDIMScheduler` that records which keys were explicit.

Samplers inherit only explicit values, as in diffusers' `from_config`. Otherwise DDIM's own defaults
would replace theirs.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, LCMScheduler
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from boxrt.errors import InputError, ModelError
from boxrt.options import Sampler
from boxrt.sampling.solver import NoiseLevel, Solver

_IMPLICIT_KEYS = "_use_default_values"  # maintained by diffusers, which does not save it
_NOISE_SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
    "prediction_type",
)
_MAX_REMAINDER_FRACTION = 0.1
_LCM_DEFAULTS = {
    "original_inference_steps": 50,  # the timesteps that consistency models are distilled on
    "timestep_scaling": 4.0,  # as MCM's authors sample
}


class _NumpyCompatibleTensor(Tensor):
    """`Tensor.__array__` lacks `copy`, so `np.array(tensor)` issues a `DeprecationWarning`."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)


class _DpmScheduler(DPMSolverMultistepScheduler):  # type: ignore[misc]
    def set_timesteps(self, *args: Any, **kwargs: Any) -> None:
        self.alphas_cumprod: Tensor = self.alphas_cumprod.as_subclass(_NumpyCompatibleTensor)
        super().set_timesteps(*args, **kwargs)


class _LcmScheduler(LCMScheduler):  # type: ignore[misc]
    def get_scalings_for_boundary_condition_discrete(self, timestep: Tensor) -> Any:
        # An integer would be promoted to the default dtype, and its square overflows in float16.
        return super().get_scalings_for_boundary_condition_discrete(timestep.float())


_SCHEDULER_CLASSES = {"dpmsolver++": _DpmScheduler, "lcm": _LcmScheduler}


def create_scheduler(config: dict[str, Any]) -> DDIMScheduler:
    """From the contents of any scheduler class's scheduler_config.json."""
    if "beta_schedule" not in config:
        raise ValueError(
            f"its {config.get('_class_name')} has no noise schedule that DDIM can follow"
        )
    # Other schedulers' configs lack this setting, and DDIM's default would clip the latents.
    scheduler = DDIMScheduler.from_config({"clip_sample": False} | config)
    # diffusers checks the spacing and the type of prediction only when they are used.
    scheduler.set_timesteps(1)
    sample = torch.zeros(1, 1, 1, 1, dtype=torch.float32)
    scheduler.step(sample, 0, sample)
    return scheduler


def get_explicit_config(scheduler: DDIMScheduler) -> dict[str, Any]:
    implicit_keys = scheduler.config.get(_IMPLICIT_KEYS, ())
    values = _drop_metadata(scheduler.config)
    return {key: value for key, value in values.items() if key not in implicit_keys}


def serialize_scheduler(scheduler: DDIMScheduler) -> dict[str, Any]:
    """For a bundle. Includes implicit values, so that it does not depend on diffusers' defaults."""
    implicit_keys = sorted(scheduler.config.get(_IMPLICIT_KEYS, ()))
    return _drop_metadata(scheduler.config) | {_IMPLICIT_KEYS: implicit_keys}


def deserialize_scheduler(config: Mapping[str, Any]) -> DDIMScheduler:
    values = _drop_metadata(config)
    implicit_keys = config.get(_IMPLICIT_KEYS)
    if implicit_keys is None:  # an older format, whose samplers inherited only trailing spacing
        is_trailing = values.get("timestep_spacing") == "trailing"
        implicit_keys = [key for key in values if not (is_trailing and key == "timestep_spacing")]
    scheduler = DDIMScheduler.from_config(values)
    scheduler.register_to_config(**{_IMPLICIT_KEYS: implicit_keys})
    return scheduler


def _drop_metadata(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith("_")}


@dataclass(frozen=True)
class DiffusionSchedule:
    """A variance-preserving noise schedule, which every sampler follows."""

    scheduler: DDIMScheduler

    @property
    def num_train_timesteps(self) -> int:
        count: int = self.scheduler.config.num_train_timesteps
        return count

    def create_solver(
        self,
        sampler: Sampler,
        steps: int,
        start_step: int = 0,
        generators: Sequence[torch.Generator] = (),
    ) -> Solver:
        scheduler = self._create_scheduler(sampler, steps)
        alphas_cumprod = self.scheduler.alphas_cumprod[scheduler.timesteps[:steps]].tolist()
        levels = [NoiseLevel(value**0.5, (1 - value) ** 0.5) for value in alphas_cumprod]
        return Solver(scheduler, levels, start_step, generators if sampler == "lcm" else ())

    def supports_steps(self, sampler: Sampler, steps: int) -> bool:
        total = self.num_train_timesteps
        if sampler == "lcm":
            grid_size: int = self._build_config(sampler)["original_inference_steps"]
            return steps <= grid_size
        # With an integer stride, the noise of the remaining timesteps is never removed.
        max_remainder = _MAX_REMAINDER_FRACTION * total
        if sampler == "ddim":
            max_steps: int = total - self.scheduler.config.steps_offset
            return steps <= max_steps and total % steps <= max_remainder
        scheduler = self._create_scheduler(sampler, steps)
        if scheduler.config.timestep_spacing == "leading" and total % (steps + 1) > max_remainder:
            return False
        timesteps, sigmas = scheduler.timesteps, scheduler.sigmas[:-1]
        # DPM-Solver++ divides by the distance between consecutive noise levels.
        return bool(len(timesteps) == steps and timesteps[0] < total and (sigmas.diff() < 0).all())

    def validate_steps(self, sampler: Sampler, steps: int) -> None:
        nearest = next(n for n in range(steps, 0, -1) if self.supports_steps(sampler, n))
        if nearest != steps:
            raise InputError(
                f"num_inference_steps: {steps} steps do not fit the sampler {sampler} on this "
                f"model's {self.num_train_timesteps} timesteps; use {nearest}"
            )

    def _build_config(self, sampler: Sampler) -> dict[str, Any]:
        """The noise schedule, and each explicit value that the sampler's class accepts."""
        config = get_explicit_config(self.scheduler)
        config |= {key: self.scheduler.config[key] for key in _NOISE_SCHEDULE_KEYS}
        # `sampler` selects the algorithm, whichever scheduler the model was saved with.
        config = _LCM_DEFAULTS | config | {"algorithm_type": "dpmsolver++"}
        parameters = signature(_SCHEDULER_CLASSES[sampler]).parameters
        return {key: value for key, value in config.items() if key in parameters}

    def _create_scheduler(self, sampler: Sampler, steps: int) -> Any:
        try:
            if sampler == "ddim":
                scheduler = copy(self.scheduler)
            else:
                scheduler = _SCHEDULER_CLASSES[sampler](**self._build_config(sampler))
            scheduler.set_timesteps(steps)
        except (ImportError, NotImplementedError, TypeError, ValueError) as error:
            raise ModelError(
                f"the model's scheduler config is invalid for the sampler {sampler}: {error}"
            ) from error
        # At some step counts, rounding in the trailing spacing appends a timestep of -1.
        if sampler == "dpmsolver++" and len(scheduler.timesteps) > steps:
            scheduler.set_timesteps(timesteps=scheduler.timesteps[:steps].tolist())
        return scheduler
