"""LayerNorm and the linear layer after it, with or without a GEGLU gate."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from boxrt_kernels.layers import NormLinear
from boxrt_kernels.matmul import MatmulProblem, create_matmul_op


def norm_linear_torch(x: Tensor, layer: NormLinear) -> Tensor:
    normalised = functional.layer_norm(x, x.shape[-1:], eps=layer.eps)
    return functional.linear(normalised, layer.weight, layer.bias)


def _describe_norm_linear(x: Tensor, layer: NormLinear) -> MatmulProblem:
    return MatmulProblem(
        (x,), (layer.weight,), layer.bias, (*x.shape[:-1], len(layer.bias)), norm=layer
    )


norm_linear = create_matmul_op("norm_linear", norm_linear_torch, _describe_norm_linear)


def norm_geglu_torch(x: Tensor, layer: NormLinear) -> Tensor:
    value, gate = norm_linear_torch(x, layer).chunk(2, -1)
    return value * functional.gelu(gate)


def _describe_norm_geglu(x: Tensor, layer: NormLinear) -> MatmulProblem:
    shape = (*x.shape[:-1], len(layer.bias) // 2)
    return replace(_describe_norm_linear(x, layer), shape=shape, gated=True)


norm_geglu = create_matmul_op("norm_geglu", norm_geglu_torch, _describe_norm_geglu)
