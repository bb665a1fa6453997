"""I2VGen-XL's first-frame layers. They run once per request, so they are not lowered."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from boxrt.families.unet3d.image_input import ImageInput


@dataclass(frozen=True, eq=False)
class ImageLayers:
    """The field names are diffusers' attribute names."""

    image_latents_proj_in: nn.Module
    image_latents_temporal_encoder: nn.Module
    image_latents_context_embedding: nn.Module
    context_embedding: nn.Module
    fps_embedding: nn.Module

    def compute_channels(self, image: ImageInput) -> Tensor:
        """Return the channels to concatenate to the latents: [batch, frames, h, w, channels]."""
        latents = image.image_latents.to(image.image_embeddings.dtype)
        batch_size, _, frames, height, width = latents.shape
        by_frame = self.image_latents_proj_in(latents.transpose(1, 2).flatten(0, 1))
        by_pixel = by_frame.unflatten(0, (batch_size, frames)).permute(0, 3, 4, 1, 2).flatten(0, 2)
        attended: Tensor = self.image_latents_temporal_encoder(by_pixel)
        return (
            attended.view(batch_size, height, width, frames, -1).permute(0, 3, 1, 2, 4).contiguous()
        )

    def append_tokens(self, text: Tensor, image: ImageInput) -> Tensor:
        """Append tokens for a grid over the first frame, and for its CLIP embedding, to `text`."""
        grid = self.image_latents_context_embedding(image.image_latents[:, :, 0].to(text.dtype))
        cells = grid.flatten(2).transpose(1, 2).repeat(len(text) // len(grid), 1, 1)
        global_tokens = self.context_embedding(image.image_embeddings).view(
            len(text), -1, text.shape[-1]
        )
        return torch.cat([text, cells, global_tokens], 1)
