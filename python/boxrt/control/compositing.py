"""Composites a video by moving each object's cut-out along its boxes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from boxrt.control.cut_outs import (
    CutOut,
    SourceImage,
    Window,
    cut_out_objects,
    find_window,
    get_pixel_centers,
    inpaint_background,
)


def composite_frames(sources: Sequence[SourceImage], boxes: Tensor) -> Iterator[Tensor]:
    """Yield uint8 [height, width, 3] frames. The first source provides the background.

    `boxes` is [frames, objects, 4] in fractions. They may leave the frame, and NaN means that an
    object stays where it last was. Unless an image shows otherwise, smaller objects are in front.
    """
    background, boxes = inpaint_background(sources[0]), boxes.cpu()
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1).nanmean(0).tolist()
    cut_outs = [cut_out for source in sources for cut_out in cut_out_objects(source)]
    cut_outs.sort(key=lambda x: (x.occluder_count, areas[x.track_index]), reverse=True)

    current = torch.stack([cut_out.box.cpu() for cut_out in cut_outs])
    for given in boxes[:, [cut_out.track_index for cut_out in cut_outs]]:
        current = torch.where(given.isnan(), current, given)
        moved = [
            _move(cut_out, box, *background.shape[1:])
            for cut_out, box in zip(cut_outs, current, strict=True)
            if (box[2:] > box[:2]).all()
        ]
        frame, total_alpha = background.clone(), torch.zeros_like(background[0])
        for window, layers in moved:
            _draw_layer(frame[:, *window], layers[:4])
            total_alpha[window] += layers[3]
        for window, layers in moved:
            is_needed = (total_alpha[window] - layers[3] + layers[8]).clamp(0, 1)
            _draw_layer(frame[:, *window], layers[4:8] * is_needed)
        yield frame.round().clamp(0, 255).byte().permute(1, 2, 0)


def _draw_layer(pixels: Tensor, layer: Tensor) -> None:
    pixels.mul_(1 - layer[3]).add_(layer[:3])


def _move(cut_out: CutOut, box: Tensor, height: int, width: int) -> tuple[Window, Tensor]:
    """Shift and stretch the layers so that what was in `cut_out.box` fills `box`."""
    (rows, columns), source = cut_out.window, cut_out.box.cpu()
    corners = box.new_tensor([[columns.start, rows.start], [columns.stop, rows.stop]])
    corners /= box.new_tensor([width, height])
    scale = (box[2:] - box[:2]) / (source[2:] - source[:2])
    start, end = corners = box[:2] + (corners - source[:2]) * scale

    window = find_window(corners.flatten().tolist(), height, width, margin=1)
    centers = torch.broadcast_tensors(*get_pixel_centers(window, height, width))
    grid = 2 * (torch.stack(centers, -1) - start) / (end - start) - 1
    layers = cut_out.layers[None]
    return window, functional.grid_sample(layers, grid[None].to(layers), align_corners=False)[0]
