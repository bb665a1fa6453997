"""The denoising loop. All control is inside the denoiser and the latent constraints."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from boxrt.sampling.constraints import ApplyConstraint
from boxrt.sampling.runner import Denoiser
from boxrt.sampling.solver import Solver


def sample(
    denoise: Denoiser,
    solver: Solver,
    noise: Tensor,
    guidance_scales: Tensor | None,
    constraints: Sequence[Sequence[ApplyConstraint]],
    after_step: Callable[[], None],
) -> Tensor:
    """`constraints` has one list for each video in the batch."""

    def constrain(latents: Tensor, completed_steps: int) -> Tensor:
        for index, video_constraints in enumerate(constraints):
            for apply in video_constraints:
                apply(latents[index], completed_steps)
        return latents

    latents = constrain(noise.clone(), 0)
    for step in range(len(solver.timesteps)):
        prediction = apply_guidance(denoise(latents, step), guidance_scales)
        latents = constrain(solver.step(prediction, step, latents), step + 1)
        after_step()
    return latents


def apply_guidance(prediction: Tensor, scales: Tensor | None) -> Tensor:
    """`scales` is [batch], or None if there is no negative branch."""
    if scales is None:
        return prediction
    negative, positive = prediction.chunk(2)
    return torch.lerp(negative, positive, scales.view(-1, 1, 1, 1, 1))
