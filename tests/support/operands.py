"""Random operands for the ops, on the GPU where there is one."""

from dataclasses import fields, is_dataclass, replace

import torch

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.layers import Conv, GroupNorm, JointLinear, Linear, NormLinear
from boxrt_kernels.op import Op
from boxrt_kernels.regions import MAX_OBJECTS, Regions

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter can run any GPU's tiles; a real GPU runs its own.
GPUS = (
    [GpuInfo.from_device(DEVICE)]
    if DEVICE.type == "cuda"
    else [GpuInfo("Hopper", 90), GpuInfo("Ada", 89)]
)


def plain(*shape):
    return torch.randn(shape)


def with_outliers(*shape):
    x = torch.randn(shape)
    x[..., 1] += 1e4
    x[..., -2] -= 9e3
    return x


def off_centre(*shape):
    return torch.randn(shape) + 100


def weight(*shape):
    return torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5


def linear(inputs, outputs):
    return Linear(weight(outputs, inputs), torch.randn(outputs))


def joint_linear(inputs, outputs):
    return JointLinear(tuple(weight(outputs, width) for width in inputs), torch.randn(outputs))


def norm_linear(inputs, outputs):
    return NormLinear(weight(outputs, inputs), torch.randn(outputs), 1e-5)


def conv(inputs, outputs, taps=(3, 3), stride=1):
    return Conv(weight(outputs, *taps, inputs), torch.randn(outputs), stride)


def group_norm(channels, groups, over_frames=False):
    gain, shift = 1 + 0.2 * torch.randn(channels), 0.2 * torch.randn(channels)
    return GroupNorm(gain, shift, groups, 1e-5, over_frames)


def regions(batch_size, frames, token_count):
    """Boxes of all sizes, one with no area and one around the frame. Some tokens are shared."""
    corners = torch.rand(batch_size, frames, MAX_OBJECTS, 2, 2).sort(-2).values.flatten(-2)
    corners[:, :, 0, 2], corners[:, 0, 1] = corners[:, :, 0, 0], torch.tensor([0, 0, 1, 1])
    token_mask = torch.rand(batch_size, MAX_OBJECTS, token_count) < 0.8 / MAX_OBJECTS
    token_mask[..., 0], token_mask[:, 1, -1] = False, True
    return Regions(corners, token_mask.float())


def moved(value, dtype, device=DEVICE):
    """Convert every tensor nested in `value`."""
    if isinstance(value, Regions):  # never in half precision
        return Regions(*(x.to(device, torch.promote_types(dtype, torch.float32)) for x in value))
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype)
    if is_dataclass(value) and not isinstance(value, Op):
        names = [field.name for field in fields(value)]
        return replace(
            value, **{name: moved(getattr(value, name), dtype, device) for name in names}
        )
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(moved(item, dtype, device) for item in value)
    return value
