"""Writes an ONNX bundle."""

from pathlib import Path

import onnx.checker
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from boxrt.bundle.directory import Bundle
from boxrt.families.unet3d.source_model import SourceModel
from boxrt_export.bundle_builder import BundleBuilder
from boxrt_export.config import ExportConfig
from boxrt_export.graphs import Graph
from boxrt_export.onnx.box_attention import OPSET, define_node, run_for_onnx
from boxrt_export.onnx.cuda_support import replace_unsupported_nodes
from boxrt_export.onnx.layout import cancel_transposes
from boxrt_export.stage import stage


def write_onnx(source: SourceModel, job: ExportConfig, folder: Path) -> Bundle:
    draft, entries = BundleBuilder(source, job, folder), {}
    for graph in draft.trace(run_for_onnx):
        path = folder / f"{graph.name}.onnx"
        with stage(f"write the {graph.name} graph as ONNX"):
            ir.save(_translate(graph), path, external_data=f"{graph.name}.weights")
            onnx.checker.check_model(path)
        entries[graph.name] = graph.entry(path.name)
    return draft.finish("onnx", entries, libraries=("onnx", "onnxscript"))


def _translate(graph: Graph) -> ir.Model:
    program = torch.onnx.export(
        graph.program,
        input_names=list(graph.inputs),
        output_names=list(graph.outputs),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model = program.model
    cancel_transposes(model)
    replace_unsupported_nodes(model)
    define_node(model)
    ClearMetadataAndDocStringPass()(model)  # stack traces, with the exporter's own paths
    return model
