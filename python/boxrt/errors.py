"""The exceptions that boxrt raises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# Only PyTorch's CUDA allocator has an exception class. The others raise a plain `RuntimeError`.
_ALLOCATION_FAILURE = (
    r"(?i)MemoryError|out of memory|allocate memory|bad_alloc|ALLOC(ATION)?_FAILED"
)
_ALLOCATION_SIZE = r"allocate ([\d.]+) (bytes|[KMGTPE]iB)"


class BoxrtError(Exception):
    """The base of all boxrt's errors."""


class InputError(BoxrtError, ValueError):
    """An invalid argument or file. The message names the field, its value and a fix."""


class ModelError(BoxrtError):
    """A model or control module that cannot be found, read or run."""


class BackendError(BoxrtError):
    """A backend or device that does not work on this system."""


class GenerationError(BoxrtError):
    """A valid request that failed, by running out of memory or overflowing."""


class ExportError(BoxrtError):
    """An export or an engine build that failed. The message gives the first cause."""


class TrainingError(BoxrtError):
    """A training run that cannot continue. Its last checkpoint remains valid."""


class Cancelled(BoxrtError):
    """The request's `cancel` event was set."""


@contextmanager
def translate_allocation_errors(
    error_class: type[BoxrtError], action: str, suggested_fix: str
) -> Iterator[None]:
    """Raise `error_class`, with the allocation's size, if CPU or GPU memory runs out inside."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        description = f"{type(error).__name__}: {error}"
        if not re.search(_ALLOCATION_FAILURE, description):
            raise
        message = f"{action} ran out of memory; {suggested_fix}"
        if size := re.search(_ALLOCATION_SIZE, description):
            device = "GPU" if "CUDA" in description else "CPU"
            message += f" (the {device} could not allocate {_format_size(*size.groups())})"
        raise error_class(message) from error


def _format_size(number: str, unit: str) -> str:
    return f"{int(number) / 2**20:,.0f} MiB" if unit == "bytes" else f"{float(number):g} {unit}"
