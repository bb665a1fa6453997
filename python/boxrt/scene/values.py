"""Reading, validation and conversion of user input."""

import json
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxrt.errors import InputError
from boxrt.files import StrPath, expand_path

Number = float | np.floating[Any] | np.integer[Any]
Numbers = Sequence[Number] | NDArray[Any]

Box = tuple[float, float, float, float]
Point = tuple[float, float]
Color = tuple[float, float, float]

WHOLE_IMAGE: Box = (0.0, 0.0, 1.0, 1.0)
MAX_COORDINATE = 1_000_000

_PREFIX_BYTES = 4096


def set_frozen_fields(instance: object, **fields: object) -> None:
    """Set the fields of a frozen dataclass during its initialization."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


def as_sequence(
    value: object, expected: str, *, min_length: int, max_length: int
) -> Sequence[object]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise InputError(f"expected {expected}, got {reprlib.repr(value)}")
    if not min_length <= len(items) <= max_length:
        raise InputError(f"expected {expected}, got {len(items)}: {reprlib.repr(items)}")
    return items


def as_number(value: object, name: str, min_value: float, max_value: float) -> float:
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, bool) or not (
        isinstance(number, int | float) and min_value <= number <= max_value
    ):
        raise InputError(
            f"{name} must be a number from {min_value:,} to {max_value:,}, "
            f"got {reprlib.repr(number)}"
        )
    return float(number)


def as_numbers(
    value: object,
    *names: str,
    min_value: float = -MAX_COORDINATE,
    max_value: float = MAX_COORDINATE,
) -> list[float]:
    expected = f"{len(names)} numbers ({', '.join(names)})"
    items = as_sequence(value, expected, min_length=len(names), max_length=len(names))
    return [
        as_number(item, name, min_value, max_value) for item, name in zip(items, names, strict=True)
    ]


def as_box(value: object) -> Box:
    x0, y0, x1, y1 = as_numbers(value, "x0", "y0", "x1", "y1")
    if x1 < x0 or y1 < y0:
        raise InputError(
            f"{format_numbers((x0, y0, x1, y1))} has {'x1 < x0' if x1 < x0 else 'y1 < y0'}; "
            "a box is its top left and bottom right corners, so if this is "
            f"(x, y, width, height), write {format_numbers((x0, y0, x0 + x1, y0 + y1))}"
        )
    return x0, y0, x1, y1


def as_point(value: object) -> Point:
    x, y = as_numbers(value, "x", "y")
    return x, y


def as_color(value: object) -> Color:
    r, g, b = as_numbers(value, "r", "g", "b", min_value=0, max_value=1)
    return r, g, b


def as_size(value: object) -> tuple[int, int]:
    width, height = as_numbers(value, "width", "height", min_value=1)
    if not (width.is_integer() and height.is_integer()):
        raise InputError(f"expected integers, got {format_numbers((width, height))}")
    return int(width), int(height)


def read_bounded(path: StrPath, max_bytes: int, description: str) -> bytes:
    """Read at most `max_bytes + 1` bytes, so that the caller can detect an oversized file."""
    try:
        with expand_path(path).open("rb") as file:
            return file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the {description} {path}: {error.strerror}") from None


def decode_prefix(data: bytes) -> str:
    """Return enough of a file's text to recognize its format."""
    return data[:_PREFIX_BYTES].decode(json.detect_encoding(data), "replace")


def format_numbers(numbers: Sequence[float]) -> str:
    return f"({', '.join(f'{number:g}' for number in numbers)})"
