"""The ops that the engine is written in."""

from boxrt_kernels.ops.attention import box_attention, text_attention
from boxrt_kernels.ops.conv import conv, norm_conv, upsample_conv
from boxrt_kernels.ops.linear import group_norm_linear, joint_linear, linear
from boxrt_kernels.ops.norm_linear import norm_geglu, norm_linear
from boxrt_kernels.ops.temporal_attention import temporal_attention

__all__ = [
    "box_attention",
    "conv",
    "group_norm_linear",
    "joint_linear",
    "linear",
    "norm_conv",
    "norm_geglu",
    "norm_linear",
    "temporal_attention",
    "text_attention",
    "upsample_conv",
]
