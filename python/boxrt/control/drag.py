"""Drag control, as in Time-to-Move: sampling starts from a video composited from cut-outs."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxrt.control.compositing import composite_frames
from boxrt.control.cut_outs import SourceImage
from boxrt.control.inputs import ControlContext, ControlInputs
from boxrt.control.references import plan_references
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import LatentGeometry
from boxrt.perception.color_model import compute_coverage
from boxrt.request import Request
from boxrt.request.framing import FramedScene
from boxrt.sampling.constraints import ApplyConstraint, SamplingState
from boxrt.sampling.solver import Solver
from boxrt.scene.values import format_numbers


def get_unsupported_reason(
    request: Request, settings: GenerationConfig, scene: FramedScene, *, is_combined: bool
) -> str | None:
    """With no image to cut the objects from, a method that drag `is_combined` with draws them."""
    if settings.num_inference_steps == 1:
        return "it acts between steps, and num_inference_steps is 1; take at least 2"
    if request.image is None:
        advice = "there is no first frame; pass one, with each track's box on frame 0"
        return None if is_combined else advice
    frame_index = 0 if request.first_frame else settings.num_frames - 1
    is_visible = scene.schedule().active[frame_index]
    if is_visible.all():
        return None
    index = is_visible.argmin()
    if np.isnan(scene.interpolated.boxes[frame_index, index, 0]):
        return f"tracks[{index}] has no box on frame {frame_index}; add one around its object"
    return (
        f"tracks[{index}]'s box on frame {frame_index} has no area in the video, which shows "
        f"{format_numbers(scene.crop)} of the image in fractions, so there is nothing to drag; "
        "move the box into that region"
    )


def apply_drag(context: ControlContext) -> ControlInputs:
    settings, boxes, references = context.settings, context.scene.interpolated.boxes, []
    track_indices = list(range(boxes.shape[1]))
    if (image := context.image) is not None:
        layouts = [(track_indices, boxes[0 if image is context.first_frame else -1])]
    else:
        references = plan_references(context)
        layouts = [(reference.track_indices, reference.boxes) for reference in references]
    start, release = settings.drag_interval
    solver = context.noise_schedule.create_solver(settings.sampler, settings.num_inference_steps)
    return ControlInputs(
        context.scene.schedule(),
        constraints=(_DragConstraint(image, layouts, boxes, context.model.geometry, release),),
        references=tuple(reference.request for reference in references),
        start_step=_find_last_step(solver, start),
    )


@dataclass(frozen=True, eq=False)
class _DragConstraint:
    image: NDArray[np.uint8] | None  # None to use the references
    layouts: list[tuple[list[int], NDArray[np.float64]]]  # each image's tracks, and their boxes
    boxes: NDArray[np.float64]  # as in `InterpolatedBoxes`
    geometry: LatentGeometry
    release_alpha_cumprod: float

    def prepare(self, state: SamplingState) -> ApplyConstraint:
        noise, solver = state.noise, state.solver
        images = state.references if self.image is None else [torch.tensor(self.image)]
        sources = [
            SourceImage(image.to(noise.device), track_indices, noise.new_tensor(boxes))
            for image, (track_indices, boxes) in zip(images, self.layouts, strict=True)
        ]
        boxes = noise.new_tensor(self.boxes)
        composite = state.encode(torch.stack(list(composite_frames(sources, boxes))))
        mask = self._compute_mask(boxes, noise)
        release_step = _find_last_step(solver, self.release_alpha_cumprod) + 1
        release_step = min(release_step, len(solver.timesteps) - 1)

        def apply(latents: Tensor, completed_steps: int) -> None:
            if completed_steps <= release_step:
                noisy = solver.add_noise(composite, noise, completed_steps)
                latents.copy_(torch.where(mask, noisy, latents) if completed_steps else noisy)

        return apply

    def _compute_mask(self, boxes: Tensor, latents: Tensor) -> Tensor:
        """[latent frames, h, w]: true where an object is on any of the corresponding frames."""
        covered = compute_coverage(boxes, latents.shape[2], latents.shape[3]) > 0
        # While an object is off screen the whole frame is masked, or the prompt would redraw it.
        off_screen = ~(covered.flatten(2).any(2) | boxes[..., 0].isnan())
        mask = torch.zeros_like(latents[0], dtype=torch.bool)
        for index, frame_mask in enumerate((covered | off_screen[..., None, None]).any(1)):
            mask[self.geometry.get_latent_frame(index)] |= frame_mask
        return mask


def _find_last_step(solver: Solver, max_alpha_cumprod: float) -> int:
    alphas_cumprod = [level.alpha_cumprod for level in solver.noise_levels]
    return max(0, bisect_right(alphas_cumprod, max_alpha_cumprod) - 1)
