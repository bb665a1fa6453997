"""Convolutions over a frame or along time, both in place on the token-major layout."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.group_norm import group_norm_torch, launch_group_norm
from boxrt_kernels.language import ceil_div
from boxrt_kernels.layers import Conv, GroupNorm
from boxrt_kernels.matmul import (
    ConvGeometry,
    MatmulProblem,
    convolve,
    create_matmul_op,
    get_matmul_variants,
    launch_matmul,
)
from boxrt_kernels.op import LIBRARY, Op, Variant


def _describe_conv(x: Tensor, layer: Conv, residual: Tensor | None = None) -> MatmulProblem:
    batch_size, frames, height, width, _ = x.shape
    if layer.along_time:  # a video is then an image with one row per frame
        geometry = ConvGeometry((3, 1), frames, height * width)
    else:
        geometry = ConvGeometry((3, 3), height, width, layer.stride)
    grid = ceil_div(height, layer.stride), ceil_div(width, layer.stride)
    shape = batch_size, frames, *grid, len(layer.bias)
    return MatmulProblem(
        (x,), (layer.weight,), layer.bias, shape, geometry, residual, moments="column moments"
    )


def conv_torch(x: Tensor, layer: Conv, residual: Tensor | None = None) -> Tensor:
    problem = _describe_conv(x, layer)
    out = convolve(x, layer.weight, layer.bias, problem.geometry).reshape(problem.shape)
    return out if residual is None else out + residual


conv = create_matmul_op("conv", conv_torch, _describe_conv)


def norm_conv_torch(
    x: Tensor,
    norm: GroupNorm,
    layer: Conv,
    skip: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """GroupNorm over the channels of `x` and `skip`, SiLU, and the convolution."""
    return conv_torch(functional.silu(group_norm_torch(x, norm, skip)), layer, residual)


def _launch_norm_conv(
    variant: Variant,
    x: Tensor,
    norm: GroupNorm,
    layer: Conv,
    skip: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    return conv.launch(variant, launch_group_norm(x, norm, skip, silu=True), layer, residual)


def _norm_conv_variants(
    gpu: GpuInfo,
    x: Tensor,
    norm: GroupNorm,
    layer: Conv,
    skip: Tensor | None = None,
    residual: Tensor | None = None,
) -> list[Variant]:
    return conv.variants(gpu, x, layer, residual)


norm_conv = Op("norm_conv", norm_conv_torch, _launch_norm_conv, _norm_conv_variants)


def upsample_conv_torch(x: Tensor, layer: Conv, size: tuple[int, int]) -> Tensor:
    """Nearest 2x upsampling, cropped to `size` if that is odd, and the convolution."""
    return conv_torch(_upsample_nearest(x, size), layer)


def _launch_upsample_conv(
    variant: Variant, x: Tensor, layer: Conv, size: tuple[int, int]
) -> Tensor:
    # The four 2x2 convolutions do 4/9 of the work, but at an odd size they would read the
    # cropped row or column instead of zero padding.
    if variant == LIBRARY or size[0] % 2 or size[1] % 2:
        return conv.launch(variant, _upsample_nearest(x, size), layer)
    return launch_matmul(
        variant, replace(_describe_upsample(x, layer), weights=(layer.upsample_weight,))
    )


def _upsample_conv_variants(
    gpu: GpuInfo, x: Tensor, layer: Conv, size: tuple[int, int]
) -> list[Variant]:
    return get_matmul_variants(gpu, _describe_upsample(x, layer))


def _describe_upsample(x: Tensor, layer: Conv) -> MatmulProblem:
    batch_size, frames, height, width, _ = x.shape
    shape = batch_size, frames, 2 * height, 2 * width, len(layer.bias)
    return replace(
        _describe_conv(x, layer), shape=shape, geometry=ConvGeometry((2, 2), height, width)
    )


def _upsample_nearest(x: Tensor, size: tuple[int, int]) -> Tensor:
    image_rows, pixels = (torch.arange(side, device=x.device) // 2 for side in size)
    return x.index_select(2, image_rows).index_select(3, pixels)


upsample_conv = Op(
    "upsample_conv", upsample_conv_torch, _launch_upsample_conv, _upsample_conv_variants
)
