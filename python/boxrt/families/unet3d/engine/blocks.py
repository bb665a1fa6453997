"""The U-Net's blocks. Every activation is [batch, frames, height, width, channels]."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from boxrt_kernels import ops
from boxrt_kernels.layers import Conv, GroupNorm, JointLinear, Linear, NormLinear
from boxrt_kernels.op import Runner
from boxrt_kernels.regions import Regions


class StepConditioning(NamedTuple):
    """A step's request-dependent inputs. The last two change between steps."""

    # Keys and values for each spatial transformer. If `boxes` is empty, box layers are skipped.
    text: tuple[Tensor, ...]  # [branches x batch, tokens, 2 x width]
    boxes: tuple[Tensor, ...] = ()  # [branches x batch, frames, slots, 2 x width]
    regions: Regions | None = None
    image: Tensor | None = None  # concatenated to the latents: [batch, frames, h, w, channels]
    boost: Tensor | None = None  # a scalar, for the regions
    box_gate: Tensor | None = None  # a bool, for a bundle, whose one graph cannot skip a layer


def repeat_for_branches(x: Tensor, batch_size: int) -> Tensor:
    """Repeat `x` for each guidance branch. The branches share one copy until they differ."""
    return x if x.shape[0] == batch_size else x.repeat(batch_size // x.shape[0], 1, 1, 1, 1)


@dataclass(frozen=True, eq=False)
class Resnet:
    norm1: GroupNorm
    conv1: Conv  # its bias changes with the timestep
    norm2: GroupNorm
    conv2: Conv
    shortcut: JointLinear | None

    def __call__(self, run: Runner, x: Tensor, time_bias: Tensor, skip: Tensor | None) -> Tensor:
        h = run(ops.norm_conv, x, self.norm1, replace(self.conv1, bias=time_bias), skip=skip)
        if self.shortcut is not None:
            x = run(ops.joint_linear, (x,) if skip is None else (x, skip), self.shortcut)
        return run(ops.norm_conv, h, self.norm2, self.conv2, residual=x)


@dataclass(frozen=True, eq=False)
class TemporalConvs:
    layers: tuple[tuple[GroupNorm, Conv], ...]

    def __call__(self, run: Runner, x: Tensor) -> Tensor:
        h = x
        for norm, conv in self.layers[:-1]:
            h = run(ops.norm_conv, h, norm, conv)
        norm, conv = self.layers[-1]
        return run(ops.norm_conv, h, norm, conv, residual=x)


@dataclass(frozen=True, eq=False)
class Attention:
    project: NormLinear  # to queries, keys and values; to queries alone if the keys are text
    out: Linear


@dataclass(frozen=True, eq=False)
class FeedForward:
    """The end of a transformer: its feed-forward layer, and the projection out of the block."""

    expand: NormLinear
    out: JointLinear  # over the hidden states and their expansion, fusing two matmuls

    def __call__(self, run: Runner, h: Tensor, residual: Tensor) -> Tensor:
        return run(ops.joint_linear, (h, run(ops.norm_geglu, h, self.expand)), self.out, residual)


@dataclass(frozen=True, eq=False)
class TemporalTransformer:
    norm: GroupNorm
    project_in: Linear
    attentions: tuple[Attention, ...]
    feed_forward: FeedForward
    head_size: int

    def __call__(self, run: Runner, x: Tensor) -> Tensor:
        h = run(ops.group_norm_linear, x, self.norm, self.project_in)
        for attention in self.attentions:
            attended = run(ops.temporal_attention, h, attention.project, self.head_size)
            h = run(ops.linear, attended, attention.out, h)
        return self.feed_forward(run, h, x)


@dataclass(frozen=True, eq=False)
class BoxAttention(Attention):
    """The gates are folded into `out` and into the second layer of `feed_forward`."""

    embed: Linear
    feed_forward: tuple[NormLinear, Linear] | None  # LVD's

    def project_keys(self, box_tokens: Tensor) -> Tensor:
        """Box tokens use the visual tokens' projection, without its query rows."""
        width = len(self.embed.bias)
        project = NormLinear(
            self.project.weight[width:], self.project.bias[width:], self.project.eps
        )
        return ops.norm_linear.run_torch(ops.linear.run_torch(box_tokens, self.embed), project)


@dataclass(frozen=True, eq=False)
class TextAttention(Attention):
    embed: Linear

    def project_keys(self, text: Tensor) -> Tensor:
        return ops.linear.run_torch(text, self.embed)


@dataclass(frozen=True, eq=False)
class SpatialTransformer:
    norm: GroupNorm
    project_in: Linear
    self_attention: Attention
    boxes: BoxAttention | None
    text: TextAttention
    feed_forward: FeedForward
    head_size: int

    def __call__(
        self, run: Runner, x: Tensor, conditioning: StepConditioning, index: int
    ) -> Tensor:
        """`index` is this block's position in `conditioning`."""
        text, batch_size = conditioning.text[index], conditioning.text[index].shape[0]
        h = run(ops.group_norm_linear, x, self.norm, self.project_in)
        qkv = run(ops.norm_linear, h, self.self_attention.project)
        h = run(
            ops.linear,
            run(ops.box_attention, qkv, None, self.head_size),
            self.self_attention.out,
            h,
        )
        if self.boxes is not None and conditioning.boxes:
            controlled = self._apply_box_layer(run, h, self.boxes, conditioning.boxes[index])
            gate = conditioning.box_gate
            h = (
                controlled
                if gate is None
                else torch.where(gate, controlled, repeat_for_branches(h, batch_size))
            )
        query = repeat_for_branches(run(ops.norm_linear, h, self.text.project), batch_size)
        attended = run(
            ops.text_attention,
            query,
            text,
            self.head_size,
            conditioning.regions,
            conditioning.boost,
        )
        h = run(ops.linear, attended, self.text.out, repeat_for_branches(h, batch_size))
        return self.feed_forward(run, h, repeat_for_branches(x, batch_size))

    def _apply_box_layer(
        self, run: Runner, h: Tensor, layer: BoxAttention, box_keys: Tensor
    ) -> Tensor:
        batch_size = box_keys.shape[0]
        qkv = repeat_for_branches(run(ops.norm_linear, h, layer.project), batch_size)
        attended = run(ops.box_attention, qkv, box_keys, self.head_size)
        h = run(ops.linear, attended, layer.out, repeat_for_branches(h, batch_size))
        if layer.feed_forward is None:
            return h
        expand, contract = layer.feed_forward
        return run(ops.linear, run(ops.norm_geglu, h, expand), contract, h)
