"""The output of every importer: boxes by object and source frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxrt.errors import InputError

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Booleans = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class SourceTrack:
    """One object's annotations, sorted by frame. An invalid row is an error only if it is used."""

    id: int
    label: str | None
    frames: Integers
    boxes: Floats  # [rows, 4], with NaN in invalid rows
    is_visible: Booleans  # false on a row that only marks the object's disappearance
    is_continuous: Booleans  # whether the object stays visible until the next row
    errors: Mapping[int, str]  # the error message of each invalid row, by row index

    def is_present_at(self, frames: Floats) -> Booleans:
        rows = self._find_rows(frames)
        offsets = frames - self.frames[rows]
        is_covered: Booleans = (offsets == 0) | ((offsets > 0) & self.is_continuous[rows])
        return self.is_visible[rows] & is_covered

    def interpolate_at(self, frames: Floats) -> Floats:
        """Return boxes [frames, 4] at `frames`, with NaN where the object is absent."""
        boxes = np.column_stack([np.interp(frames, self.frames, column) for column in self.boxes.T])
        is_present = self.is_present_at(frames)
        if invalid_rows := self._find_rows(frames[is_present & np.isnan(boxes[:, 0])]).tolist():
            row = invalid_rows[0]  # A frame between two rows depends on both.
            raise InputError(self.errors.get(row) or self.errors[row + 1])
        return np.where(is_present[:, None], boxes, np.nan)

    def invalidate(self, message: str) -> Self:
        """Return a copy in which every row is invalid."""
        errors = dict.fromkeys(range(len(self.frames)), message)
        return replace(self, boxes=np.full_like(self.boxes, np.nan), errors=errors)

    def _find_rows(self, frames: Floats) -> Integers:
        """Return the index of the last row at or before each frame, or 0 if there is none."""
        return (np.searchsorted(self.frames, frames, side="right") - 1).clip(0)


@dataclass(frozen=True, eq=False)
class Recording:
    """The tracks of a source video. Frame indices and pixel coordinates are zero-based.

    Attributes:
        tracks: One per object, sorted by id.
        size: The video's (width, height), if the source gives it.
        start: The first frame that the source covers.
        frame_base: The number that the source gives to the video's first frame, 0 or 1.
        skipped_rows: The number of rows that the source excludes from its tracks, by reason.
    """

    tracks: tuple[SourceTrack, ...]
    size: tuple[int, int] | None = None
    start: int = 0
    frame_base: int = 0
    skipped_rows: Mapping[str, int] = field(default_factory=dict)

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(track.id for track in self.tracks)

    @property
    def labels(self) -> tuple[str | None, ...]:
        return tuple(track.label for track in self.tracks)

    def boxes_at(self, frames: ArrayLike) -> Floats:
        """Return xyxy boxes in pixels, [frames, objects, 4], with NaN where an object is absent."""
        frame_indices = np.asarray(frames, np.float64)
        return np.stack([track.interpolate_at(frame_indices) for track in self.tracks], axis=1)
