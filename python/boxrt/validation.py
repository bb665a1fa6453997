"""Validation errors that name the invalid field."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from boxrt.errors import BoxrtError, InputError

_MAX_REPORTED_ERRORS = 5
_MAX_FIELD_NAME_LENGTH = 100  # An unknown field's name is input, and can have any length.


@contextmanager
def translate_validation_errors(
    subject: str = "", error: type[BoxrtError] = InputError
) -> Iterator[None]:
    """Raise `error`, naming `subject`, each field and its value, if validation fails inside."""
    try:
        yield
    except ValidationError as validation_error:
        details = "; ".join(map(_format_error, validation_error.errors()[:_MAX_REPORTED_ERRORS]))
        raise error(f"{subject}: {details}" if subject else details) from None


@contextmanager
def prefix_errors(field: str) -> Iterator[None]:
    """Prefix `field` to the message of an `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{field}: {error}") from None


def require_one_of(field: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"{field}: got {value!r}; choose from {', '.join(allowed)}")


def _format_error(detail: ErrorDetails) -> str:
    segments = (
        f"[{segment}]" if isinstance(segment, int) else f".{segment[:_MAX_FIELD_NAME_LENGTH]}"
        for segment in detail["loc"]
    )
    field = "".join(segments).removeprefix(".")
    if detail["type"] == "value_error":
        message = str(detail["ctx"]["error"])
    elif detail["type"] in ("missing", "json_invalid"):
        message = detail["msg"]
    else:
        message = f"{detail['msg']}, got {reprlib.repr(detail['input'])}"
    return f"{field}: {message}" if field else message
