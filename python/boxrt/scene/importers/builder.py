"""Groups the rows of any source into tracks."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from boxrt.errors import InputError
from boxrt.scene.importers.recording import Booleans, Integers, SourceTrack
from boxrt.scene.importers.source import MAX_INDEX, MAX_OBJECTS, check_count
from boxrt.scene.values import Box

NO_TRACK_ID = "no track id"

# Given a track's frames, returns whether the object stays visible between each consecutive pair.
type ContinuityRule = Callable[[Integers], Booleans]

_INVALID_BOX: Box = (math.nan,) * 4


def is_consecutive(frames: Integers) -> Booleans:
    """The continuity rule of a source that lists every frame on which an object is visible."""
    is_next_frame: Booleans = np.diff(frames) == 1
    return is_next_frame


@dataclass
class _ObjectRows:
    boxes: dict[int, Box] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    exit_frames: set[int] = field(default_factory=set)
    track_error: str | None = None  # an error that applies to every frame
    label_counts: Counter[str] = field(default_factory=Counter)

    def to_track(self, id: int, is_continuous: ContinuityRule, frame_offset: int) -> SourceTrack:
        # Majority vote, because a detector's class can vary between frames.
        label = max(self.label_counts, key=self.label_counts.__getitem__, default=None)
        if self.track_error:
            return SourceTrack(
                id=id,
                label=label,
                frames=np.array([0, MAX_INDEX]),
                boxes=np.array([_INVALID_BOX] * 2),
                is_visible=np.array([True, True]),
                is_continuous=np.array([True, True]),
                errors=dict.fromkeys([0, 1], self.track_error),
            )
        frames = sorted(self.boxes)
        return SourceTrack(
            id=id,
            label=label,
            frames=np.array(frames) - frame_offset,
            boxes=np.array([self.boxes[frame] for frame in frames]),
            is_visible=np.array([frame not in self.exit_frames for frame in frames]),
            is_continuous=np.append(is_continuous(np.array(frames)), False),
            errors={bisect_left(frames, frame): text for frame, text in self.errors.items()},
        )


class TrackBuilder:
    """Collects rows in any order. Frames are numbered as in the source."""

    def __init__(self) -> None:
        self._objects: dict[int, _ObjectRows] = {}
        self.skipped_rows: Counter[str] = Counter()

    def add_box(
        self, id: int, frame: int, box: Box, label: str = "", *, is_visible: bool = True
    ) -> None:
        """A repeated row counts once, and a row that contradicts another invalidates the frame."""
        rows = self._get_rows(id, label)
        if frame not in rows.boxes:
            rows.boxes[frame] = box
            if not is_visible:
                rows.exit_frames.add(frame)
        elif is_visible == (frame in rows.exit_frames) or (is_visible and box != rows.boxes[frame]):
            self.add_error(id, frame, f"id {id} has two boxes on frame {frame}; remove one")

    def add_error(self, id: int, frame: int | None, message: str, label: str = "") -> None:
        """Invalidate one frame of an object or, if `frame` is None, every frame of the video."""
        rows = self._get_rows(id, label)
        if frame is None:
            rows.track_error = rows.track_error or message
        else:
            rows.boxes[frame] = _INVALID_BOX
            rows.exit_frames.discard(frame)
            rows.errors.setdefault(frame, message)

    def build_tracks(
        self, is_continuous: ContinuityRule, frame_offset: int = 0
    ) -> tuple[SourceTrack, ...]:
        """Return the tracks sorted by id, with `frame_offset` subtracted from their frames."""
        if not self._objects:
            raise InputError(self._explain_missing_tracks())
        return tuple(
            rows.to_track(id, is_continuous, frame_offset)
            for id, rows in sorted(self._objects.items())
        )

    def _get_rows(self, id: int, label: str) -> _ObjectRows:
        if (rows := self._objects.get(id)) is None:
            rows = self._objects[id] = _ObjectRows()
            check_count(len(self._objects), MAX_OBJECTS, "objects")
        if label:
            rows.label_counts[label] += 1
        return rows

    def _explain_missing_tracks(self) -> str:
        if not self.skipped_rows:
            return "there are no boxes to import"
        if self.skipped_rows.keys() == {NO_TRACK_ID}:
            return (
                "every id is -1 or empty, as in a detector's det.txt, whose boxes belong to no "
                "track; use ground truth, or pass the detections through a tracker"
            )
        return f"there are no boxes to import, as every row has {' or '.join(self.skipped_rows)}"
