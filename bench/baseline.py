"""The baseline: diffusers' U-Net with box layers, optimized with torch.compile.

It uses one full graph, channels-last weights, fused QKV, an attention kernel that suits 16-token
sequences, cuDNN's autotuner (which the caller enables) and a CUDA graph around the step.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from boxrt.backends.cuda_graphs import CudaCapture, GraphedStep
from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.families.unet3d.engine import StepConditioning
from boxrt.families.unet3d.engine.backend import Step
from boxrt.families.unet3d.reference import reference_step
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.sampling.runner import Denoiser, StepParameters
from stage import wait_for_earlier_stages


class _ShortSequenceAttnProcessor(FusedAttnProcessor2_0):  # type: ignore[misc]
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Any:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


class CompiledBaseline:
    """Modifies `source` in place: both its U-Net and its VAE decoder are compiled."""

    name = "compiled"

    def __init__(self, source: SourceModel, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        compile_module = partial(
            torch.compile, backend=_compile_and_wait, fullgraph=True, dynamic=False
        )
        unet = compile_module(_optimize_unet(source.unet.to(device), on_gpu))
        decoder = source.vae.to(memory_format=torch.channels_last).decoder
        decoder.forward = compile_module(decoder.forward)

        def step(latents: Tensor, timestep: Tensor, encoded: StepConditioning) -> Tensor:
            conditioning = Conditioning(
                encoded.text[0], encoded.boxes[0] if encoded.boxes else None
            )
            return reference_step(unet, latents, timestep, conditioning)

        self._step: Step = GraphedStep(step, step, CudaCapture()) if on_gpu else step

    def prepare(self, conditioning: Conditioning, step_parameters: StepParameters) -> Denoiser:
        text, tokens = conditioning.text, conditioning.box_tokens
        timesteps, strengths = (
            step_parameters.timesteps.to(text.device),
            step_parameters.get_strengths("adapter"),
        )

        def denoise(latents: Tensor, step: int) -> Tensor:
            boxes = (tokens,) if tokens is not None and strengths[step] else ()
            return self._step(latents, timesteps[step].clone(), StepConditioning((text,), boxes))

        return denoise


def _compile_and_wait(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
    """The default backend. Inductor and cuDNN autotune in the first call, on an idle GPU."""
    compiled = torch._inductor.compile(graph, list(inputs))
    wait_for_earlier_stages()
    return compiled


def _optimize_unet(unet: Any, on_gpu: bool) -> Any:
    for name, module in list(unet.named_modules()):
        if isinstance(module, Attention):
            temporal = ".attentions." not in name
            module.is_cross_attention &= not temporal
            module.fuse_projections()
            module.set_processor(
                _ShortSequenceAttnProcessor() if temporal and on_gpu else FusedAttnProcessor2_0()
            )
        elif isinstance(module, nn.Conv2d | nn.Conv3d):
            layout = torch.channels_last if module.weight.ndim == 4 else torch.channels_last_3d
            module.weight.data = module.weight.contiguous(memory_format=layout)
    return unet.requires_grad_(False)
