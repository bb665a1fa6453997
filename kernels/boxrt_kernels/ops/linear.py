"""Linear layers with a residual, a GroupNorm before them, or two inputs."""

from torch import Tensor
from torch.nn import functional

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.group_norm import group_norm_torch, launch_group_norm
from boxrt_kernels.layers import GroupNorm, JointLinear, Linear
from boxrt_kernels.matmul import MatmulProblem, create_matmul_op
from boxrt_kernels.op import Op, Variant


def linear_torch(x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
    out = functional.linear(x, layer.weight, layer.bias)
    return out if residual is None else out + residual


def _describe_linear(x: Tensor, layer: Linear, residual: Tensor | None = None) -> MatmulProblem:
    # These layers write a transformer's residual stream, which a LayerNorm reads next.
    shape = (*x.shape[:-1], len(layer.bias))
    return MatmulProblem(
        (x,), (layer.weight,), layer.bias, shape, residual=residual, moments="row moments"
    )


linear = create_matmul_op("linear", linear_torch, _describe_linear)


def group_norm_linear_torch(x: Tensor, norm: GroupNorm, layer: Linear) -> Tensor:
    return linear_torch(group_norm_torch(x, norm), layer)


def _launch_group_norm_linear(
    variant: Variant, x: Tensor, norm: GroupNorm, layer: Linear
) -> Tensor:
    return linear.launch(variant, launch_group_norm(x, norm, silu=False), layer)


def _group_norm_linear_variants(
    gpu: GpuInfo, x: Tensor, norm: GroupNorm, layer: Linear
) -> list[Variant]:
    return linear.variants(gpu, x, layer)


group_norm_linear = Op(
    "group_norm_linear",
    group_norm_linear_torch,
    _launch_group_norm_linear,
    _group_norm_linear_variants,
)


def joint_linear_torch(
    inputs: tuple[Tensor, ...], layer: JointLinear, residual: Tensor | None = None
) -> Tensor:
    out = layer.bias if residual is None else layer.bias + residual
    for x, weight in zip(inputs, layer.weights, strict=True):
        out = out + functional.linear(x, weight)
    return out


def _describe_joint_linear(
    inputs: tuple[Tensor, ...], layer: JointLinear, residual: Tensor | None = None
) -> MatmulProblem:
    # With a residual it ends a block, and the next block starts with a GroupNorm.
    return MatmulProblem(
        inputs,
        layer.weights,
        layer.bias,
        shape=(*inputs[0].shape[:-1], len(layer.bias)),
        residual=residual,
        moments=None if residual is None else "column moments",
    )


joint_linear = create_matmul_op("joint_linear", joint_linear_torch, _describe_joint_linear)
