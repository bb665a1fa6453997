"""Presets evaluate the denoiser on a subset of the steps, and extrapolate it on the others.

The solver still takes every step, so the video stays close to the exact one for the same seed, and
control methods keep their step ranges.
"""

from collections import deque

import torch
from torch import Tensor

from boxrt.options import Preset
from boxrt.sampling.runner import Denoiser, StepParameters

STRIDES: dict[Preset, int] = {"exact": 1, "fast": 3, "draft": 7}
_MIN_EVALUATIONS = 6  # per video; the stride is reduced to keep this many


def compute_stride(preset: Preset, steps: int) -> int:
    return max(1, min(STRIDES[preset], steps // _MIN_EVALUATIONS))


def with_extrapolation(denoise: Denoiser, steps: StepParameters, stride: int) -> Denoiser:
    """Extrapolates linearly from the last two evaluations. Steps must be taken in order."""
    evaluations: deque[Tensor] = deque(maxlen=2)
    strengths = [values.tolist() for values in steps.strengths.values()]
    segment_start = 0

    def predict(latents: Tensor, step: int) -> Tensor:
        nonlocal segment_start
        # The prediction is discontinuous where a control strength changes.
        if any(values[step] != values[segment_start] for values in strengths):
            evaluations.clear()
            segment_start = step
        if not (offset := (step - segment_start) % stride):
            evaluations.append(denoise(latents, step))
            return evaluations[-1]
        return torch.lerp(evaluations[0], evaluations[-1], 1 + offset / stride)

    return predict
