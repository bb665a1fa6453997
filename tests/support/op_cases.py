"""Every op at sizes that no tile divides. Each case takes a function that samples its input."""

import torch

from boxrt_kernels import ops
from support import operands as make
from support.operands import plain

CASES = {
    "linear": lambda sample: (
        ops.linear,
        sample(1, 3, 5, 9, 72),
        make.linear(72, 168),
        plain(1, 3, 5, 9, 168),
    ),
    "linear, unaligned rows": lambda sample: (
        ops.linear,
        sample(1, 1, 3, 7, 21),
        make.linear(21, 13),
    ),
    "joint_linear": lambda sample: (
        ops.joint_linear,
        (sample(1, 3, 4, 12, 40), plain(1, 3, 4, 12, 136)),
        make.joint_linear((40, 136), 88),
        plain(1, 3, 4, 12, 88),
    ),
    "joint_linear, one input": lambda sample: (
        ops.joint_linear,
        (sample(1, 2, 3, 3, 128),),
        make.joint_linear((128,), 40),
    ),
    "group_norm_linear": lambda sample: (
        ops.group_norm_linear,
        sample(2, 2, 7, 11, 72),
        make.group_norm(72, 8, over_frames=True),
        make.linear(72, 40),
    ),
    "norm_linear": lambda sample: (
        ops.norm_linear,
        sample(1, 3, 5, 9, 72),
        make.norm_linear(72, 168),
    ),
    "norm_geglu": lambda sample: (
        ops.norm_geglu,
        sample(1, 3, 5, 9, 72),
        make.norm_linear(72, 176),
    ),
    "conv, four channels": lambda sample: (ops.conv, sample(1, 2, 5, 7, 4), make.conv(4, 40)),
    "conv, stride 2": lambda sample: (
        ops.conv,
        sample(1, 3, 7, 8, 24),
        make.conv(24, 24, stride=2),
    ),
    "conv, whole frames": lambda sample: (
        ops.conv,
        sample(1, 3, 8, 16, 24),
        make.conv(24, 24, (3, 1)),
    ),
    "conv, one frame": lambda sample: (
        ops.conv,
        sample(2, 1, 8, 16, 24),
        make.conv(24, 24, (3, 1)),
    ),
    "norm_conv, a group across the skip": lambda sample: (
        ops.norm_conv,
        sample(1, 2, 5, 9, 40),
        make.group_norm(72, 4),
        make.conv(72, 24),
        sample(1, 2, 5, 9, 32),
        plain(1, 2, 5, 9, 24),
    ),
    "norm_conv, along time": lambda sample: (
        ops.norm_conv,
        sample(2, 3, 3, 5, 24),
        make.group_norm(24, 4, over_frames=True),
        make.conv(24, 24, (3, 1)),
    ),
    "upsample_conv": lambda sample: (
        ops.upsample_conv,
        sample(1, 3, 2, 8, 24),
        make.conv(24, 40),
        (4, 16),
    ),
    "upsample_conv, odd": lambda sample: (
        ops.upsample_conv,
        sample(1, 2, 3, 4, 24),
        make.conv(24, 40),
        (5, 8),
    ),
    "box_attention": lambda sample: (
        ops.box_attention,
        plain(1, 2, 9, 15, 96),
        sample_values(sample, 1, 2, 8, 64),
        16,
    ),
    "box_attention, 130 slots, head 40": lambda sample: (
        ops.box_attention,
        plain(1, 1, 3, 7, 240),
        sample_values(sample, 1, 1, 130, 160),
        40,
    ),
    "box_attention, no boxes, head 128": lambda sample: (
        ops.box_attention,
        sample_values(sample, 1, 1, 7, 10, 384, parts=3),
        None,
        128,
    ),
    "text_attention": lambda sample: (
        ops.text_attention,
        plain(2, 2, 5, 7, 64),
        sample_values(sample, 2, 77, 128),
        64,
    ),
    "text_attention, regions over 77 of 145 keys": lambda sample: (
        ops.text_attention,
        plain(2, 3, 5, 7, 32),
        sample_values(sample, 2, 145, 64),
        16,
        make.regions(2, 3, 77),
        torch.tensor(10.0),
    ),
    "temporal_attention, 17 frames": lambda sample: (
        ops.temporal_attention,
        sample(2, 17, 1, 2, 72),
        make.norm_linear(72, 96),
        32,
    ),
    "temporal_attention, 24 frames, head 24": lambda sample: (
        ops.temporal_attention,
        sample(1, 24, 1, 3, 48),
        make.norm_linear(48, 144),
        24,
    ),
    "temporal_attention, 1 frame": lambda sample: (
        ops.temporal_attention,
        sample(1, 1, 1, 3, 64),
        make.norm_linear(64, 48),
        16,
    ),
    "temporal_attention, 70 frames, head 128": lambda sample: (
        ops.temporal_attention,
        sample(1, 70, 1, 2, 32),
        make.norm_linear(32, 384),
        128,
    ),
}


def sample_values(sample, *shape, parts=2):
    """Concatenated keys and values. Keys stay standard normal, because they follow a norm."""
    tokens = plain(*shape)
    width = shape[-1] // parts
    tokens[..., -width:] = sample(*shape[:-1], width)
    return tokens
