"""Weight initialisation for a new control module."""

from dataclasses import replace

import torch
from torch import nn

from boxrt.families.unet3d.boximator import (
    BOX_VALUES,
    BoxEncoder,
    BoxLayer,
    ControlConfig,
    attach_control,
)
from boxrt.families.unet3d.source_model import SourceModel

_LOW_FREQUENCY_COUNT = 3  # not attenuated; these span at most half a period across the frame
_FREQUENCY_DECAY = 0.56  # gain between successive higher frequencies: the inverse of their ratio


def attach_new_module(source: SourceModel, config: ControlConfig, seed: int) -> SourceModel:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        encoder, modules = attach_control(source.unet, config)
        _initialize_encoder(encoder)
        for layer in modules.values():
            if isinstance(layer, BoxLayer):
                _initialize_as_identity(layer)
    return replace(source, box_encoder=encoder)


def _initialize_encoder(encoder: BoxEncoder) -> None:
    """Initialise the encoder so that nearby boxes have similar tokens and distant boxes do not.

    With PyTorch's default initialisation, the bias and the high frequencies dominate a token.
    """
    linears = [layer for layer in encoder.mlp if isinstance(layer, nn.Linear)]
    for linear in linears:
        nn.init.kaiming_normal_(linear.weight)
        nn.init.zeros_(linear.bias)
    by_frequency = linears[0].weight.unflatten(1, (2 * BOX_VALUES, -1))  # cosines and sines
    exponents = (torch.arange(by_frequency.shape[-1]) + 1 - _LOW_FREQUENCY_COUNT).clamp(min=0)
    gains = _FREQUENCY_DECAY**exponents
    by_frequency *= gains / gains.square().mean().sqrt()


def _initialize_as_identity(layer: BoxLayer) -> None:
    """Zero the output projection. Zeroing the gate instead would block the layer's gradients."""
    nn.init.ones_(layer.alpha_attn)
    for parameter in layer.attn.to_out.parameters():
        nn.init.zeros_(parameter)
