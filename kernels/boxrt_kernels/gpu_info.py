"""The properties of a GPU that tile selection depends on."""

from dataclasses import dataclass
from typing import Self

import torch

MIN_SM = 80
# Up to these row counts, tall tiles and then wide ones leave many SMs idle.
MEDIUM_ROW_COUNT, SMALL_ROW_COUNT = 2048, 512


@dataclass(frozen=True)
class GpuInfo:
    name: str
    sm: int  # compute capability, as in 86 for 8.6

    @classmethod
    def from_device(cls, device: torch.device) -> Self:
        major, minor = torch.cuda.get_device_capability(device)
        return cls(torch.cuda.get_device_name(device), 10 * major + minor)

    @property
    def is_hopper(self) -> bool:
        return self.sm == 90

    @property
    def has_tma(self) -> bool:
        return self.sm >= 90
