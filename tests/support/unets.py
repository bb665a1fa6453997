"""Random U-Nets, and one step of each through the source model and through the engine."""

from copy import deepcopy
from dataclasses import dataclass, replace

import torch

from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.families.unet3d.engine import lower
from boxrt.families.unet3d.engine.backend import EngineBackend
from boxrt.families.unet3d.reference import ReferenceBackend
from boxrt.sampling.runner import StepParameters
from boxrt_kernels.op import run_torch_op
from random_model import create_random_unet
from support.operands import moved, regions

CONTROL = ControlConfig(token_dim=24, hidden_dim=16)
# The box layers are disabled in the last step.
STEP_PARAMETERS = StepParameters(
    torch.tensor([981, 501, 21], device="cpu"),
    {
        "adapter": torch.tensor([1.0, 1.0, 0.0], device="cpu"),
        "phrase": torch.tensor([10.0, 4.0, 0.0], device="cpu"),
    },
)
SMALL_CONFIG = {"layers_per_block": 1, "cross_attention_dim": 20, "norm_num_groups": 4}
# ModelScope's four levels, at widths that are no multiples of 64.
FOUR_LEVELS = SMALL_CONFIG | {"block_out_channels": (16, 48, 80, 80), "attention_head_dim": 16}
TWO_LEVELS = SMALL_CONFIG | {
    "block_out_channels": (16, 32),
    "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
    "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
    "attention_head_dim": 16,
    "norm_num_groups": 2,
}


@dataclass(frozen=True)
class StepCase:
    unet: torch.nn.Module
    latents: torch.Tensor
    conditioning: Conditioning

    @classmethod
    def create_random(
        cls, config, size, *, batch_size=1, branches=2, control=CONTROL, token_count=7
    ):
        unet, _ = create_random_unet(control, **config)
        return cls(unet, None, None).with_inputs(size, batch_size, branches, control, token_count)

    def with_inputs(self, size, batch_size=1, branches=2, control=CONTROL, token_count=7):
        rows = branches * batch_size
        text = torch.randn(rows, token_count, self.unet.config.cross_attention_dim)
        tokens = control and torch.randn(rows, size[0], control.slots, control.token_dim)
        return replace(
            self, latents=torch.randn(batch_size, 4, *size), conditioning=Conditioning(text, tokens)
        )

    def with_regions(self):
        rows, token_count, _ = self.conditioning.text.shape
        random_regions = regions(rows, self.latents.shape[2], token_count)
        return replace(self, conditioning=self.conditioning._replace(regions=random_regions))

    def to(self, device="cpu", dtype=torch.float32):
        unet = torch.nn.Module.to(deepcopy(self.unet), device, dtype)
        return StepCase(unet, self.latents.to(device), moved(self.conditioning, dtype, device))

    def lower_unet(self):
        return lower(self.unet, self.unet.device, self.unet.dtype)

    def run_backend(self, backend, step=1):
        return backend.prepare(self.conditioning, STEP_PARAMETERS)(self.latents, step)

    def run_reference(self, step=1):
        return self.run_backend(ReferenceBackend(self.unet), step)

    def run_engine(self, run=run_torch_op, step=1):
        return self.run_backend(EngineBackend.eager("test", self.lower_unet(), run), step)
