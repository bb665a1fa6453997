"""Importer for supervision's `Detections`, or any object with the same attributes."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from boxrt.errors import InputError
from boxrt.scene.importers.builder import NO_TRACK_ID, TrackBuilder, is_consecutive
from boxrt.scene.importers.recording import Floats, Integers, Recording
from boxrt.scene.importers.source import MAX_ROWS, check_count
from boxrt.scene.values import as_box
from boxrt.validation import prefix_errors


class Detections(Protocol):
    """One frame's boxes. `data["class_name"]`, if present, contains their labels."""

    @property
    def xyxy(self) -> Any: ...

    @property
    def tracker_id(self) -> Any: ...


def read_detections(detections: Iterable[Detections]) -> Recording:
    """Read one `Detections` per video frame, including empty ones."""
    if hasattr(detections, "xyxy") or not isinstance(detections, Iterable):
        raise InputError(
            f"detections: got one {type(detections).__name__}; pass a list with one for each frame"
        )
    builder, box_count = TrackBuilder(), 0
    for frame, frame_detections in enumerate(detections):
        with prefix_errors(f"detections[{frame}]"):
            ids, boxes, names = _read_frame(frame_detections)
        box_count += len(ids)
        check_count(max(frame + 1, box_count), MAX_ROWS, "frames or boxes")
        for id, box, name in zip(ids.tolist(), boxes.tolist(), names, strict=True):
            if id < 0:  # Trackers assign -1 to unconfirmed detections.
                builder.skipped_rows[NO_TRACK_ID] += 1
                continue
            try:
                corners = as_box(box)
            except InputError as error:
                builder.add_error(id, frame, f"id {id}: detections[{frame}]: {error}", name)
            else:
                builder.add_box(id, frame, corners, name)
    return Recording(builder.build_tracks(is_consecutive), skipped_rows=builder.skipped_rows)


def _read_frame(frame_detections: Detections) -> tuple[Integers, Floats, Sequence[str]]:
    try:
        boxes = np.array(frame_detections.xyxy, np.float64)
    except AttributeError, TypeError, ValueError:
        raise InputError(
            f"got a {type(frame_detections).__name__}; pass Detections, with numbers in xyxy"
        ) from None
    if not boxes.size:
        return np.empty(0, np.int64), np.empty((0, 4)), []
    if getattr(frame_detections, "tracker_id", None) is None:
        raise InputError("tracker_id is missing; pass the detections through a tracker first")
    ids = np.asarray(frame_detections.tracker_id)
    names = (getattr(frame_detections, "data", None) or {}).get("class_name", [""] * ids.size)
    if ids.dtype.kind not in "iu" or boxes.shape != (*ids.shape, 4) or np.shape(names) != ids.shape:
        raise InputError(
            "expected xyxy [n, 4], n integers in tracker_id and n of any class_name, got "
            f"{list(boxes.shape)}, {ids.dtype} {list(ids.shape)} and {list(np.shape(names))}"
        )
    return ids.astype(np.int64), boxes, [str(name).strip() for name in names]
