"""An export stage, which shows its name on a terminal and reports a failure as one short error."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten

from tqdm import tqdm

from boxrt.errors import BoxrtError, ExportError

_MAX_CAUSE_LENGTH = 500


@contextmanager
def stage(action: str) -> Iterator[None]:
    """The exporters wrap the first error in pages of advice, which stay in the traceback."""
    try:
        with tqdm(desc=action, bar_format="{desc} ...", leave=False, disable=None):
            yield
    except BoxrtError:
        raise
    except Exception as error:
        first: BaseException = error
        while first.__cause__ is not None:
            first = first.__cause__
        raise ExportError(f"could not {action}: {_describe(first)}") from error


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno is None:  # as NumPy reports a short write
        return f"{error}; the disk may be full"
    # A compiler's error message follows its whole command line.
    error_lines = [line for line in str(error).splitlines() if "error: " in line]
    return shorten(f"{type(error).__name__}: {(*error_lines, error)[0]}", _MAX_CAUSE_LENGTH)
