"""The adapter of LLM-grounded Video Diffusion (Lian et al.): GLIGEN's layers in a video U-Net."""

from typing import Literal

import torch
from diffusers.models.attention import GatedSelfAttentionDense
from diffusers.models.embeddings import GLIGENTextBoundingboxProjection
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from boxrt.families.unet3d.box_layers import attach_box_layers, compute_fourier_angles
from boxrt.hub.descriptor import AdapterInfo

KEY_PATTERN = r"^position_net\.|\.fuser\."  # matches its tensors in the U-Net's file
DEFAULT_STEP_FRACTION = 0.4  # as its authors sample


class LvdConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["lvd"] = "lvd"
    slots: PositiveInt = 30

    def describe(self) -> AdapterInfo:
        return AdapterInfo(
            self.kind,
            self.slots,
            requires_phrases=True,
            default_step_fraction=DEFAULT_STEP_FRACTION,
        )


class PhraseBoxEncoder(GLIGENTextBoundingboxProjection):  # type: ignore[misc]
    """diffusers' module, with fp32 Fourier features and one phrase per object for all frames."""

    config = LvdConfig()

    def forward(self, boxes: Tensor, active: Tensor, phrases: Tensor) -> Tensor:
        """[batch, frames, slots, 4] and [batch, objects, channels] to a token for each slot."""
        angles = compute_fourier_angles(boxes).mT
        positions = torch.stack([angles.sin(), angles.cos()], -2).flatten(-3).to(phrases.dtype)
        phrase_features = functional.pad(phrases, (0, 0, 0, boxes.shape[2] - phrases.shape[1]))
        features = torch.cat([phrase_features[:, None].expand(*boxes.shape[:3], -1), positions], -1)
        tokens: Tensor = self.linears(torch.where(active[..., None], features, self._null_features))
        return tokens

    @property
    def null(self) -> Tensor:
        """The token of an empty slot."""
        token: Tensor = self.linears(self._null_features)
        return token

    @property
    def _null_features(self) -> Tensor:
        return torch.cat([self.null_positive_feature, self.null_position_feature])


def attach_lvd(
    unet: nn.Module, text_channels: int
) -> tuple[PhraseBoxEncoder, dict[str, nn.Module]]:
    """Give `unet` new layers. Returns the encoder, and all new modules by stored name."""
    encoder = PhraseBoxEncoder(text_channels, text_channels)
    layers = attach_box_layers(
        unet, lambda heads, size: GatedSelfAttentionDense(heads * size, text_channels, heads, size)
    )
    return encoder, {"position_net": encoder} | layers
