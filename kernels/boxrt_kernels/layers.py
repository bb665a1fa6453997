"""The weights that ops take. They must not be modified, because derived values are cached."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor


@dataclass(frozen=True, eq=False)
class JointLinear:
    """One linear layer over one or two inputs, as if their channels were concatenated."""

    weights: tuple[Tensor, ...]  # [outputs, inputs] for each input
    bias: Tensor


@dataclass(frozen=True, eq=False)
class NormLinear:
    """LayerNorm and then a linear layer, which has absorbed the norm's scale and shift."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor
    eps: float

    @cached_property
    def weight_sums(self) -> Tensor:
        """The output for an input of ones. Summed after rounding, so a mean cancels exactly."""
        return self.weight.sum(1, dtype=torch.float32)


@dataclass(frozen=True, eq=False)
class GroupNorm:
    weight: Tensor
    bias: Tensor
    groups: int
    eps: float
    over_frames: bool  # whether a group spans the whole video, or one frame


@dataclass(frozen=True, eq=False)
class Conv:
    """A 3x3 convolution over each frame, or a 3x1 one along time; both padded with zeros."""

    weight: Tensor  # [outputs, 3, 3 or 1, inputs]
    bias: Tensor
    stride: int = 1

    @property
    def along_time(self) -> bool:
        return self.weight.shape[2] == 1

    @cached_property
    def upsample_weight(self) -> Tensor:
        """[2 x 2 phases x outputs, 2, 2, inputs], for an input that is about to be upsampled.

        After nearest 2x upsampling, two of any three neighbours are one pixel, so their taps add.
        """

        def phases(taps: Tensor, axis: int) -> Tensor:
            before, centre, after = taps.unbind(axis)
            even, odd = (before, centre + after), (before + centre, after)
            return torch.cat([torch.stack(even, axis), torch.stack(odd, axis)])

        row_moments = phases(self.weight.float(), axis=1).chunk(2)
        return torch.cat([phases(taps, axis=2) for taps in row_moments]).to(self.weight.dtype)
