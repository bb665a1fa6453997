"""Every kernel launch goes through here, so that a pass can compile without executing."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_TMA_ALIGNMENT = 16


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    arguments: dict[str, Any]

    def run(self) -> None:
        self.kernel[(self.programs,)](**self.arguments)

    def compile(self) -> Any:
        return self.kernel.warmup(grid=(self.programs,), **self.arguments)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("handler", default=Launch.run)


def launch(kernel: Any, programs: int, **arguments: object) -> None:
    """Grids have one axis, since CUDA limits the other two to 65,535 programs."""
    # Explicit, because Triton 3.9 warns that the default is about to change.
    _handler.get()(Launch(kernel, programs, arguments | {"enable_fp_fusion": True}))


def record_launches(function: Callable[[], object]) -> list[Launch]:
    """The launches that `function` makes. None is run, so their outputs are uninitialised."""
    launches: list[Launch] = []
    context = copy_context()
    context.run(_handler.set, launches.append)
    context.run(function)
    return launches


def compile_only(function: Callable[[], object]) -> list[Any]:
    """Compile, on all cores, the kernels that `function` launches, and leave their outputs empty.

    Returns them, or their futures. A kernel that does not compile fails when it is really run.
    """
    from triton import AsyncCompileMode

    compiled: list[Any] = []

    def collect() -> None:
        _handler.set(lambda launch: compiled.append(launch.compile()))
        with ThreadPoolExecutor() as pool, AsyncCompileMode(pool, ignore_errors=True):
            function()

    # In a temporary context, because Triton leaves AsyncCompileMode active after a Ctrl-C.
    copy_context().run(collect)
    return compiled


def is_tma_aligned(*tensors: Tensor) -> bool:
    """Whether every row of these contiguous tensors has the alignment that TMA requires."""
    return all(
        tensor.data_ptr() % _TMA_ALIGNMENT
        == tensor.shape[-1] * tensor.itemsize % _TMA_ALIGNMENT
        == 0
        for tensor in tensors
    )
