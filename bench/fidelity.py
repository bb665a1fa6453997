"""Video comparison."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence


def compute_psnr(actual: NDArray[np.uint8], expected: NDArray[np.uint8]) -> float:
    """Return the peak signal-to-noise ratio in decibels."""
    assert actual.shape == expected.shape
    error = np.mean((actual.astype(np.float64) - expected) ** 2)
    return float(10 * np.log10(255**2 / error)) if error else np.inf


def decode_webp(content: bytes) -> NDArray[np.uint8]:
    with Image.open(io.BytesIO(content)) as image:
        return np.stack([np.array(x.convert("RGB")) for x in ImageSequence.Iterator(image)])
