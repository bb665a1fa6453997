"""Removes work from Triton's interpreter that has no effect on a kernel's result."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from triton.runtime import interpreter


def speed_up_interpreter():
    # The overflow checks are computed for every integer op, but asserted only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    patch_language = interpreter._patch_lang

    @cache
    def patch_language_permanently(function):
        """Triton repeats this on every call, for processes that also compile kernels."""
        patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_language_permanently
