"""A detector for the shapes dataset, in which each object of a clip has a distinct colour."""

from collections.abc import Sequence

import numpy as np

from boxrt.data.shapes import COLORS
from boxrt.errors import InputError
from boxrt.media.encoders import Frames
from boxrt.perception.boxes import Floats, Frame, TrackedObject, mask_to_box

_TOLERANCE = 0.3 * 255  # Euclidean distance in RGB


def find_color_box(color: str, frame: Frame) -> Floats:
    """Return the bounding box of the pixels of `color` as fractions, or NaN if there are none."""
    return mask_to_box(_compute_similarity(color, frame) > 0)


def track_by_color(frames: Frames, phrases: Sequence[str]) -> list[TrackedObject]:
    """Track each phrase whose colour is visible. Confidence is the mean colour similarity."""
    tracked_objects = []
    for phrase in phrases:
        similarity = _compute_similarity(_parse_color(phrase), frames)
        if (masks := similarity > 0).any():
            boxes = np.stack(list(map(mask_to_box, masks)))
            tracked_objects.append(TrackedObject(phrase, float(similarity[masks].mean()), boxes))
    return tracked_objects


def _compute_similarity(color: str, pixels: Frame) -> Floats:
    """Similarity is 1 for an exact match, and 0 at a distance of `_TOLERANCE`."""
    distances: Floats = np.linalg.norm(pixels - np.array(COLORS[color]), axis=-1)
    return 1 - distances / _TOLERANCE


def _parse_color(phrase: str) -> str:
    for word in phrase.lower().split():
        if word in COLORS:
            return word
    raise InputError(f"the phrase {phrase!r} contains none of the colours {', '.join(COLORS)}")
