"""The definition of one matmul, independent of the tile or library that computes it."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from boxrt_kernels.layers import NormLinear


@dataclass(frozen=True)
class ConvGeometry:
    """How a convolution's taps pick input rows, which form images of `height` x `width`."""

    taps: tuple[int, int] = (1, 1)
    height: int = 1
    width: int = 1
    stride: int = 1

    @property
    def phases(self) -> int:
        """2x2 taps replace 2x upsampling and 3x3 taps; each input pixel has four outputs."""
        return 4 if self.taps == (2, 2) else 1


@dataclass(frozen=True)
class MatmulProblem:
    """The sum of `inputs[i] @ weights[i].T`, plus `bias` and `residual`."""

    inputs: tuple[Tensor, ...]  # one or two; only one with a convolution or a norm
    weights: tuple[Tensor, ...]
    bias: Tensor
    shape: tuple[int, ...]  # of the output
    geometry: ConvGeometry = ConvGeometry()
    residual: Tensor | None = None
    norm: NormLinear | None = None  # applied to the output, which is equivalent to the input
    gated: bool = False  # GEGLU: the weight's second half gates its first
    moments: Literal["row moments", "column moments"] | None = None

    @property
    def rows(self) -> int:
        """Rows in each phase."""
        batch_size, frames, height, width, _ = self.shape
        return batch_size * frames * height * width // self.geometry.phases

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def depth(self) -> int:
        return sum(weight.shape[1:].numel() for weight in self.weights)
