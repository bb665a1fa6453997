"""What both adapters take from GLIGEN: Fourier features, and a layer in every spatial block."""

from collections.abc import Callable

import torch
from diffusers import Transformer2DModel, TransformerTemporalModel
from torch import Tensor, nn

FREQUENCY_COUNT = 8


def compute_fourier_angles(values: Tensor) -> Tensor:
    """[...] in fp32 to [..., FREQUENCY_COUNT]."""
    exponents = torch.arange(FREQUENCY_COUNT, dtype=torch.float32, device=values.device)
    angles: Tensor = values[..., None] * 100 ** (exponents / FREQUENCY_COUNT)
    return angles


class _IdentityBoxLayer(nn.Module):
    """For temporal blocks, because diffusers passes the box tokens to every block."""

    def forward(self, visual: Tensor, box_tokens: Tensor) -> Tensor:
        return visual


def attach_box_layers(
    unet: nn.Module, create_layer: Callable[[int, int], nn.Module]
) -> dict[str, nn.Module]:
    """`create_layer` takes a block's head count and head size. Returns the layers by name."""
    layers = {}
    for name, transformer in list(unet.named_modules()):
        if isinstance(transformer, TransformerTemporalModel):
            transformer.transformer_blocks[0].fuser = _IdentityBoxLayer()
        elif isinstance(transformer, Transformer2DModel):
            block = transformer.transformer_blocks[0]
            block.fuser = create_layer(block.num_attention_heads, block.attention_head_dim)
            layers[f"{name}.transformer_blocks.0.fuser"] = block.fuser
    return layers
