"""An op has a PyTorch implementation and Triton variants; a runner selects which one runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Protocol

from torch import Tensor

from boxrt_kernels.gpu_info import GpuInfo


@dataclass(frozen=True)
class Library:
    """The variant that leaves the heavy arithmetic to cuBLAS, cuDNN or PyTorch's attention."""


LIBRARY = Library()

type Variant = Any  # LIBRARY, or a frozen dataclass of tile sizes whose type is the op's own


@dataclass(frozen=True)
class Op[**P]:
    """A pure function of activations laid out as [batch, frames, height, width, channels]."""

    name: str
    run_torch: Callable[P, Tensor]  # plain PyTorch: the definition of the op
    launch: Callable[Concatenate[Variant, P], Tensor]
    variants: Callable[Concatenate[GpuInfo, P], list[Variant]]  # the default first


class Runner(Protocol):
    def __call__[**P](self, op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor: ...


def run_torch_op[**P](op: Op[P], /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
    return op.run_torch(*args, **kwargs)
