"""Box attention as one ONNX node. Where it has no plugin, its standard-op definition runs."""

from typing import Any

import onnx.parser
import onnx_ir as ir
import torch
from torch import Tensor

from boxrt_kernels import ops
from boxrt_kernels.op import Op

DOMAIN, NAME, OPSET = "boxrt", "BoxAttention", 23

# TensorRT's parser reads the other two attributes, to choose the plugin's ahead-of-time kernel.
_DEFINITION = f"""
<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>
{NAME} <heads, plugin_namespace, aot> (qkv, boxes) => (mixed) {{
    query, own_key, own_value = Split <axis = 2, num_outputs = 3> (qkv)
    box_key, box_value = Split <axis = 2, num_outputs = 2> (boxes)
    key = Concat <axis = 1> (own_key, box_key)
    value = Concat <axis = 1> (own_value, box_value)
    mixed = Attention <q_num_heads: int = @heads, kv_num_heads: int = @heads> (query, key, value)
}}
"""


def run_for_onnx(op: Op[...], /, *args: Any, **kwargs: Any) -> Tensor:
    """Runs each op's PyTorch implementation, except for attention to boxes."""
    return (_box_attention if op is ops.box_attention else op.run_torch)(*args, **kwargs)


def define_node(model: ir.Model) -> None:
    if any(node.domain == DOMAIN for node in model.graph):
        function = ir.serde.deserialize_function(onnx.parser.parse_function(_DEFINITION))
        model.functions[function.identifier()] = function
        model.opset_imports[DOMAIN] = 1


def _box_attention(qkv: Tensor, boxes: Tensor | None, head_size: int) -> Tensor:
    if boxes is None:
        return ops.box_attention.run_torch(qkv, boxes, head_size)
    tokens, channels = qkv.flatten(2, 3).flatten(0, 1), qkv.shape[-1] // 3
    mixed = torch.onnx.ops.symbolic(
        f"{DOMAIN}::{NAME}",
        (tokens, boxes.flatten(0, 1)),
        {"heads": channels // head_size, "plugin_namespace": DOMAIN, "aot": 1},
        dtype=qkv.dtype,
        shape=(*tokens.shape[:2], channels),
        version=1,
    )
    return mixed.reshape(*qkv.shape[:-1], channels)
