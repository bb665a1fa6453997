"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from boxrt.errors import BoxrtError


def import_extra(module: str, *, extra: str, error: type[BoxrtError]) -> Any:
    try:
        return import_module(module)
    except ImportError as import_error:
        raise error(
            f"cannot import {module} ({import_error}); "
            f"in boxrt's directory, run: pip install '.[{extra}]'"
        ) from import_error
