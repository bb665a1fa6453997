"""The structure of the exported ONNX graphs."""

import json
from collections import Counter
from pathlib import Path

import onnx
import pytest
import torch

import boxrt
from boxrt.bundle.directory import Bundle

pytestmark = pytest.mark.xdist_group("onnx")

VIEW_OPS = {"Reshape", "Tile", "Expand", "Transpose", "Cast", "Identity", "Squeeze", "Unsqueeze"}


@pytest.fixture(scope="module")
def step_model(onnx_bundle):
    return onnx.load(onnx_bundle / "step.onnx", load_external_data=False)


def test_box_attention_has_no_adjacent_concat_or_split(step_model):
    producers = {name: node for node in step_model.graph.node for name in node.output}

    def find_producer(name):
        while name in producers and producers[name].op_type in VIEW_OPS:
            name = producers[name].input[0]
        return producers[name].op_type if name in producers else name

    def find_consumers(name):
        for node in (node for node in step_model.graph.node if name in node.input):
            yield from (
                find_consumers(node.output[0]) if node.op_type in VIEW_OPS else [node.op_type]
            )

    nodes = [node for node in step_model.graph.node if node.domain == "boxrt"]
    assert [[*map(find_producer, node.input)] for node in nodes] == [
        ["Add", f"box_keys_{layer}"] for layer in range(4)
    ]
    assert [[*find_consumers(*node.output)] for node in nodes] == [["MatMul"]] * 4


def test_box_attention_node_has_plugin_attributes_and_a_standard_definition(step_model):
    node = next(node for node in step_model.graph.node if node.domain == "boxrt")
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    assert attributes == {"heads": 4, "plugin_namespace": b"boxrt", "aot": 1}
    (function,) = step_model.functions
    assert (function.domain, function.name) == (node.domain, node.op_type)
    assert {node.domain for node in function.node} == {""}


def test_norms_and_attention_are_single_nodes(step_model):
    op_counts = Counter(node.op_type for node in step_model.graph.node)
    assert op_counts["Attention"] == 18
    group_norm_count, layer_norm_count = 58, 31
    assert op_counts["LayerNormalization"] == group_norm_count + layer_norm_count
    assert not op_counts.keys() & {"Softmax", "ReduceMean", "InstanceNormalization"}
    assert op_counts["Transpose"] < 3 * group_norm_count


def test_manifest_describes_the_graphs(onnx_bundle):
    manifest = Bundle.read(onnx_bundle).manifest
    for entry in manifest.graphs.values():
        graph = onnx.load(onnx_bundle / entry.file, load_external_data=False).graph
        for values, tensors in (graph.input, entry.inputs), (graph.output, entry.outputs):
            actual = [
                (x.name, *(d.dim_value for d in x.type.tensor_type.shape.dim)) for x in values
            ]
            assert actual == [(name, *tensor_type.shape) for name, tensor_type in tensors.items()]
    assert manifest.libraries["torch"] == torch.__version__
    assert manifest.libraries["boxrt"] == boxrt.__version__
    assert set(manifest.weights) == {"unet", "vae", "text_encoder", "box_encoder"}
    assert len(set(manifest.weights.values())) == 4


def test_released_manifest_still_loads_and_generates(bundle_copy, scene):
    """If this fails, the format has changed, and existing bundles need a migration."""
    released = json.loads((Path(__file__).parents[1] / "data/manifest_v1.json").read_text())
    path = bundle_copy / "manifest.json"
    path.write_text(json.dumps(released | {"files": json.loads(path.read_text())["files"]}))
    runtime = boxrt.load(bundle_copy, device="cpu")
    video = runtime.generate(scene.prompt, scene.boxes, seed=1, num_inference_steps=6)
    assert scene.compute_last_frame_iou(video) > 0.6
