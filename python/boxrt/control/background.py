"""A static background: outside the region that the boxes sweep, every frame repeats frame 0."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxrt.control.inputs import ControlContext, ControlInputs
from boxrt.errors import InputError
from boxrt.perception.color_model import compute_coverage
from boxrt.sampling.constraints import ApplyConstraint, SamplingState
from boxrt.scene import BoxSchedule


def apply_static_background(context: ControlContext, boxes: BoxSchedule) -> ControlInputs:
    if unconstrained := np.argwhere(np.isnan(context.scene.interpolated.boxes[..., 0])).tolist():
        frame_index, track_index = unconstrained[0]
        raise InputError(
            f"background: 'static' needs each object's region, but tracks[{track_index}] has no "
            f"box on frame {frame_index}; add a key there, which may be soft"
        )
    return ControlInputs(
        constraints=(_BackgroundConstraint(context.image, boxes),), has_static_background=True
    )


def freeze_background(frames: Tensor, boxes: BoxSchedule) -> Tensor:
    """Equal latents are not enough, because the decoder's receptive field spans the frame."""
    is_swept = _compute_swept_mask(boxes, *frames.shape[1:3])
    return torch.where(is_swept[..., None], frames, frames[0])


@dataclass(frozen=True, eq=False)
class _BackgroundConstraint:
    image: NDArray[np.uint8] | None  # None to use the background that frame 0 is given
    boxes: BoxSchedule

    def prepare(self, state: SamplingState) -> ApplyConstraint:
        noise, solver = state.noise, state.solver
        is_swept = _compute_swept_mask(self.boxes, *noise.shape[2:]).to(noise.device)
        encoded = None if self.image is None else state.encode(torch.tensor(self.image)[None])

        def apply(latents: Tensor, completed_steps: int) -> None:
            if encoded is None:  # each frame keeps its own noise, as in training
                sigma = solver.noise_levels[completed_steps].sigma
                background = latents[:, :1] + sigma * (noise - noise[:, :1])
            else:
                background = solver.add_noise(encoded, noise, completed_steps)
            latents.copy_(torch.where(is_swept, latents, background))

        return apply


def _compute_swept_mask(boxes: BoxSchedule, height: int, width: int) -> Tensor:
    mask = torch.zeros(height, width, dtype=torch.bool, device="cpu")
    for frame_boxes in torch.tensor(boxes.boxes, device="cpu"):
        mask |= compute_coverage(frame_boxes, height, width).any(0)
    return mask
