"""The forward pass. Every backend but the reference runs this one function."""

from dataclasses import dataclass

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor
from torch.nn import functional

from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.families.unet3d.engine.blocks import (
    Resnet,
    SpatialTransformer,
    StepConditioning,
    TemporalConvs,
    TemporalTransformer,
    repeat_for_branches,
)
from boxrt.families.unet3d.engine.image import ImageLayers
from boxrt_kernels import ops
from boxrt_kernels.layers import Conv, GroupNorm, Linear
from boxrt_kernels.op import Runner


@dataclass(frozen=True, eq=False)
class Stage:
    resnet: Resnet
    temporal_convs: TemporalConvs
    transformers: tuple[SpatialTransformer, TemporalTransformer] | None


@dataclass(frozen=True, eq=False)
class Level:
    stages: tuple[Stage, ...]
    resample: Conv | None


@dataclass(frozen=True, eq=False)
class Engine:
    time_layers: tuple[Linear, Linear, Linear]  # the last yields every resnet's bias
    conv_in: Conv
    transformer_in: TemporalTransformer
    down: tuple[Level, ...]
    middle: Level
    up: tuple[Level, ...]
    norm_out: GroupNorm
    conv_out: Conv
    image_layers: ImageLayers | None

    @property
    def stages(self) -> list[Stage]:
        return [stage for level in (*self.down, self.middle, *self.up) for stage in level.stages]

    @property
    def spatial_transformers(self) -> list[SpatialTransformer]:
        return [stage.transformers[0] for stage in self.stages if stage.transformers]

    def embed_timesteps(self, timesteps: Tensor, fps: Tensor | None = None) -> Tensor:
        """Return one row per step: the concatenated time biases of all resnets."""
        first, second, last = self.time_layers

        def embed_sinusoidal(values: Tensor) -> Tensor:
            width = first.weight.shape[1]
            features: Tensor = get_timestep_embedding(
                values, width, flip_sin_to_cos=True, downscale_freq_shift=0
            )
            return features.to(first.weight)

        terms = ops.linear.run_torch(
            functional.silu(ops.linear.run_torch(embed_sinusoidal(timesteps), first)), second
        )
        if self.image_layers is not None and fps is not None:
            terms = terms + self.image_layers.fps_embedding(embed_sinusoidal(fps))
        return ops.linear.run_torch(functional.silu(terms), last)

    def encode_conditioning(self, conditioning: Conditioning) -> StepConditioning:
        (text, tokens, regions, image), channels = conditioning, None
        if self.image_layers is not None and image is not None:
            text = self.image_layers.append_tokens(text, image)
            channels = self.image_layers.compute_channels(image)
        blocks = self.spatial_transformers
        box_layers = [block.boxes for block in blocks if block.boxes]
        return StepConditioning(
            tuple(block.text.project_keys(text) for block in blocks),
            () if tokens is None else tuple(layer.project_keys(tokens) for layer in box_layers),
            regions,
            channels,
        )

    def step(
        self, run: Runner, latents: Tensor, time_embedding: Tensor, conditioning: StepConditioning
    ) -> Tensor:
        """[batch, channels, frames, h, w] to the prediction of each guidance branch."""
        widths = [len(stage.resnet.conv1.bias) for stage in self.stages]
        time = dict(zip(self.stages, time_embedding.split(widths), strict=True))
        block_indices = {block: index for index, block in enumerate(self.spatial_transformers)}

        def run_stage(stage: Stage, x: Tensor, skip: Tensor | None = None) -> Tensor:
            x = stage.temporal_convs(run, stage.resnet(run, x, time[stage], skip))
            if stage.transformers is None:
                return x
            spatial, temporal = stage.transformers
            return temporal(run, spatial(run, x, conditioning, block_indices[spatial]))

        x = latents.to(time_embedding.dtype).permute(0, 2, 3, 4, 1)
        x = (
            x if conditioning.image is None else torch.cat([x, conditioning.image], -1)
        ).contiguous()
        x = self.transformer_in(run, run(ops.conv, x, self.conv_in))
        skips = [x]
        for level in self.down:
            for stage in level.stages:
                skips.append(x := run_stage(stage, x))
            if level.resample is not None:
                skips.append(x := run(ops.conv, x, level.resample))
        for stage in self.middle.stages:
            x = run_stage(stage, x)
        for level in self.up:
            for stage in level.stages:
                x = run_stage(stage, x, repeat_for_branches(skips.pop(), x.shape[0]))
            if level.resample is not None:
                height, width = skips[-1].shape[2:4]
                x = run(ops.upsample_conv, x, level.resample, (height, width))
        return run(ops.norm_conv, x, self.norm_out, self.conv_out).permute(0, 4, 1, 2, 3)
