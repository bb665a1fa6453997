"""Which TensorRT builds a bundle, and for which GPUs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

import torch

from boxrt.backends.runtime_config import format_target
from boxrt.bundle.tensorrt_library import FULL, RTX
from boxrt.errors import ExportError, InputError
from boxrt_kernels.gpu_info import MIN_SM, GpuInfo

RTX_TARGETS = 75, 80, 86, 89, 120, 121
_DEFAULT_TARGETS = 80, 86, 89, 120
_COMPUTE_CAPABILITY = re.compile(r"(?:sm[ _-]?)?(\d{1,2})\.?(\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Toolchain:
    module: str
    architectures: tuple[int, ...]  # compute capabilities, as in 86
    plugin: bool = False  # or else box attention is built from its standard-op definition

    @classmethod
    def find(cls, cards: Sequence[str] | None, *, plugin: bool = True) -> Self:
        """The full TensorRT comes first, since it alone takes the plugin and times its kernels."""
        own = (GpuInfo.from_device(torch.device("cuda")).sm,) if torch.cuda.is_available() else ()
        requested = _parse_targets(cards) if cards else own or _DEFAULT_TARGETS
        if requested == own and find_spec(FULL):
            return cls(FULL, requested, plugin and min(requested) >= MIN_SM)
        unsupported = [sm for sm in requested if sm not in RTX_TARGETS]
        if unsupported and requested != own:
            raise InputError(
                f"cards: sm{unsupported[0]} takes a build on that GPU alone, with boxrt's tensorrt "
                f"extra. TensorRT-RTX builds anywhere for "
                f"{', '.join(map(format_target, RTX_TARGETS))}"
            )
        if unsupported or not find_spec(RTX):
            raise ExportError(
                "TensorRT is needed; in boxrt's directory, run: pip install '.[tensorrt]' to build "
                "for this system's GPU, or '.[tensorrt-rtx]' to build for others or with no GPU"
            )
        return cls(RTX, requested)


def _parse_targets(cards: Sequence[str]) -> tuple[int, ...]:
    listed = str(cards) if isinstance(cards, str | int | float) else ",".join(map(str, cards))
    found = set()
    for name in listed.split(","):
        if not (match := _COMPUTE_CAPABILITY.fullmatch(name.strip())):
            raise InputError(f"cards: got {name!r}; give a compute capability, such as sm80 or 8.9")
        found.add(int("".join(match.groups())))
    return tuple(sorted(found))
