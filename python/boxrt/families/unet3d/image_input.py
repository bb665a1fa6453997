"""The first frame as I2VGen-XL takes it: as latents beside the noise, and as a CLIP embedding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPVisionModelWithProjection


class ImageInput(NamedTuple):
    """Under the names of `I2VGenXLUNet.forward`."""

    image_latents: Tensor  # [clips, channels, frames, h, w]
    image_embeddings: Tensor  # [branches x clips, 1, channels]
    fps: Tensor  # [1]


class ImageEncoder(nn.Module):
    def __init__(
        self, vision: CLIPVisionModelWithProjection, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.vision, self.mean, self.std = vision, tuple(mean), tuple(std)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 [clips, height, width, 3] to the embeddings of their centre squares."""
        _, height, width, _ = images.shape
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        squares = images[:, top : top + side, left : left + side].to(self.vision.device)
        pixels = functional.interpolate(
            squares.permute(0, 3, 1, 2).float() / 255,
            self.vision.config.image_size,
            mode="bilinear",
            antialias=True,
        )
        mean, std = pixels.new_tensor([self.mean, self.std])[..., None, None]
        embeddings: Tensor = self.vision(((pixels - mean) / std).to(self.vision.dtype)).image_embeds
        return embeddings[:, None]


def append_frame_positions(latents: Tensor, places: Tensor) -> Tensor:
    """[clips, channels, h, w] as frame 0. Each later frame is filled with its place in the clip."""
    later = places[:, None, 1:, None, None].expand(-1, latents.shape[1], -1, *latents.shape[2:])
    return torch.cat([latents[:, :, None], later], 2)
