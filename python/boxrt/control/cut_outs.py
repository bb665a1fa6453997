"""Separates an image into its background and a movable cut-out for each object."""

from collections.abc import Iterator, Sequence
from math import ceil, floor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxrt.perception.color_model import ColorModel, compute_coverage

_PADDING = 0.02  # a fraction of the frame around each cut-out, for edges outside its box
_MAX_FIT_SIDE = 256  # larger images are subsampled to fit the colour model

type Window = tuple[slice, slice]  # rows and columns


class SourceImage(NamedTuple):
    pixels: Tensor  # uint8 [height, width, 3]
    track_indices: Sequence[int]
    boxes: Tensor  # [len(track_indices), 4]: where those objects are in the image


class CutOut(NamedTuple):
    track_index: int
    box: Tensor
    occluder_count: int
    window: Window
    # [9, h, w] in the window. First the whole box as premultiplied RGBA, so that a part that the
    # segmentation misses still moves. Then the object alone, which is drawn where another box
    # overlaps or the first layer has a hole. Last, the mask of those holes.
    layers: Tensor


def inpaint_background(source: SourceImage) -> Tensor:
    """[3, height, width], with every box removed."""
    is_known = _compute_outlines(source).sum(0) == 0
    return _fill_holes(source.pixels.permute(2, 0, 1).float(), is_known.float())


def cut_out_objects(source: SourceImage) -> Iterator[CutOut]:
    image, outlines = source.pixels, _compute_outlines(source)
    height, width, _ = image.shape
    stride = ceil(max(height, width) / _MAX_FIT_SIDE)
    model = ColorModel.fit(image[::stride, ::stride], outlines[:, ::stride, ::stride])
    labels = model.segment(image, outlines) - 1  # object indices, and -1 for the background
    all_indices = torch.arange(len(outlines), device=image.device)[:, None, None]
    for index, box in enumerate(source.boxes):
        rows, columns = window = find_window(_pad(box).tolist(), height, width, margin=1)
        pixels = image[window].permute(2, 0, 1).float()
        masks = (labels[window] == all_indices).float()
        dilated = _dilate(masks)  # to include the edge pixels, in which two colours mix
        centrality = _compute_centrality(source.boxes, *get_pixel_centers(window, height, width))
        # Where two objects should both be, the visible one occludes the other.
        evidence = (centrality * centrality[index] * (masks - masks[index])).sum((1, 2))
        is_other, is_hidden = dilated.sum(0) > dilated[index], dilated[evidence > 0].any(0)

        # Next to another object it takes its interior's colours, and behind one it is an ellipse.
        interior = 1 - _dilate(1 - masks[index, None])[0]
        filled = _fill_holes(pixels, interior if interior.any() else masks[index])
        alpha = torch.where(is_hidden, centrality[index].sign(), masks[index])
        layers = [
            _premultiply(pixels, outlines[index, rows, columns] * ~is_other),
            _premultiply(torch.where(is_other, filled, pixels), alpha),
            is_other[None],
        ]
        occluder_count = int((evidence > 0).sum())
        yield CutOut(source.track_indices[index], box, occluder_count, window, torch.cat(layers))


def find_window(box: Sequence[float], height: int, width: int, margin: int = 0) -> Window:
    """The pixels that `box`, in fractions, touches. It is never empty, even outside the frame."""

    def find_range(start: float, end: float, size: int) -> slice:
        first = min(max(floor(start * size) - margin, 0), size - 1)
        return slice(first, min(max(ceil(end * size) + margin, first + 1), size))

    return find_range(box[1], box[3], height), find_range(box[0], box[2], width)


def get_pixel_centers(window: Window, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return x as [w] and y as [h, 1], in fractions of the frame."""
    y, x = (torch.arange(each.start, each.stop, dtype=torch.float32) + 0.5 for each in window)
    return x / width, y[:, None] / height


def _pad(boxes: Tensor) -> Tensor:
    return boxes + boxes.new_tensor([-_PADDING, -_PADDING, _PADDING, _PADDING])


def _compute_outlines(source: SourceImage) -> Tensor:
    return compute_coverage(_pad(source.boxes), *source.pixels.shape[:2])


def _compute_centrality(boxes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[objects, h, w]: 1 at a box's centre, falling to 0 at its inscribed ellipse."""
    x0, y0, x1, y1 = boxes[..., None, None].unbind(1)
    u, v = (2 * x.to(boxes) - x0 - x1) / (x1 - x0), (2 * y.to(boxes) - y0 - y1) / (y1 - y0)
    return (1 - torch.hypot(u, v)).clamp(min=0)


def _dilate(masks: Tensor) -> Tensor:
    return functional.max_pool2d(masks, 3, stride=1, padding=1)


def _premultiply(pixels: Tensor, alpha: Tensor) -> Tensor:
    return torch.cat([pixels * alpha, alpha[None]])


def _fill_holes(pixels: Tensor, known: Tensor) -> Tensor:
    """Where `known` [height, width] is 0, use the image at half resolution, filled recursively."""
    if max(known.shape) == 1:
        return pixels
    half = ceil(known.shape[0] / 2), ceil(known.shape[1] / 2)
    total, weight = functional.adaptive_avg_pool2d(_premultiply(pixels, known), half).split(3)
    fallback = functional.adaptive_avg_pool2d(pixels, half)  # for a box around everything
    smaller = _fill_holes(torch.where(weight > 0, total / weight, fallback), weight[0].sign())
    enlarged = functional.interpolate(smaller[None], known.shape, mode="bilinear")[0]
    return torch.lerp(enlarged, pixels, known)
