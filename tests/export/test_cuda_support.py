"""Every exported node has a kernel in ONNX Runtime's CUDA provider, so none runs on the CPU."""

import onnx.inliner
import onnx_ir as ir
import pytest

from boxrt_export.onnx.box_attention import OPSET

# From ONNX Runtime 1.32's docs/OperatorKernels.md: the types of the first input, for each operator
# and schema version. A kernel listed there as "6+" matches only version 6 of the schema.
_KERNELS_BY_INPUT_TYPES = {
    "FLOAT FLOAT16": """ArgMax-13 Attention-23 Conv-22 Cos-22 Exp-13 Gelu-20 Gemm-13
        LayerNormalization-17 Log-13 MatMul-13 Round-22 Sigmoid-13 Sin-22 Clip-13 GatherND-13
        Pad-23 ReduceMean-18 Resize-19""",
    "FLOAT FLOAT16 INT32 INT64": "Add-14 Div-14 Max-13 Min-13 Mul-14 ReduceMax-20 Sub-14 Tile-13",
    "FLOAT FLOAT16 INT32 INT64 UINT8 BOOL": """Cast-23 Concat-13 Expand-13 Gather-13 Reshape-23
        Slice-13 Split-18 Squeeze-23 Transpose-23 Unsqueeze-23""",
    "BOOL": "Where-16",
}
CUDA_KERNELS = {
    (operator, input_type)
    for input_types, operators in _KERNELS_BY_INPUT_TYPES.items()
    for input_type in input_types.split()
    for operator in operators.split()
}


def find_required_kernels(bundle):
    kernels = set()
    for path in bundle.glob("*.onnx"):
        model = onnx.inliner.inline_local_functions(onnx.load(path, load_external_data=False))
        for node in ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph:
            if node.op_type != "Constant":
                version = onnx.defs.get_schema(node.op_type, OPSET).since_version
                kernels.add((f"{node.op_type}-{version}", node.inputs[0].dtype.name))
    return kernels


@pytest.mark.xdist_group("onnx")
def test_float32_graphs_have_cuda_kernels(onnx_bundle):
    kernels = find_required_kernels(onnx_bundle)
    assert ("LayerNormalization-17", "FLOAT") in kernels
    assert kernels - CUDA_KERNELS == set()


@pytest.mark.xdist_group("lvd")
def test_lvd_and_phrase_graphs_have_cuda_kernels(lvd_export):
    kernels = find_required_kernels(lvd_export.bundle)
    assert ("ArgMax-13", "FLOAT") in kernels
    assert kernels - CUDA_KERNELS == set()


@pytest.mark.xdist_group("float16")
def test_float16_graphs_have_cuda_kernels_and_normalize_without_casts(float16_export):
    kernels = find_required_kernels(float16_export.onnx)
    assert {dtype for name, dtype in kernels if name == "LayerNormalization-17"} == {"FLOAT16"}
    assert kernels - CUDA_KERNELS == set()
