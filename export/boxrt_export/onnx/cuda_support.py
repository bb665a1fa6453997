"""Replaces the nodes that have no kernel in ONNX Runtime's CUDA provider.

It expands GroupNormalization into a chain of elementwise float32 nodes, and runs an integer
ArgMax on the CPU. InstanceNormalization, the usual substitute, has no CUDA kernel from opset 22 on.
"""

from math import prod
from typing import Any

import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter.pattern import RewriteRule

from boxrt_export.onnx.layout import Builder


def replace_unsupported_nodes(model: ir.Model) -> None:
    # In two passes, or the second pattern would match inside the first.
    rewriter.rewrite(model, [RewriteRule(_match_upcast_group_norm, _build_layer_norm)])
    rewriter.rewrite(
        model,
        [
            RewriteRule(_match_group_norm, _build_layer_norm),
            RewriteRule(_match_argmax, _build_float_argmax, _has_integer_input),
        ],
    )


def _match_group_norm(op: Builder, x: Any, scale: Any, bias: Any) -> Any:
    return op.GroupNormalization(x, scale, bias, _outputs=["norm"])


def _match_upcast_group_norm(op: Builder, x: Any, scale: Any, bias: Any) -> Any:
    """The casts are redundant around LayerNormalization, which accumulates in float32."""
    return op.Cast(_match_group_norm(op, op.Cast(x), scale, bias))


def _build_layer_norm(op: Builder, x: Any, scale: Any, bias: Any, norm: Any) -> Any:
    """Each group is one row of a LayerNormalization. The affine transform is per channel."""

    def reshape(value: Any, *shape: int) -> Any:
        return op.Reshape(value, op.Constant(value_ints=list(shape)))

    attributes = norm.producer().attributes
    batch_size, channels, *spatial_shape = x.shape
    groups = attributes.get_int("num_groups")
    row_length = channels // groups * prod(spatial_shape)
    # A scalar scale would broadcast, which the CUDA kernel does not support.
    one = op.Constant(value=ir.tensor([1], dtype=x.dtype))
    ones = op.Expand(one, op.Constant(value_ints=[row_length]))
    rows = reshape(x, batch_size * groups, row_length)
    normalized = op.LayerNormalization(rows, ones, epsilon=attributes.get_float("epsilon", 1e-5))
    if norm.dtype != x.dtype:
        scale, bias = op.Cast(scale, to=x.dtype), op.Cast(bias, to=x.dtype)
    per_channel_shape = 1, channels, *(1 for _ in spatial_shape)
    scaled = op.Mul(reshape(normalized, *x.shape), reshape(scale, *per_channel_shape))
    return op.Add(scaled, reshape(bias, *per_channel_shape))


def _match_argmax(op: Builder, x: Any) -> Any:
    return op.ArgMax(x, _outputs=["indices"])


def _has_integer_input(context: object, x: Any, **_: object) -> bool:
    return x.dtype is not None and bool(x.dtype.is_integer())


def _build_float_argmax(op: Builder, x: Any, indices: Any) -> Any:
    """Its input is CLIP's token ids, which float32 represents exactly."""
    return op.ArgMax(op.Cast(x, to=ir.DataType.FLOAT), **indices.producer().attributes)
