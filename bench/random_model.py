"""Models with random weights, for timing and testing where the real ones are absent."""

from dataclasses import replace
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet3DConditionModel
from diffusers.models.attention import GatedSelfAttentionDense
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from boxrt.families.unet3d.boximator import BoxEncoder, BoxLayer, ControlConfig, attach_control
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.generation_config import GenerationConfig
from boxrt.hub.registry import BUNDLED

# diffusers' U-Net is ModelScope's by default.
SIZES: dict[str, dict[str, Any]] = {
    "modelscope": {
        "unet": {},
        "vae": {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2},
        "text": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23},
    },
    "small": {
        "unet": {
            "block_out_channels": (64, 128),
            "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
            "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
            "layers_per_block": 1,
            "attention_head_dim": 32,
            "cross_attention_dim": 64,
        },
        "vae": {"block_out_channels": (32, 32, 64, 64)},
        "text": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    },
}


def randomize(network: nn.Module) -> None:
    """Leave no layer at zero or identity and no softmax uniform, so wiring errors are visible."""
    for name, module in network.eval().requires_grad_(False).named_modules():
        if isinstance(module, nn.GroupNorm | nn.LayerNorm):
            nn.init.normal_(module.weight, 1, 0.2)
            nn.init.normal_(module.bias, 0, 0.2)
        elif isinstance(module, nn.Conv3d):
            module.reset_parameters()
        elif isinstance(module, BoxLayer):
            nn.init.uniform_(module.alpha_attn, 0.5, 1.5)
        elif isinstance(module, GatedSelfAttentionDense):
            nn.init.uniform_(module.alpha_attn, 0.5, 1.5)
            nn.init.uniform_(module.alpha_dense, 0.2, 0.6)
        elif isinstance(module, nn.Linear) and name.endswith(("to_q", "to_k")):
            module.weight.mul_(2)


def create_random_unet(
    control: ControlConfig | None, **config: Any
) -> tuple[Any, BoxEncoder | None]:
    unet = UNet3DConditionModel(**config)
    encoder = None if control is None else attach_control(unet, control)[0].requires_grad_(False)
    randomize(unet)
    return unet, encoder


def random_model(size: str, *, with_control: bool = True) -> SourceModel:
    """Create a model in fp32 on the default device."""
    torch.manual_seed(0)
    config = SIZES[size]
    unet, encoder = create_random_unet(ControlConfig() if with_control else None, **config["unet"])
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        **config["vae"],
    )
    tokenizer = CLIPTokenizer.from_pretrained(BUNDLED["shapes"] / "tokenizer", model_max_length=77)
    # With ModelScope's end token, which is not the real one and makes CLIP pool at the highest id.
    text = CLIPTextModel(
        CLIPTextConfig(
            eos_token_id=2,
            num_attention_heads=16,
            hidden_act="gelu",
            **config["text"],
        )
    )
    with torch.device("cpu"):
        scheduler = DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            clip_sample=False,
            set_alpha_to_one=False,
            steps_offset=1,
        )
    vae, text = (network.eval().requires_grad_(False) for network in (vae, text))
    return SourceModel(
        f"random {size}", unet, encoder, vae, text, tokenizer, scheduler, GenerationConfig()
    )


def attach_random_control(source: SourceModel) -> SourceModel:
    """Add random box layers to real weights, because they are part of the timed step."""
    if source.box_encoder is not None:
        return source
    encoder, modules = attach_control(source.unet, ControlConfig())
    for module in modules.values():
        randomize(module)
    return replace(source, name=f"{source.name} with random box layers", box_encoder=encoder)
