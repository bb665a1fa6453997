"""Boximator's control module: the box encoder, and a box layer in every spatial block."""

from functools import partial
from typing import Literal

import torch
from diffusers.models.attention_processor import Attention
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

from boxrt.families.unet3d.box_layers import (
    FREQUENCY_COUNT,
    attach_box_layers,
    compute_fourier_angles,
)
from boxrt.hub.descriptor import AdapterInfo

BOX_VALUES = 8  # x0, y0, x1, y1, the id's red, green and blue, and 1 if the box is hard


class ControlConfig(BaseModel):
    """A control module's config.json."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    slots: PositiveInt = 8
    token_dim: PositiveInt = 1024
    hidden_dim: PositiveInt = 512
    first_frame: Literal["clean", "noised"] = "noised"  # frame 0's latent during training
    # Lets a frozen base draw alone, because a module learns to erase objects that have no box.
    skip_without_boxes: bool = False

    def describe(self) -> AdapterInfo:
        return AdapterInfo("boximator", self.slots, uses_soft_boxes=True)


class BoxEncoder(nn.Module):
    def __init__(self, config: ControlConfig) -> None:
        super().__init__()
        self.config = config
        self.mlp = nn.Sequential(
            nn.Linear(BOX_VALUES * 2 * FREQUENCY_COUNT, config.hidden_dim),
            nn.SiLU(),
            nn.Linear(config.hidden_dim, config.hidden_dim),
            nn.SiLU(),
            nn.Linear(config.hidden_dim, config.hidden_dim),
            nn.SiLU(),
            nn.Linear(config.hidden_dim, config.token_dim),
        )
        self.null = nn.Parameter(torch.zeros(config.token_dim))

    def forward(self, boxes: Tensor, active: Tensor) -> Tensor:
        """[..., slots, BOX_VALUES] in fp32 to [..., slots, token_dim]; null where not `active`."""
        angles = compute_fourier_angles(boxes)
        features = torch.cat([angles.cos(), angles.sin()], -1).flatten(-2)
        return torch.where(active[..., None], self.mlp(features.to(self.null.dtype)), self.null)


class BoxLayer(nn.Module):
    """Gated self-attention over a frame's visual and box tokens, under GLIGEN's parameter names."""

    def __init__(self, token_dim: int, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.linear = nn.Linear(token_dim, width)
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(query_dim=width, heads=heads, dim_head=head_size)
        self.alpha_attn = nn.Parameter(torch.zeros(()))  # so a new layer changes nothing

    def forward(self, visual: Tensor, box_tokens: Tensor) -> Tensor:
        tokens = self.norm1(torch.cat([visual, self.linear(box_tokens)], 1))
        attended: Tensor = self.attn(tokens)[:, : visual.shape[1]]
        return visual + self.alpha_attn.tanh() * attended


def attach_control(
    unet: nn.Module, config: ControlConfig
) -> tuple[BoxEncoder, dict[str, nn.Module]]:
    """Give `unet` new box layers. Returns the encoder, and all new modules by stored name."""
    encoder = BoxEncoder(config)
    layers = attach_box_layers(unet, partial(BoxLayer, config.token_dim))
    return encoder, {"box_encoder": encoder} | {f"unet.{name}": x for name, x in layers.items()}
