"""Operations on xyxy boxes, and the result types of detectors and trackers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxrt.media.encoders import Frames

type Frame = NDArray[np.uint8]  # [height, width, 3]
type Floats = NDArray[np.float64]

_MIN_AREA = np.finfo(float).tiny


@dataclass(frozen=True, eq=False)
class Detection:
    phrase: str
    confidence: float
    box: Floats  # xyxy as fractions of the frame


@dataclass(frozen=True, eq=False)
class BoxPrompt:
    """The box from which a tracker starts to track an object."""

    frame_index: int
    box: Floats  # xyxy as fractions of the frame


@dataclass(frozen=True, eq=False)
class TrackedObject:
    """A detected object's box in each frame of a clip."""

    phrase: str
    confidence: float
    boxes: Floats  # [frames, 4]: NaN where the tracker lost the object

    @property
    def is_complete(self) -> bool:
        return not np.isnan(self.boxes).any()


# Detects and tracks the objects that the phrases describe.
type TrackFunction = Callable[[Frames, Sequence[str]], list[TrackedObject]]


def compute_area(boxes: ArrayLike) -> Floats:
    """The area of an inverted or NaN box is 0."""
    corners = np.asarray(boxes, np.float64)
    areas: Floats = np.fmax(corners[..., 2:] - corners[..., :2], 0).prod(-1)
    return areas


def compute_iou(a: ArrayLike, b: ArrayLike) -> Floats:
    """Intersection over union of boxes [..., 4], which broadcast. It is 0 for a NaN box."""
    intersection = _compute_intersection_area(a, b)
    return intersection / np.maximum(compute_area(a) + compute_area(b) - intersection, _MIN_AREA)


def compute_containment(boxes: ArrayLike, regions: ArrayLike) -> Floats:
    """The fraction of each box's area that is inside its region. It is 0 for a NaN box."""
    return _compute_intersection_area(boxes, regions) / np.maximum(compute_area(boxes), _MIN_AREA)


def _compute_intersection_area(a: ArrayLike, b: ArrayLike) -> Floats:
    return compute_area(np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], -1))


def mask_to_box(mask: NDArray[np.bool_]) -> Floats:
    """Return the bounding box as fractions of the mask's size, or NaN if the mask is empty."""
    ys, xs = np.nonzero(mask)
    if len(xs) == 0:
        return np.full(4, np.nan)
    box = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], np.float64)
    box /= np.tile(mask.shape[::-1], 2)
    return box
