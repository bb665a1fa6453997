"""Importer for tables with one box per row: MOTChallenge, KITTI tracking, and CSV with a header."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from boxrt.errors import InputError
from boxrt.files import StrPath
from boxrt.scene.importers.builder import NO_TRACK_ID, ContinuityRule, TrackBuilder, is_consecutive
from boxrt.scene.importers.delimited import Row, split_table
from boxrt.scene.importers.layout import Layout, infer_layout, parse_header
from boxrt.scene.importers.recording import Booleans, Integers, Recording
from boxrt.scene.importers.source import open_track_file, parse_integer
from boxrt.scene.values import Box
from boxrt.validation import prefix_errors


class _Annotation(NamedTuple):
    id: int  # negative if the box belongs to no track
    frame: int | None  # None if it is invalid
    box: Box | str  # the error message, if the row is invalid
    label: str = ""
    flag: float = 1


def read_table(path: StrPath) -> Recording:
    """Read ground truth, or a tracker's output."""
    with open_track_file(path) as data:
        header, rows = split_table(data)
        if (first_row := next(rows, None)) is None:
            raise InputError(
                "no line is a MOTChallenge row (frame, id, left, top, width, height), "
                "a KITTI tracking row, or a CSV row with a box"
            )
        if header is None:
            layout = infer_layout(first_row.cells)
        else:
            with prefix_errors(f"line {header.line_number}"):
                layout = parse_header(header.cells)
        return _build_recording(
            [_parse_row(row, layout) for row in chain([first_row], rows)], layout
        )


def _parse_row(row: Row, layout: Layout) -> _Annotation:
    """An error rejects the file only if it cannot be attributed to an object."""
    line_number, cells = row
    id, frame, flag = None, None, 1.0
    try:
        id = layout.parse_id(cells)
        frame = parse_integer(layout.get_cell(cells, "frame"), "frame")
        flag = layout.parse_flag(cells)
        return _Annotation(id, frame, layout.parse_box(cells), layout.parse_label(cells), flag)
    except InputError as error:
        if id is None:
            raise InputError(f"line {line_number}: {error}") from None
        return _Annotation(id, frame, f"id {id}: line {line_number}: {error}", flag=flag)


def _build_recording(annotations: Sequence[_Annotation], layout: Layout) -> Recording:
    builder = TrackBuilder()
    has_flags = layout.flag_column == "flag" or _are_scores_flags(annotations)
    for id, frame, box, label, flag in annotations:
        if id < 0 or label == "DontCare":
            builder.skipped_rows[NO_TRACK_ID] += 1
        elif has_flags and flag == 0:
            builder.skipped_rows["the flag 0 (ignore)"] += 1
        elif isinstance(box, str):
            builder.add_error(id, frame, box)
        else:
            assert frame is not None
            builder.add_box(id, frame, box, label)
    if layout.lists_every_frame:
        return Recording(builder.build_tracks(is_consecutive), skipped_rows=builder.skipped_rows)
    frames = {annotation.frame for annotation in annotations if annotation.frame is not None}
    frame_base = 0 if 0 in frames else 1
    tracks = builder.build_tracks(_infer_continuity_rule(frames), frame_base)
    return Recording(tracks, frame_base=frame_base, skipped_rows=builder.skipped_rows)


def _are_scores_flags(annotations: Sequence[_Annotation]) -> bool:
    """MOTChallenge's column 7 is a score in tracker output, but 0 or 1 in ground truth."""
    counts = Counter(annotation.flag for annotation in annotations)
    if counts[1] <= counts.total() - counts[0] - counts[1]:
        return False
    if counts[0] > counts[1]:
        ignored_ids = {annotation.id for annotation in annotations if annotation.flag == 0}
        if any(annotation.flag == 1 and annotation.id in ignored_ids for annotation in annotations):
            raise InputError(
                f"column 7 is 0 on {counts[0]:,} of {counts.total():,} rows, and may be either a "
                "rounded score or a flag for rows to ignore; if it is a score, set it to 1, "
                "and if it is a flag, remove those rows"
            )
    return True


def _infer_continuity_rule(annotated_frames: Iterable[int]) -> ContinuityRule:
    """An object is continuous if its next row is on the next frame that was annotated.

    A frame without rows is either empty or not annotated. If the file has a regular stride, such as
    1 or 5, a missing stride means an empty frame. Otherwise its frames were annotated sparsely.
    """
    annotated = np.array(sorted(annotated_frames))
    steps = np.diff(annotated)
    lengths, counts = np.unique(steps, return_counts=True)
    # The stride is the majority step or, if there is none, 1 if any step is 1.
    if strides := [*lengths[2 * counts > counts.sum()], *lengths[lengths == 1]]:
        steps[steps >= 2 * strides[0]] = 0

    def is_continuous(frames: Integers) -> Booleans:
        is_next_annotated: Booleans = np.diff(frames) == steps[annotated.searchsorted(frames[:-1])]
        return is_next_annotated

    return is_continuous
