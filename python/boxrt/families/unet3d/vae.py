"""The per-frame VAE, and decoding in chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import torch
from diffusers import AutoencoderKL
from torch import Tensor

# Eight frames of 256x256. This bounds the decoder's memory for any frame count.
MAX_DECODE_PIXELS = 2**19

type Decode = Callable[[Tensor], Tensor]  # `AutoencoderKL.decode`, returning a bare tensor


@dataclass(frozen=True)
class Vae:
    network: AutoencoderKL
    decoder: Decode | None = None  # replaces the network's decoder

    @property
    def scale(self) -> int:
        """The number of pixels along one side of a latent cell."""
        return 1 << (len(self.network.config.block_out_channels) - 1)

    def encode(self, image: Tensor, noise: Tensor | None = None) -> Tensor:
        """uint8 [height, width, 3] to [channels, h, w] in fp32: the mean, or a draw by `noise`."""
        pixels = image.to(self.network.device).float().permute(2, 0, 1) / 127.5 - 1
        distribution = self.network.encode(pixels[None].to(self.network.dtype)).latent_dist
        unscaled = (
            distribution.mean if noise is None else distribution.mean + distribution.std * noise
        )
        latent: Tensor = unscaled[0].float() * self.network.config.scaling_factor
        return latent

    def decode(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """[channels, frames, h, w] to uint8 [frames, height, width, 3], and each frame's mean.

        The means reveal an overflow, which as uint8 would look like a black frame.
        """
        unscaled = latents.transpose(0, 1) / self.network.config.scaling_factor
        decode = self.decoder or (lambda x: self.network.decode(x).sample)
        pixels = decode(unscaled.to(self.network.dtype)).float()
        levels = ((pixels + 1) * 127.5).round().clamp(0, 255)
        return levels.permute(0, 2, 3, 1).byte(), pixels.mean((1, 2, 3))

    def compute_chunk_size(self, latents: Tensor) -> int:
        """Return the frame count of the largest equal chunks within `MAX_DECODE_PIXELS`."""
        _, frames, height, width = latents.shape
        max_frames = max(1, MAX_DECODE_PIXELS // (height * width * self.scale**2))
        return ceil(frames / ceil(frames / max_frames))


def compute_chunk_starts(frames: int, chunk_size: int) -> list[int]:
    """Every chunk has `chunk_size` frames, so the last may overlap the previous one."""
    return [min(start, frames - chunk_size) for start in range(0, frames, chunk_size)]


def decode_in_chunks(
    decode: Callable[[Tensor], Sequence[Tensor]], latents: Tensor, chunk_size: int
) -> Tensor:
    """Return the frames, on the CPU."""
    chunks: list[Tensor] = []
    for start in compute_chunk_starts(latents.shape[1], chunk_size):
        pixels, means = decode(latents[:, start : start + chunk_size])
        if not means.isfinite().all():
            raise FloatingPointError("the frames are not finite")
        chunks.append(pixels[len(chunks) * chunk_size - start :].contiguous().cpu())
    return torch.cat(chunks)
