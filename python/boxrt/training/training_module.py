"""Wraps a source model for training, and computes the denoising loss."""

from functools import partial

import torch
from diffusers import Transformer2DModel, TransformerTemporalModel
from diffusers.models.resnet import ResnetBlock2D, TemporalConvLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from boxrt.families.unet3d.boximator import BoxEncoder, BoxLayer
from boxrt.families.unet3d.conditioning import ConditioningInputs
from boxrt.families.unet3d.reference import reference_step
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.training.examples import TrainingExample

_CHECKPOINTED_LAYERS = (
    ResnetBlock2D,
    TemporalConvLayer,
    Transformer2DModel,
    TransformerTemporalModel,
)


class TrainingModule(nn.Module):
    """Holds the U-Net and box encoder, under the parameter names that saved modules use.

    Both stay in eval mode, because the U-Net's dropout would make steps non-deterministic.
    """

    def __init__(self, source: SourceModel, *, unfreeze_base: bool) -> None:
        super().__init__()
        assert isinstance(source.box_encoder, BoxEncoder)
        self.source, self.unet, self.box_encoder = source, source.unet, source.box_encoder
        self.eval()
        control_weights = self.get_control_weights()
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(unfreeze_base or name in control_weights)

    def get_control_weights(self) -> dict[str, Tensor]:
        return {
            key: weight
            for name, module in self.named_modules()
            if isinstance(module, BoxEncoder | BoxLayer)
            for key, weight in module.state_dict(prefix=f"{name}.").items()
        }

    def get_base_weights(self) -> dict[str, Tensor]:
        control_weights = self.get_control_weights()
        return {
            key: weight
            for key, weight in self.unet.state_dict().items()
            if f"unet.{key}" not in control_weights
        }

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    def enable_gradient_checkpointing(self) -> None:
        """Wrap each layer directly, because diffusers' 3D U-Nets do not support checkpointing."""
        for layer in self.unet.modules():
            if isinstance(layer, _CHECKPOINTED_LAYERS):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, batch: TrainingExample) -> Tensor:
        """Return each example's mean squared error, excluding a conditioning first frame."""
        scheduler, noise, timesteps = self.source.scheduler, batch.noise, batch.timestep
        clean = self._encode_frames(batch.frames)
        noisy = scheduler.add_noise(clean, noise, timesteps)
        if self.source.preprocessor.keeps_first_frame_clean:
            noisy = torch.where(batch.first_frame_mask[:, None, :, None, None], clean, noisy)
        inputs = ConditioningInputs(batch.prompt_ids, boxes=batch.boxes, active=batch.active)
        prediction = reference_step(
            self.unet, noisy, timesteps, self.source.conditioning_encoder(inputs)
        )
        target = self._compute_target(clean, noise, timesteps)
        frame_losses = (prediction - target).square().mean((1, 3, 4))
        loss_mask = ~batch.first_frame_mask
        return torch.sum(frame_losses * loss_mask, 1) / loss_mask.sum(1)

    def _encode_frames(self, frames: Tensor) -> Tensor:
        """A batched `Vae.encode`, for uint8 [batch, frames, height, width, 3]."""
        vae = self.source.vae
        pixels = frames.flatten(0, 1).permute(0, 3, 1, 2).float() / 127.5 - 1
        latents: Tensor = vae.encode(pixels).latent_dist.mean.float() * vae.config.scaling_factor
        return latents.reshape(*frames.shape[:2], *latents.shape[1:]).transpose(1, 2)

    def _compute_target(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        scheduler = self.source.scheduler
        velocity: Tensor = scheduler.get_velocity(clean, noise, timesteps)
        targets = {"epsilon": noise, "v_prediction": velocity, "sample": clean}
        return targets[scheduler.config.prediction_type]
