"""The rows of the paper's table: the conditioning that the model receives in each."""

from collections.abc import Sequence
from typing import NamedTuple

from boxrt.errors import InputError


class Row(NamedTuple):
    name: str
    title: str
    first_frame: bool = False
    boxes: bool = False
    soft_boxes: bool = True
    baseline: str | None = None  # the row with the same conditioning but no boxes


ROWS = {
    row.name: row
    for row in (
        Row("text", "text"),
        Row("boxes", "+ boxes", boxes=True, baseline="text"),
        Row("frame", "+ first frame", first_frame=True),
        Row("both", "+ first frame and boxes", first_frame=True, boxes=True, baseline="frame"),
        Row("no-soft", "+ boxes, no soft ones", boxes=True, soft_boxes=False, baseline="text"),
    )
}


def choose_rows(names: Sequence[str]) -> list[Row]:
    """Return the named rows in table order."""
    if not names or set(names) - ROWS.keys():
        raise InputError(f"rows: got {list(names)}; choose from {', '.join(ROWS)}")
    return [row for row in ROWS.values() if row.name in names]
