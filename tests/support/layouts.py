"""Small random models in the public layouts, built and saved with diffusers' classes."""

import json
import re
import shutil
from copy import deepcopy
from types import SimpleNamespace

import peft
import torch
from diffusers import DDIMScheduler, I2VGenXLUNet, Transformer2DModel, TransformerTemporalModel
from diffusers.models.attention import GatedSelfAttentionDense
from diffusers.models.embeddings import GLIGENTextBoundingboxProjection
from safetensors.torch import save_file
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModelWithProjection

from boxrt import Track
from boxrt.families.unet3d.boximator import attach_control
from boxrt.hub.registry import BUNDLED
from random_model import create_random_unet, random_model, randomize
from support.unets import CONTROL, TWO_LEVELS

PROMPT = "a red ball and a blue block"
TRACKS = [
    Track({0: (0.1, 0.2, 0.4, 0.6), -1: (0.5, 0.1, 0.9, 0.5)}, phrase="a red ball"),
    Track({0: (-0.4, 0.5, 0.0, 0.9), -1: (0.2, 0.5, 0.6, 0.9)}, phrase="a blue block"),  # enters
]
SMALL_VIDEO = {"width": 24, "height": 16, "num_frames": 3, "num_inference_steps": 5}
UNET = TWO_LEVELS | {"cross_attention_dim": 64}
# MCM's: every linear layer and 2D convolution but those at the two ends.
LORA_TARGETS = (
    "to_q to_k to_v to_out.0 proj_in proj_out ff.net.0.proj ff.net.2 conv1 conv2 conv_shortcut "
    "downsamplers.0.conv upsamplers.0.conv time_emb_proj"
)


class _IdentityFuser(torch.nn.Module):
    def forward(self, tokens, objects):
        return tokens


def add_lvd(unet):
    """Add the layers that the LVD authors' U-Net has and diffusers' lacks."""
    width = unet.config.cross_attention_dim
    for model in list(unet.modules()):
        if isinstance(model, TransformerTemporalModel):
            model.transformer_blocks[0].fuser = _IdentityFuser()
        elif isinstance(model, Transformer2DModel):
            block = model.transformer_blocks[0]
            heads = block.num_attention_heads, block.attention_head_dim
            block.fuser = GatedSelfAttentionDense(block.dim, width, *heads)
    unet.position_net = GLIGENTextBoundingboxProjection(width, width)
    for null in (unet.position_net.null_positive_feature, unet.position_net.null_position_feature):
        torch.nn.init.normal_(null)
    return unet


def save_plain(directory):
    return _save_pipeline(directory, unet=create_random_unet(None, **UNET)[0])


def save_shallow_shapes(directory):
    """The bundled model, with a random U-Net that has every block type in half as many stages."""
    shutil.copytree(BUNDLED["shapes"], directory)
    config = UNET | {"layers_per_block": 0, "block_out_channels": (32, 32)}
    unet, _ = create_random_unet(None, **config, in_channels=8, out_channels=8)
    unet.save_pretrained(directory / "unet")
    save_control(unet, directory / "boximator", gain=3)  # or boxes barely affect the video
    return directory


def save_lvd(directory, **save_options):
    unet = add_lvd(create_random_unet(None, **UNET)[0])
    unet.register_to_config(attention_type="gated")
    randomize(unet)
    return _save_pipeline(directory, save_options, unet=unet)


def save_i2vgen(directory):
    unet = I2VGenXLUNet(**UNET)
    randomize(unet)
    for name, weight in unet.named_parameters():
        if name.startswith(("image_latents_proj", "image_latents_context")) and weight.ndim > 1:
            weight.mul_(6)  # otherwise the image barely affects the output
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = CLIPVisionConfig(
        **sizes, num_hidden_layers=1, image_size=16, patch_size=8, projection_dim=64
    )
    return _save_pipeline(
        directory,
        unet=unet,
        image_encoder=CLIPVisionModelWithProjection(vision).eval(),
        feature_extractor=CLIPImageProcessor(crop_size=16),
        scheduler=DDIMScheduler(
            beta_schedule="squaredcos_cap_v2",
            prediction_type="v_prediction",
            rescale_betas_zero_snr=True,
            clip_sample=False,
            steps_offset=1,
        ),
    )


def save_control(unet, directory, gain=1):
    """A random Boximator module that fits `unet`."""
    tensors = {}
    for name, module in attach_control(deepcopy(unet), CONTROL)[1].items():
        randomize(module)
        tensors |= {f"{name}.{key}": x for key, x in module.state_dict().items()}
    for key, x in tensors.items():
        if re.search(r"(mlp|to_v|to_out).*weight", key):
            x.mul_(gain)
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(CONTROL.model_dump_json())
    return directory


def save_lora(unet, directory, **config):
    names = (name for name, _ in unet.named_modules() if "temp_convs" not in name)
    targets = [name for name in names if name.endswith(tuple(LORA_TARGETS.split()))]
    settings = {"r": 2, "lora_alpha": 1, "target_modules": targets, "init_lora_weights": False}
    wrapped = peft.get_peft_model(deepcopy(unet), peft.LoraConfig(**settings | config))
    for name, weight in wrapped.named_parameters():
        if "lora_B" in name:
            weight.data += 0.1 * torch.randn_like(weight)  # as training would
    wrapped.save_pretrained(directory)
    return wrapped.eval()


def _save_pipeline(directory, save_options=None, **overrides):
    base_model = random_model("small", with_control=False)
    names = "vae", "text_encoder", "tokenizer", "scheduler"
    components, index = {name: getattr(base_model, name) for name in names} | overrides, {}
    for name, component in components.items():
        component.save_pretrained(
            directory / name, **(save_options or {}) if name == "unet" else {}
        )
        index[name] = [type(component).__module__.partition(".")[0], type(component).__name__]
    (directory / "model_index.json").write_text(json.dumps(index))
    return SimpleNamespace(directory=directory, components=components, **components)
