"""Writes shapes_oracle.npz: two videos from the `shapes` weights, sampled without boxrt.

Usage: python tests/data/generate_shapes_oracle.py

Keep it independent of boxrt, or the test that reads its output would compare boxrt with itself.
"""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet3DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention
from safetensors.torch import load_file
from torch import nn
from transformers import CLIPTextModel, CLIPTokenizer

DATA_DIRECTORY = Path(__file__).resolve().parent
MODEL_DIRECTORY = next(DATA_DIRECTORY.parents[1].glob("python/**/shapes/model_index.json")).parent

PROMPT = "a red ball and a blue block on a white background"
START_BOXES = torch.tensor([[0.05, 0.05, 0.35, 0.35], [0.6, 0.65, 0.9, 0.95]])
END_BOXES = torch.tensor([[0.6, 0.05, 0.95, 0.4], [0.1, 0.6, 0.4, 0.9]])
OBJECT_IDS = torch.tensor([[0.9, 0.2, 0.1], [0.1, 0.4, 0.8]])
NOISE_SEED, NUM_INFERENCE_STEPS, GUIDANCE_SCALE, SOFT_BOX_MARGIN = 5, 12, 2, 1 / 9
NUM_FRAMES, IMAGE_SIZE = 16, 64
SLOT_COUNT, TOKEN_DIM, HIDDEN_DIM, FREQUENCY_COUNT = 8, 128, 512, 8


class BoxEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(8 * 2 * FREQUENCY_COUNT, HIDDEN_DIM)]
        for output_dim in HIDDEN_DIM, HIDDEN_DIM, TOKEN_DIM:
            layers += [nn.SiLU(), nn.Linear(HIDDEN_DIM, output_dim)]
        self.mlp = nn.Sequential(*layers)
        self.null = nn.Parameter(torch.empty(TOKEN_DIM))

    def forward(self, boxes):
        """[frames, objects, 8] to [2 x frames, slots, token_dim], the negative branch first."""
        angles = boxes.unsqueeze(-1) * torch.logspace(0, 1, FREQUENCY_COUNT + 1, base=100)[:-1]
        features = torch.stack([angles.cos(), angles.sin()], dim=-2).flatten(2)
        tokens = self.null.repeat(2 * NUM_FRAMES, SLOT_COUNT, 1)
        tokens[NUM_FRAMES:, : boxes.shape[1]] = self.mlp(features)
        return tokens


class GatedBoxAttention(nn.Module):
    def __init__(self, channels, head_dim):
        super().__init__()
        self.linear = nn.Linear(TOKEN_DIM, channels)
        self.norm1 = nn.LayerNorm(channels)
        self.attn = Attention(channels, heads=channels // head_dim, dim_head=head_dim)
        self.alpha_attn = nn.Parameter(torch.empty(()))

    def forward(self, hidden_states, box_tokens):
        queries, box_states = self.norm1(hidden_states), self.norm1(self.linear(box_tokens))
        attended = self.attn(queries, torch.cat([queries, box_states], dim=1))
        return hidden_states + torch.tanh(self.alpha_attn) * attended


class IdentityFuser(nn.Module):
    """For the temporal blocks, since diffusers calls `fuser` in every transformer block."""

    def forward(self, hidden_states, box_tokens):
        return hidden_states


class ReferencePipeline(nn.Module):
    def __init__(self, directory):
        super().__init__()
        self.tokenizer = CLIPTokenizer.from_pretrained(directory / "tokenizer")
        self.scheduler = DDIMScheduler.from_pretrained(directory / "scheduler")
        self.text_encoder = CLIPTextModel.from_pretrained(directory / "text_encoder")
        self.vae = AutoencoderKL.from_pretrained(directory / "vae")
        self.unet = UNet3DConditionModel.from_pretrained(directory / "unet")
        base_weights = self.state_dict()
        self.box_encoder = BoxEncoder()
        for name, block in list(self.unet.named_modules()):
            if isinstance(block, BasicTransformerBlock):
                block.fuser = (
                    GatedBoxAttention(block.dim, block.attention_head_dim)
                    if ".attentions." in name
                    else IdentityFuser()
                )
        self.load_state_dict(base_weights | load_file(directory / "boximator/model.safetensors"))
        self.float().eval()

    @torch.no_grad()
    def forward(self, boxes, first_frame=None):
        """Takes and returns uint8 images, as [height, width, 3] and [frames, height, width, 3]."""
        tokens = self.tokenizer(["", PROMPT], padding="max_length", return_tensors="pt")
        text_states = self.text_encoder(tokens.input_ids).last_hidden_state
        attention_kwargs = {"gligen": {"objs": self.box_encoder(boxes)}}
        rng = np.random.default_rng(NOISE_SEED)
        latents = torch.from_numpy(rng.standard_normal((1, 8, NUM_FRAMES, 8, 8), dtype=np.float32))
        if first_frame is not None:
            latents[:, :, 0] = first_latent = self.encode_image(first_frame)

        self.scheduler.set_timesteps(NUM_INFERENCE_STEPS)
        for timestep in self.scheduler.timesteps:
            negative, positive = self.unet(
                torch.cat([latents] * 2),
                timestep,
                text_states,
                cross_attention_kwargs=attention_kwargs,
            ).sample.chunk(2)
            prediction = negative + GUIDANCE_SCALE * (positive - negative)
            latents = self.scheduler.step(prediction, timestep, latents).prev_sample
            if first_frame is not None:
                latents[:, :, 0] = first_latent
        return self.decode_latents(latents)

    def encode_image(self, image):
        pixels = torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1
        return self.vae.encode(pixels).latent_dist.mean * self.vae.config.scaling_factor

    def decode_latents(self, latents):
        pixels = self.vae.decode(latents[0].transpose(0, 1) / self.vae.config.scaling_factor).sample
        return quantize_pixels(pixels.permute(0, 2, 3, 1) / 2 + 0.5)


def quantize_pixels(pixels):
    return (255 * pixels.clamp(0, 1)).round().to(torch.uint8).numpy()


def interpolate_boxes():
    """[frames, objects, (x0, y0, x1, y1, r, g, b, hard)]: hard on the first and last frames."""
    corners = START_BOXES.lerp(END_BOXES, torch.linspace(0, 1, NUM_FRAMES).view(-1, 1, 1))
    corners[1:-1] += SOFT_BOX_MARGIN * torch.tensor([-1, -1, 1, 1])
    hard = torch.ones(NUM_FRAMES, len(OBJECT_IDS), 1)
    hard[1:-1] = 0
    return torch.cat([corners.clamp(0, 1), OBJECT_IDS.expand(NUM_FRAMES, -1, -1), hard], dim=-1)


def render_first_frame():
    """A ball and a block in START_BOXES, antialiased and colored like the training data."""
    axis = (torch.arange(IMAGE_SIZE) + 0.5) / IMAGE_SIZE
    positions = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1)
    image = (0.9 + 0.1 * (0.5 - positions[..., 1:])).expand(-1, -1, 3)
    colors = torch.tensor([[0.92, 0.15, 0.15], [0.15, 0.3, 0.95]])
    # The unit ball of the 2-norm is a disc, and that of the maximum norm is a square.
    for box, color, norm_order in zip(START_BOXES, colors, (2, torch.inf), strict=True):
        center, radius = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
        distance = ((positions - center) / radius).norm(norm_order, dim=-1, keepdim=True)
        coverage = 0.5 + (1 - distance) * radius.mean() * IMAGE_SIZE
        image = image.lerp(color, coverage.clamp(0, 1))
    return quantize_pixels(image)


def generate_arrays():
    pipeline = ReferencePipeline(MODEL_DIRECTORY)
    boxes, first_frame = interpolate_boxes(), render_first_frame()
    return {
        "first_frame": first_frame,
        "boxes": pipeline(boxes),
        "boxes_and_first_frame": pipeline(boxes, first_frame),
    }


if __name__ == "__main__":
    np.savez_compressed(DATA_DIRECTORY / "shapes_oracle.npz", **generate_arrays())
