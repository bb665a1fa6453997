"""Calls the plugin's methods in the order that TensorRT does, and prints the results as JSON.

python -m support.drive_plugin SM DTYPE FRAMES TOKENS HEADS HEAD_SIZE SLOTS
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import tensorrt as trt
import torch

from boxrt_export.tensorrt.plugin import register_box_attention
from boxrt_export.tensorrt.ptx import compile_box_attention


class FakeExprBuilder:
    constant = trt.IDimensionExpr

    def operation(self, operation, left, right):
        assert operation == trt.DimensionOperation.FLOOR_DIV
        return trt.IDimensionExpr(left.value // right.value)


class FakeSymExprs(dict):
    nbSymExprs = None


def create_tensor_desc(shape, dtype):
    tensor = trt.DynamicPluginTensorDesc()
    tensor.desc.dims, tensor.desc.type = trt.Dims(shape), dtype
    return tensor


def main(sm, dtype_name, frames, tokens, heads, head_size, slots):
    register_box_attention(sm, on_error=sys.exit)
    attribute = trt.PluginField("heads", count := np.array([heads]), trt.PluginFieldType.INT64)
    plugin = trt.CREATORS["boxrt", "BoxAttention"].create_plugin(
        "BoxAttention",
        "boxrt",
        [attribute],
        trt.TensorRTPhase.BUILD,
        trt.QuickPluginCreationRequest.STRICT_AOT,
    )
    dtype, channels = getattr(trt, dtype_name), int(count[0]) * head_size
    shapes = [(frames, tokens, 3 * channels), (frames, slots, 2 * channels)]
    sizes = [list(map(trt.IDimensionExpr, shape)) for shape in shapes]
    (out_dtype,) = plugin.get_output_data_types([dtype] * 2, [3, 3])
    (out_sizes,) = plugin.get_output_shapes(sizes, [], FakeExprBuilder())
    out_shape = [size.value for size in out_sizes]

    tensors = [create_tensor_desc(shape, dtype) for shape in (*shapes, out_shape)]
    launch, scalars = SimpleNamespace(), FakeSymExprs()
    plugin.set_tactic(0)
    plugin.get_launch_params(sizes, tensors, 2, launch, scalars, FakeExprBuilder())
    name, ptx = plugin.get_kernel([tensor.desc for tensor in tensors[:2]], [tensors[2].desc])
    kernel = compile_box_attention(sm, getattr(torch, dtype_name), shapes[0], slots, heads)
    results = {
        "out_shape": out_shape,
        "same_dtype": out_dtype == dtype,
        "name": name,
        "ptx": ptx.decode(),
        "launch": {field: value.expr.value for field, value in vars(launch).items()},
        "scalars": scalars.nbSymExprs,
        "parameters": kernel.parameters,
        "tile": vars(kernel.tile),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*(int(argument) if argument.isdigit() else argument for argument in sys.argv[1:]))
