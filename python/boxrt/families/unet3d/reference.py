"""diffusers' forward pass, which every other backend is tested against."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from diffusers import Transformer2DModel
from torch import Tensor, nn

from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.sampling.runner import Denoiser, StepParameters
from boxrt_kernels.regions import Regions, compute_region_bias


class ReferenceBackend:
    name = "reference"

    def __init__(self, unet: nn.Module) -> None:
        self._unet = unet

    def prepare(self, conditioning: Conditioning, steps: StepParameters) -> Denoiser:
        timesteps = steps.timesteps.to(conditioning.text.device)
        adapter_strengths, boosts = steps.get_strengths("adapter"), steps.get_strengths("phrase")

        def denoise(latents: Tensor, step: int) -> Tensor:
            current = (
                conditioning if adapter_strengths[step] else conditioning._replace(box_tokens=None)
            )
            with _apply_region_bias(self._unet, conditioning.regions, boosts[step]):
                return reference_step(self._unet, latents, timesteps[step], current)

        return denoise


def reference_step(
    unet: Any, latents: Tensor, timestep: Tensor, conditioning: Conditioning
) -> Tensor:
    text, tokens, _, image = conditioning

    def repeat_for_branches(x: Tensor) -> Tensor:
        return torch.cat([x.to(text.dtype)] * (len(text) // len(x)))

    model_kwargs: dict[str, Any] = {}
    if tokens is not None:
        model_kwargs["cross_attention_kwargs"] = {"gligen": {"objs": tokens.flatten(0, 1)}}
    if image is not None:
        model_kwargs["image_latents"] = repeat_for_branches(image.image_latents)
        model_kwargs["image_embeddings"] = image.image_embeddings
        model_kwargs["fps"] = image.fps.expand(len(text))
    prediction: Tensor = unet(
        repeat_for_branches(latents),
        timestep,
        encoder_hidden_states=text,
        return_dict=False,
        **model_kwargs,
    )[0]
    return prediction.float()


@contextmanager
def _apply_region_bias(unet: nn.Module, regions: Regions | None, boost: Tensor) -> Iterator[None]:
    """The 3D U-Nets pass no mask to their text attention, so a hook adds one to each block."""

    def add_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        assert regions is not None
        (images,), key_count = args, kwargs["encoder_hidden_states"].shape[1]
        bias = compute_region_bias(regions, boost, images.shape[2], images.shape[3], key_count)
        return args, kwargs | {"encoder_attention_mask": bias.flatten(0, 1).to(images.dtype)}

    with ExitStack() as hooks:
        for block in unet.modules() if regions else ():
            if isinstance(block, Transformer2DModel):
                hooks.enter_context(block.register_forward_pre_hook(add_mask, with_kwargs=True))
        yield
