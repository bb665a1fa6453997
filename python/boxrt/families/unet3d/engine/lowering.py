"""Builds the engine from the source U-Net. Every fold is exact algebra, done in fp32."""

from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from boxrt.errors import BackendError
from boxrt.families.unet3d.engine.blocks import (
    Attention,
    BoxAttention,
    FeedForward,
    Resnet,
    SpatialTransformer,
    TemporalConvs,
    TemporalTransformer,
    TextAttention,
)
from boxrt.families.unet3d.engine.image import ImageLayers
from boxrt.families.unet3d.engine.unet import Engine, Level, Stage
from boxrt_kernels.layers import Conv, GroupNorm, JointLinear, Linear, NormLinear

type Module = Any  # one of diffusers', whose children are not declared

_REQUIRED_CONFIG = {
    "act_fn": ("silu", "swish"),
    "downsample_padding": (1,),
    "mid_block_scale_factor": (1,),
}


def get_unsupported_reason(unet: Module) -> str | None:
    for setting, allowed in _REQUIRED_CONFIG.items():
        if unet.config.get(setting, allowed[0]) not in allowed:
            return f"the engine needs {setting}={allowed[0]!r}, not {unet.config[setting]!r}"
    return None


@torch.no_grad()
def lower(unet: Module, device: torch.device, dtype: torch.dtype) -> Engine:
    """Layers move to `device` one at a time, so it never also holds the source weights."""
    if reason := get_unsupported_reason(unet):
        raise BackendError(f"only the reference backend can run this model: {reason}")
    return Lowering(device, dtype).unet(unet)


@dataclass(frozen=True)
class Lowering:
    device: torch.device
    dtype: torch.dtype

    def unet(self, unet: Module) -> Engine:
        blocks = [*unet.down_blocks, unet.mid_block, *unet.up_blocks]
        resnets = [resnet for block in blocks for resnet in block.resnets]
        time_weight = torch.cat([resnet.time_emb_proj.weight for resnet in resnets])
        time_bias = torch.cat(
            [self.to_float32(r.time_emb_proj.bias) + self.to_float32(r.conv1.bias) for r in resnets]
        )
        return Engine(
            time_layers=(
                self.linear(unet.time_embedding.linear_1),
                self.linear(unet.time_embedding.linear_2),
                Linear(self.to_engine_dtype(time_weight), self.to_engine_dtype(time_bias)),
            ),
            conv_in=self.conv(unet.conv_in),
            transformer_in=self.temporal_transformer(unet.transformer_in),
            down=tuple(self.level(block, block.downsamplers) for block in unet.down_blocks),
            middle=self.level(unet.mid_block),
            up=tuple(
                self.level(block, block.upsamplers, input_width=previous.resnets[-1].out_channels)
                for previous, block in zip(
                    [unet.mid_block, *unet.up_blocks], unet.up_blocks, strict=False
                )
            ),
            norm_out=self.group_norm(unet.conv_norm_out),
            conv_out=self.conv(unet.conv_out),
            image_layers=self.image_layers(unet) if hasattr(unet, "fps_embedding") else None,
        )

    def image_layers(self, unet: Module) -> ImageLayers:
        layers = (deepcopy(getattr(unet, field.name)) for field in fields(ImageLayers))
        return ImageLayers(*(layer.to(self.device, self.dtype) for layer in layers))

    def level(
        self, block: Module, resamplers: Module = None, input_width: int | None = None
    ) -> Level:
        """In an up block, each resnet's input is the previous output concatenated with a skip."""
        stages, hidden_width = [], input_width
        for index, resnet in enumerate(block.resnets):
            transformers = None
            if index < len(getattr(block, "attentions", ())):
                transformers = (
                    self.spatial_transformer(block.attentions[index]),
                    self.temporal_transformer(block.temp_attentions[index]),
                )
            temporal_convs = self.temporal_convs(block.temp_convs[index])
            stages.append(Stage(self.resnet(resnet, hidden_width), temporal_convs, transformers))
            hidden_width = hidden_width and resnet.out_channels
        return Level(tuple(stages), self.conv(resamplers[0].conv) if resamplers else None)

    def resnet(self, resnet: Module, hidden_width: int | None) -> Resnet:
        """`hidden_width` is the index of the first skip channel, if the input has any."""
        shortcut = None
        if (layer := resnet.conv_shortcut) is not None:
            parts = layer.weight.flatten(1).tensor_split(
                [hidden_width] if hidden_width else [], dim=1
            )
            shortcut = JointLinear(
                tuple(map(self.to_engine_dtype, parts)), self.to_engine_dtype(layer.bias)
            )
        return Resnet(
            self.group_norm(resnet.norm1),
            self.conv(resnet.conv1),
            self.group_norm(resnet.norm2),
            self.conv(resnet.conv2),
            shortcut,
        )

    def temporal_convs(self, layer: Module) -> TemporalConvs:
        stages = layer.conv1, layer.conv2, layer.conv3, layer.conv4
        return TemporalConvs(
            tuple(
                (self.group_norm(stage[0], over_frames=True), self.conv(stage[-1]))
                for stage in stages
            )
        )

    def spatial_transformer(self, model: Module) -> SpatialTransformer:
        (block,) = model.transformer_blocks
        text = block.attn2
        text_weight = self.to_engine_dtype(torch.cat([text.to_k.weight, text.to_v.weight]))
        return SpatialTransformer(
            norm=self.group_norm(model.norm),
            project_in=self.linear(model.proj_in),
            self_attention=self.self_attention(block.norm1, block.attn1),
            boxes=self.box_attention(block.fuser) if hasattr(block, "fuser") else None,
            text=TextAttention(
                project=self.norm_linear(block.norm2, text.to_q.weight),
                out=self.linear(text.to_out[0]),
                embed=Linear(text_weight, text_weight.new_zeros(len(text_weight))),
            ),
            feed_forward=self.feed_forward(block, model.proj_out),
            head_size=block.attention_head_dim,
        )

    def temporal_transformer(self, model: Module) -> TemporalTransformer:
        (block,) = model.transformer_blocks
        return TemporalTransformer(
            norm=self.group_norm(model.norm, over_frames=True),
            project_in=self.linear(model.proj_in),
            attentions=(
                self.self_attention(block.norm1, block.attn1),
                self.self_attention(block.norm2, block.attn2),
            ),
            feed_forward=self.feed_forward(block, model.proj_out),
            head_size=block.attention_head_dim,
        )

    def self_attention(
        self, norm: Module, attention: Module, gate: Tensor | float = 1
    ) -> Attention:
        qkv = torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight])
        return Attention(self.norm_linear(norm, qkv), self.linear(attention.to_out[0], gate))

    def box_attention(self, layer: Module) -> BoxAttention:
        attention = self.self_attention(
            layer.norm1, layer.attn, self.to_float32(layer.alpha_attn).tanh()
        )
        feed_forward = None
        if hasattr(layer, "ff"):
            expand, contract = layer.ff.net[0].proj, layer.ff.net[2]
            feed_forward = (
                self.norm_linear(layer.norm2, expand.weight, expand.bias),
                self.linear(contract, self.to_float32(layer.alpha_dense).tanh()),
            )
        return BoxAttention(
            attention.project, attention.out, self.linear(layer.linear), feed_forward
        )

    def feed_forward(self, block: Module, project_out: Module) -> FeedForward:
        """P(h + Dg) = Ph + (PD)g, where g is the gated expansion of h."""
        expand, contract = block.ff.net[0].proj, block.ff.net[2]
        project = self.to_float32(project_out.weight).flatten(1)
        weights = (
            self.to_engine_dtype(project),
            self.to_engine_dtype(project @ self.to_float32(contract.weight)),
        )
        bias = project @ self.to_float32(contract.bias) + self.to_float32(project_out.bias)
        return FeedForward(
            self.norm_linear(block.norm3, expand.weight, expand.bias),
            JointLinear(weights, self.to_engine_dtype(bias)),
        )

    def norm_linear(self, norm: Module, weight: Tensor, bias: Tensor | None = None) -> NormLinear:
        weight = self.to_float32(weight)
        shift = weight @ self.to_float32(norm.bias) + (0 if bias is None else self.to_float32(bias))
        return NormLinear(
            self.to_engine_dtype(weight * self.to_float32(norm.weight)),
            self.to_engine_dtype(shift),
            norm.eps,
        )

    def linear(self, layer: Module, gain: Tensor | float = 1) -> Linear:
        """From a linear layer or a 1x1 convolution."""
        weight, bias = self.to_float32(layer.weight).flatten(1), self.to_float32(layer.bias)
        return Linear(self.to_engine_dtype(weight * gain), self.to_engine_dtype(bias * gain))

    def conv(self, layer: Module) -> Conv:
        """From a 3x3 convolution, or a 3x1x1 one along time."""
        weight = layer.weight.to(self.device).flatten(3).permute(0, 2, 3, 1)
        return Conv(self.to_engine_dtype(weight), self.to_engine_dtype(layer.bias), layer.stride[0])

    def group_norm(self, norm: Module, *, over_frames: bool = False) -> GroupNorm:
        weight, bias = self.to_engine_dtype(norm.weight), self.to_engine_dtype(norm.bias)
        return GroupNorm(weight, bias, norm.num_groups, norm.eps, over_frames)

    def to_float32(self, tensor: Tensor) -> Tensor:
        """Always a copy: matmul rounding depends on alignment, which varies in a mapped file."""
        return tensor.to(self.device, torch.float32, copy=True)

    def to_engine_dtype(self, tensor: Tensor) -> Tensor:
        """Always a copy: a view would keep the whole checkpoint's mapping alive."""
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
