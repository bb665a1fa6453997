"""Tracks flat-coloured objects on a plain background. It needs no weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from boxrt.media.encoders import Frames
from boxrt.perception.boxes import BoxPrompt, Floats, mask_to_box
from boxrt.perception.color_model import ColorModel, compute_coverage

# An object's colour is at least this many times as dense in its box as in the background.
_MIN_DENSITY_RATIO = 6
# Several objects have a colour if its density in each box is this fraction of the highest.
_MIN_RELATIVE_DENSITY = 0.2
_MIN_CONTRAST = 40  # RGB distance from the background's mean, which a gradient does not reach
_MAX_TIP_LENGTH = 4  # pixels


def track_colors(frames: Frames, prompts: Sequence[BoxPrompt]) -> Floats:
    """Return [objects, frames, 4], with NaN before an object's prompt and where it is lost.

    An object's box bounds all pixels of its colours, so occlusion does not split the object. A
    pixel that matches several objects belongs to the one that was last seen nearest to it.
    """
    pixels = torch.from_numpy(frames.copy())
    start_frames = np.array([prompt.frame_index for prompt in prompts])
    latest_boxes = np.array([prompt.box for prompt in prompts])
    masks = np.zeros((len(prompts), *frames.shape[:3]), np.bool_)
    boxes = np.full((len(prompts), len(frames), 4), np.nan)
    for frame_index in range(start_frames.min(), len(frames)):
        is_started, is_new = start_frames <= frame_index, start_frames == frame_index
        if is_new.any():
            # Earlier objects are included, so that their colours do not count as background.
            matches = _match_colors(pixels[frame_index:], latest_boxes[is_started])
            masks[is_new, frame_index:] = _remove_speckles(matches).numpy()[is_new[is_started]]
        distances = _compute_center_distances(latest_boxes, *frames.shape[1:3])
        nearest = np.where(masks[:, frame_index], distances, np.inf).argmin(0)
        for index, candidates in enumerate(masks[:, frame_index]):
            if (mask := candidates & (nearest == index)).any():
                boxes[index, frame_index] = latest_boxes[index] = mask_to_box(mask)
    return boxes


def _match_colors(pixels: Tensor, boxes: Floats) -> Tensor:
    """Return [objects, frames, height, width]: the colours that each box confines on frame 0."""
    coverage = compute_coverage(torch.from_numpy(boxes).float(), *pixels.shape[1:3])
    probabilities = ColorModel.fit(pixels[0], coverage).classify(pixels)
    densities = probabilities[1:] / coverage.mean((1, 2))[:, None, None, None]
    min_density = torch.maximum(
        _MIN_DENSITY_RATIO * probabilities[0], _MIN_RELATIVE_DENSITY * densities.amax(0)
    )
    masks = densities > min_density
    # Only an object with no colour of its own shares one. Other shared colours are its occluders'.
    exclusive = masks & (masks.sum(0) == 1)
    has_own_color = _remove_speckles(exclusive[:, 0]).any((1, 2))
    masks[has_own_color] = exclusive[has_own_color]

    colors = pixels.float()
    contrast = (colors - colors[0, ~masks[:, 0].any(0)].mean(0)).norm(dim=-1)
    for mask in masks:
        # The model also learns the blended colours of an edge, which ends at half of the contrast.
        mask &= contrast > (contrast[0, mask[0]].mean() / 2).clamp(min=_MIN_CONTRAST)
    return masks


def _remove_speckles(masks: Tensor) -> Tensor:
    """Keep the pixels near a filled 3x3 square. Unlike an opening, this keeps a triangle's tip."""
    return masks & _dilate(~_dilate(~masks, 1), _MAX_TIP_LENGTH)


def _dilate(masks: Tensor, radius: int) -> Tensor:
    """Dilate the last two axes. This is several times faster than `max_pool2d`."""
    for _ in range(radius):
        padded = pad(masks, (1, 1, 1, 1))
        rows = padded[..., :-2, :] | padded[..., 1:-1, :] | padded[..., 2:, :]
        masks = rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]
    return masks


def _compute_center_distances(boxes: Floats, height: int, width: int) -> Floats:
    """Return [boxes, height, width]: each pixel's distance from each box's centre."""
    x0, y0, x1, y1 = boxes.T[..., None, None]
    y, x = ((np.arange(side) + 0.5) / side for side in (height, width))
    distances: Floats = np.hypot(x - (x0 + x1) / 2, y[:, None] - (y0 + y1) / 2)
    return distances
