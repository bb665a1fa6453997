"""Splits delimited text, as programs and spreadsheets write it, into a header and rows."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from boxrt.errors import InputError
from boxrt.scene.importers.source import MAX_ROWS, check_count

MIN_COLUMN_COUNT = 6  # a frame, an id and a box

_MAX_PREAMBLE_LENGTH = 2**16
# A line that starts with numbers, or has four consecutive numbers after a text column.
_DATA_LINE_PATTERN = re.compile(
    r"""^(?:[ "]*+[-+]?\d[-+\d.,;"\teE ]{10}|.*?(?:[,;\t ][ "]{0,32}+-?\d[\d.]*+"?){4}).*""",
    re.MULTILINE,
)
_DECIMAL_COMMA_PATTERN = re.compile(r"(?<=\d),(?=\d)")


class Row(NamedTuple):
    line_number: int
    cells: list[str]


def split_table(data: bytes) -> tuple[Row | None, Iterator[Row]]:
    """Return the header, if any, and the data rows, without titles, comments and empty rows."""
    check_count(max(data.count(b"\n"), data.count(b"\r")), MAX_ROWS, "lines")
    rows = _iter_rows(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace"))
    header = None
    for row in rows:
        if _is_data(row.cells) and not _is_comment(row.cells):
            # A program that appends to its output file repeats the header.
            header_cells = header.cells if header else None
            return header, (
                row
                for row in itertools.chain([row], rows)
                if row.cells != header_cells and not _is_comment(row.cells)
            )
        if _is_header(row.cells):
            header = row
    return header, rows


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _iter_rows(stream: io.TextIOWrapper) -> Iterator[Row]:
    data_line = _DATA_LINE_PATTERN.search(stream.read(_MAX_PREAMBLE_LENGTH))
    if data_line is None:
        return
    # The first delimiter that yields enough columns wins, because a cell may contain a later one.
    delimiter = max(";\t, ", key=lambda text: min(data_line[0].count(text) + 1, MIN_COLUMN_COUNT))
    stream.seek(0)
    # Spreadsheets delimit with semicolons in locales whose decimal separator is a comma.
    lines = _convert_decimal_commas(stream, data_line.start()) if delimiter == ";" else stream
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            # NumPy starts a header with "# ", which must not count as a column.
            if delimiter == " " and len(cells) > 1 and cells[0] == "#":
                cells[:2] = [f"#{cells[1]}"]
            if cells:
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: not valid CSV: {error}") from None


def _convert_decimal_commas(stream: io.TextIOWrapper, body_start: int) -> Iterator[str]:
    body = stream.read()[body_start:]
    if _DECIMAL_COMMA_PATTERN.search(body) and re.search(r"\d\.\d", body):
        raise InputError("numbers contain both ',' and '.'; remove the thousands separators")
    stream.seek(0)
    return (_DECIMAL_COMMA_PATTERN.sub(".", line) for line in stream)


def _is_data(cells: list[str]) -> bool:
    return any(map(is_number, cells[:2])) or sum(map(is_number, cells)) >= 4


def _is_header(cells: list[str]) -> bool:
    names_frame = any("frame" in cell.lower() for cell in cells)
    return len(cells) >= MIN_COLUMN_COUNT and (names_frame or not _is_comment(cells))


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's #N/A in a data row is not a comment."""
    return cells[0].startswith(("#", "```")) and sum(map(is_number, cells)) < 4
