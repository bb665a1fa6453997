"""Range checks that detect pixel coordinates passed as fractions, and vice versa."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from boxrt.errors import InputError
from boxrt.scene.track import Track, get_corners
from boxrt.scene.values import Box, format_numbers

Units = Literal["fractions", "pixels"]

# Two frame sizes on each side allow entering, leaving and zooming, but exclude pixel coordinates.
_MIN_FRACTION, _MAX_FRACTION = -2, 3


def check_units(track: Track, units: Units) -> None:
    """Reject coordinates that are plausible only in the other unit."""
    for field, coordinates in _iter_coordinates(track):
        if units == "fractions" and not is_in_fraction_range(coordinates):
            raise InputError(
                f"{field}: {format_numbers(coordinates)} looks like pixels, as fractions "
                f"must be from {_MIN_FRACTION} to {_MAX_FRACTION}; divide by the image size, "
                'or use a scene with units="pixels"'
            )
        if units == "pixels" and is_in_fraction_range(coordinates) and any(coordinates):
            raise InputError(
                f"{field}: {format_numbers(coordinates)} looks like fractions, but the scene is in "
                'pixels; multiply by the image size, or use units="fractions"'
            )


def check_canvas(track: Track, width: int, height: int) -> None:
    """Reject pixel coordinates that lie far outside a `width` x `height` canvas."""
    for field, coordinates in _iter_coordinates(track):
        fractions = [x / width for x in coordinates[::2]] + [y / height for y in coordinates[1::2]]
        if not is_in_fraction_range(fractions):
            raise InputError(
                f"{field}: {format_numbers(coordinates)} is far outside the {width}x{height} "
                "image; set the scene's canvas to the image size that the coordinates refer to"
            )


def check_assumed_canvas(boxes: NDArray[np.float64], width: int, height: int) -> None:
    """Reject a box in `boxes` [frames, 4] that a larger canvas than the video would contain."""
    size = width, height
    is_beyond = ((boxes[:, :2] >= size) & (boxes[:, 2:] > size)).any(axis=1)
    if frames := np.flatnonzero(is_beyond).tolist():
        raise InputError(
            f"frame {frames[-1]}: {format_numbers(boxes[frames[-1]])} is outside the "
            f"{width}x{height} video, and no first frame gives the scale of its pixels; set the "
            "scene's canvas to the image size that they refer to, "
            f"which is ({width}, {height}) if the object is meant to be outside"
        )


def _iter_coordinates(track: Track) -> Iterator[tuple[str, Box]]:
    for frame, key in track.keys.items():
        if key is not None:
            yield f"frame {frame}", get_corners(key)
    if track.path is not None:
        # Check the bounding box, because a single pixel coordinate can be close to the origin.
        xs, ys = zip(*track.path, strict=True)
        yield "path's extent", (min(xs), min(ys), max(xs), max(ys))


def is_in_fraction_range(coordinates: Sequence[float]) -> bool:
    return all(_MIN_FRACTION <= number <= _MAX_FRACTION for number in coordinates)
