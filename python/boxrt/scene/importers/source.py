"""Reading a track file within the size limits, and parsing its numbers."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

from boxrt.errors import InputError
from boxrt.files import StrPath
from boxrt.scene.importers.unsupported import reject_unsupported_format
from boxrt.scene.values import MAX_COORDINATE, read_bounded
from boxrt.validation import prefix_errors

MAX_FILE_BYTES = 128 * 2**20
MAX_ROWS = 2_000_000
MAX_OBJECTS = 20_000
MAX_INDEX = 2**53 - 1  # Above this, distinct ids can round to the same float64.

_LIMIT_HINT = "import a part of the video"


@contextmanager
def open_track_file(path: StrPath) -> Iterator[bytes]:
    """Yield a track file's bytes, and prefix errors with `path`."""
    data = read_bounded(path, MAX_FILE_BYTES, "track file")
    with prefix_errors(str(path)):
        reject_unsupported_format(data)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB; {_LIMIT_HINT}")
        yield data


def check_count(count: int, max_count: int, item_name: str) -> None:
    if count > max_count:
        raise InputError(f"there are more than {max_count:,} {item_name}; {_LIMIT_HINT}")


def parse_number(
    text: str, name: str, min_value: int = -MAX_COORDINATE, max_value: int = MAX_COORDINATE
) -> float:
    try:
        number = float(text)
    except ValueError:
        raise InputError(
            f"{name} must be a number such as 1234.5, got {reprlib.repr(text)}"
        ) from None
    if not min_value <= number <= max_value:
        raise InputError(f"{name} is {number:g}; it must be from {min_value:,} to {max_value:,}")
    return number


def parse_integer(text: str, name: str, min_value: int = 0) -> int:
    """Accepts 3.0 and 3e0, which NumPy and pandas write for integers."""
    number = parse_number(text, name, min_value, MAX_INDEX)
    if not number.is_integer():
        raise InputError(f"{name} is {number:g}; it must be an integer")
    return int(number)
