"""Segments objects by colour, given only their boxes. It needs no weights."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_BIN_COUNT = 16  # per RGB channel
_BIN_SIGMA = 0.7  # in bins; similar colours share evidence, so that noise does not split an object
_ITERATIONS = 20
_EPSILON = 1e-12


@dataclass(frozen=True, eq=False)
class ColorModel:
    """The probability that a pixel of each colour shows the background (class 0) or an object."""

    probabilities: Tensor  # [1 + objects, colour bins]

    @classmethod
    def fit(cls, image: Tensor, coverage: Tensor) -> Self:
        """`image` is uint8 [height, width, 3], and `coverage` is from `compute_coverage`.

        The positions of each colour's pixels are modelled as a mixture of uniform distributions,
        one over the frame and one over each box, whose weights expectation-maximisation finds. A
        colour thus belongs to the smallest box that confines it, even where boxes overlap.
        """
        bins, densities = _quantize(image).flatten(), _compute_densities(coverage).flatten(1)
        probabilities = densities.new_ones(len(densities), _BIN_COUNT**3)
        for _ in range(_ITERATIONS):
            posteriors = _normalize(probabilities[:, bins] * densities)
            counts = torch.zeros_like(probabilities).index_add_(1, bins, posteriors)
            probabilities = _normalize(_smooth(counts))
        return cls(probabilities)

    def classify(self, pixels: Tensor) -> Tensor:
        """uint8 [..., 3] to [1 + objects, ...], by colour alone. An unseen colour gives zeros."""
        return self.probabilities[:, _quantize(pixels)]

    def segment(self, image: Tensor, coverage: Tensor) -> Tensor:
        """Return each pixel's class, [height, width]. An object lies inside its box."""
        return (self.classify(image) * _compute_densities(coverage)).argmax(0)


def compute_coverage(boxes: Tensor, height: int, width: int) -> Tensor:
    """[..., 4] to [..., height, width]: how much of each cell a box covers. NaN covers none."""
    x0, y0, x1, y1 = boxes.nan_to_num(0)[..., None].unbind(-2)

    def compute_overlap(start: Tensor, end: Tensor, cell_count: int) -> Tensor:
        edges = torch.arange(cell_count, device=boxes.device)
        return (end * cell_count - edges).clamp(0, 1) - (start * cell_count - edges).clamp(0, 1)

    rows, columns = compute_overlap(y0, y1, height), compute_overlap(x0, x1, width)
    return rows[..., :, None] * columns[..., None, :]


def _compute_densities(coverage: Tensor) -> Tensor:
    regions = torch.cat([torch.ones_like(coverage[:1]), coverage])
    return regions / regions.sum((1, 2), keepdim=True).clamp(min=_EPSILON)


def _quantize(pixels: Tensor) -> Tensor:
    red, green, blue = (pixels.long() * _BIN_COUNT // 256).unbind(-1)
    return (red * _BIN_COUNT + green) * _BIN_COUNT + blue


def _normalize(weights: Tensor) -> Tensor:
    return weights / weights.sum(0).clamp(min=_EPSILON)


def _smooth(counts: Tensor) -> Tensor:
    """Apply a Gaussian blur along each axis of the colour cube."""
    levels = torch.arange(_BIN_COUNT).to(counts)
    kernel = (-0.5 * ((levels[:, None] - levels) / _BIN_SIGMA) ** 2).exp()
    cube = counts.unflatten(1, (_BIN_COUNT,) * 3)
    return torch.einsum("kabc,ax,by,cz->kxyz", cube, kernel, kernel, kernel).flatten(1)
