"""Rewrites that keep activations channels-first from one convolution to the next.

The engine is token-major and ONNX's norms and convolutions are not, so each is traced between two
transposes. The reshapes among those hide from a runtime that they cancel.
"""

from typing import Any

import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter.pattern import RewriteRule

type Builder = Any  # the rewriter's `op`, which makes a pattern or its replacement


def cancel_transposes(model: ir.Model) -> None:
    rewriter.rewrite(
        model,
        [
            RewriteRule(_norm_to_conv, _silu_and_reshape, _keeps_images),
            RewriteRule(_conv_to_norm, _reshape, _keeps_images),
            RewriteRule(_conv_with_bias, _conv_and_add, _bias_varies),
        ],
    )


def _norm_to_conv(op: Builder, x: Any, video_shape: Any, image_shape: Any) -> Any:
    tokens = op.Reshape(op.Transpose(x, perm=[0, 2, 1]), video_shape)
    images = op.Reshape(op.Mul(tokens, op.Sigmoid(tokens)), image_shape)
    return op.Transpose(images, perm=[0, 3, 1, 2], _outputs=["out"])


def _conv_to_norm(op: Builder, x: Any, token_shape: Any) -> Any:
    tokens = op.Reshape(op.Transpose(x, perm=[0, 2, 3, 1]), token_shape)
    return op.Transpose(tokens, perm=[0, 2, 1], _outputs=["out"])


def _keeps_images(context: object, x: Any, out: Any, **_: object) -> bool:
    """Whether both ends have the same samples and channels, as frames or as whole videos."""
    return bool(x.shape[:2] == out.shape[:2])


def _reshape(op: Builder, x: Any, out: Any, **_: object) -> Any:
    return op.Reshape(x, op.Constant(value_ints=list(out.shape)))


def _silu_and_reshape(op: Builder, x: Any, out: Any, **_: object) -> Any:
    return _reshape(op, op.Mul(x, op.Sigmoid(x)), out)


def _conv_with_bias(op: Builder, x: Any, weight: Any, bias: Any) -> Any:
    return op.Conv(x, weight, bias, _outputs=["out"])


def _bias_varies(context: object, bias: Any, **_: object) -> bool:
    """As a time term does. Runtimes keep their best convolutions for constant weights."""
    return bias.const_value is None


def _conv_and_add(op: Builder, x: Any, weight: Any, bias: Any, out: Any) -> Any:
    by_channel = op.Reshape(bias, op.Constant(value_ints=[-1, 1, 1]))
    return op.Add(op.Conv(x, weight, **out.producer().attributes), by_channel)
