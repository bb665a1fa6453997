"""An op with its arguments."""

from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.op import Op, Variant


@dataclass(frozen=True)
class Call:
    op: Op[...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def signature(self) -> str:
        """Everything except the tensors' values. Calls with one signature share a variant."""
        named = (f"{name}={_describe(value)}" for name, value in sorted(self.kwargs.items()))
        return f"{self.op.name}({', '.join([*map(_describe, self.args), *named])})"

    def run_torch(self) -> Tensor:
        return self.op.run_torch(*self.args, **self.kwargs)

    def launch(self, variant: Variant) -> Tensor:
        return self.op.launch(variant, *self.args, **self.kwargs)

    def variants(self, gpu: GpuInfo) -> list[Variant]:
        return self.op.variants(gpu, *self.args, **self.kwargs)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f" by {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    return repr(value)
