"""Triton's names, importable without Triton, since PyTorch implementations share their files."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__all__ = ["HAS_TRITON", "TensorDescriptor", "ceil_div", "jit", "next_power_of_two", "tl"]

HAS_TRITON = find_spec("triton") is not None

if HAS_TRITON or TYPE_CHECKING:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
else:
    tl = TensorDescriptor = None


def jit(kernel: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """`triton.jit`. Without Triton the function stays as it is, and is never called."""
    if kernel is None:
        return partial(jit, **options)
    return triton.jit(kernel, **options) if HAS_TRITON else kernel


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
