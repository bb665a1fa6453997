"""Identifies a table's format, and the meaning of its columns."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from boxrt.errors import InputError
from boxrt.scene.importers.delimited import MIN_COLUMN_COUNT, is_number
from boxrt.scene.importers.source import MAX_INDEX, parse_integer, parse_number
from boxrt.scene.values import Box, format_numbers

# The header names accepted for each column, without case and punctuation.
_HEADER_PATTERNS = {
    "frame": r"frame(id|idx|index|number|num|no)?",
    "id": r"(track|tracker|tracking|object|obj|target)?id|identity",
    "left": r"(bb|bbox|box)?(left|x|x1|xmin|xtl)",
    "top": r"(bb|bbox|box)?(top|y|y1|ymin|ytl)",
    "right": r"(bb|bbox|box)?(right|x2|xmax|xbr)",
    "bottom": r"(bb|bbox|box)?(bottom|y2|ymax|ybr)",
    "width": r"(bb|bbox|box)?(width|w)",
    "height": r"(bb|bbox|box)?(height|h)",
    "flag": r"flag|notignored|consider|active|mark",
    "score": r"conf|confidence|score",
    "label": r"(class|category)(name)?|label|type",
}
_SIZE_COLUMNS = "frame", "id", "left", "top", "width", "height"
_CORNER_COLUMNS = "frame", "id", "left", "top", "right", "bottom"


@dataclass(frozen=True)
class Layout:
    """The defaults are those of MOTChallenge."""

    columns: dict[str, int]  # column indices, by the names in `_HEADER_PATTERNS`
    column_counts: range
    # "score" is a column that may be either a tracker's score or ground truth's flag.
    flag_column: Literal["flag", "score"] | None = None
    # Whether frames count from 0, and a frame without rows is empty rather than not annotated.
    lists_every_frame: bool = False
    allows_empty_id: bool = False

    def get_cell(self, cells: Sequence[str], name: str) -> str:
        """Return "" if the table or the row has no such column."""
        index = self.columns.get(name, len(cells))
        return cells[index].strip() if index < len(cells) else ""

    def parse_id(self, cells: Sequence[str]) -> int:
        text = self.get_cell(cells, "id")
        return -1 if self.allows_empty_id and not text else parse_integer(text, "id", -MAX_INDEX)

    def parse_flag(self, cells: Sequence[str]) -> float:
        text = self.get_cell(cells, self.flag_column) if self.flag_column else ""
        try:
            return float(text or 1)
        except ValueError:
            raise InputError(
                f"{self.flag_column} must be a number, got {reprlib.repr(text)}"
            ) from None

    def parse_box(self, cells: Sequence[str]) -> Box:
        columns, counts = self.columns, self.column_counts
        if len(cells) not in counts:
            raise InputError(
                f"expected {counts[0]} to {counts[-1]} columns, "
                f"got {len(cells)}: {reprlib.repr(cells)}"
            )
        left = parse_number(cells[columns["left"]], "left")
        top = parse_number(cells[columns["top"]], "top")
        if "right" not in columns or "bottom" not in columns:
            width = parse_number(cells[columns["width"]], "width", 0)
            height = parse_number(cells[columns["height"]], "height", 0)
            return left - 1, top - 1, left - 1 + width, top - 1 + height  # Pixels count from 1.
        right = parse_number(cells[columns["right"]], "right")
        bottom = parse_number(cells[columns["bottom"]], "bottom")
        if right < left or bottom < top:
            raise InputError(
                f"{format_numbers((left, top, right, bottom))} has right < left or bottom < top"
            )
        return left, top, right, bottom

    def parse_label(self, cells: Sequence[str]) -> str:
        label = self.get_cell(cells, "label")
        if "\ufffd" in label:
            raise InputError(
                f"the label {reprlib.repr(label)} is not UTF-8; save the file as UTF-8"
            )
        return "" if label and is_number(label) else label  # A class index describes nothing.


_MOT = Layout(
    {name: index for index, name in enumerate(_SIZE_COLUMNS)} | {"flag": 6, "score": 6},
    range(MIN_COLUMN_COUNT, 11),
    flag_column="score",
)
_KITTI = Layout(
    {"frame": 0, "id": 1, "label": 2, "left": 6, "top": 7, "right": 8, "bottom": 9},
    range(17, 19),
    lists_every_frame=True,
)


def infer_layout(cells: Sequence[str]) -> Layout:
    """Identify a table without a header by its first row."""
    if len(cells) > _MOT.column_counts[-1] and not is_number(cells[_KITTI.columns["label"]]):
        return _KITTI
    if len(cells) == 9 and all(map(is_number, cells[6:])):
        flag, class_id, visibility = map(float, cells[6:])
        if class_id >= 0 and visibility == -1:  # boxmot, which truncates its scores to integers
            return replace(_MOT, flag_column=None)
        if flag in (0, 1) and class_id >= 1 and 0 <= visibility <= 1:  # ground truth since MOT16
            return replace(_MOT, flag_column="flag")
    return _MOT


def parse_header(header: Sequence[str]) -> Layout:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    columns = {}
    for column, pattern in _HEADER_PATTERNS.items():
        if matches := [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]:
            # Prefer the longest name: MOTChallenge has both bb_left and a world coordinate x.
            columns[column] = max(matches, key=lambda index: len(names[index]))
    is_supervision = {"xmin", "xmax", "trackerid"} <= set(names)
    if is_supervision and "frame" not in columns:
        raise InputError(
            "this CSV from supervision has no frame numbers; "
            'pass custom_data={"frame_index": index} to CSVSink.append'
        )
    has_corners = {"right", "bottom"} <= columns.keys()
    required = _CORNER_COLUMNS if has_corners else _SIZE_COLUMNS
    if missing := [column for column in required if column not in columns]:
        raise InputError(
            f"the header {reprlib.repr(header)} has no {missing[0]} column; name the columns "
            "frame, id, left, top, and either width and height or right and bottom"
        )
    column_counts = range(max(columns[column] for column in required) + 1, len(header) + 1)
    if is_supervision:  # It leaves the id empty if no tracker assigned one.
        return Layout(columns, column_counts, lists_every_frame=True, allows_empty_id=True)
    if "flag" in columns:
        return Layout(columns, column_counts, "flag")
    return Layout(columns, column_counts, None if has_corners else "score")
