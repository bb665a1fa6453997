"""Writes a native bundle."""

from pathlib import Path

import torch
from torch._inductor import config

from boxrt.backends.runtime_config import get_device_target
from boxrt.bundle.directory import Bundle
from boxrt.bundle.loading import load_bundle_runner, resolve_bundle_config
from boxrt.bundle.manifest import GraphEntry, collect_tensors
from boxrt.families.unet3d.source_model import SourceModel
from boxrt_export.bundle_builder import BundleBuilder, create_bundle_preprocessor
from boxrt_export.config import ExportConfig
from boxrt_export.graphs import Graph
from boxrt_export.native.package import write_package
from boxrt_export.native.plan import write_plan
from boxrt_export.native.update import require_linear_steps, trace_update
from boxrt_export.stage import stage
from boxrt_kernels.op import run_torch_op

_X86 = "AVX2", "AVX512"  # the later runs the earlier's code


def write_native(source: SourceModel, export_config: ExportConfig, directory: Path) -> Bundle:
    require_linear_steps(create_bundle_preprocessor(source.preprocessor, export_config))
    builder = BundleBuilder(source, export_config, directory)
    settings, targets = _get_compiler_settings(export_config.device)

    def compile_graph(graph: Graph) -> GraphEntry:
        path = directory / f"{graph.name}.pt2"
        with stage(f"compile the {graph.name} graph"):
            write_package(graph.program, settings, path)
        return graph.entry(path.name)

    graphs = {graph.name: compile_graph(graph) for graph in builder.trace(run_torch_op)}
    graphs["update"] = compile_graph(
        trace_update(builder.preprocessor, collect_tensors(graphs), export_config.device)
    )
    write_plan(directory, builder.preprocessor, graphs, export_config.device, targets)
    bundle = builder.finish("native", graphs, targets=targets)
    # The C library does not run the sample, so a wrong build must stop here.
    load_bundle_runner(
        bundle, resolve_bundle_config(bundle, device=export_config.device, backend="native")
    )
    return bundle


def _get_compiler_settings(device: torch.device) -> tuple[dict[str, object], tuple[str, ...]]:
    """Inductor's settings, and the targets that its code then runs on.

    Left alone, it builds in this processor's count of cores and all of its instructions. Little
    is lost without them: the heavy arithmetic is in libtorch, which chooses as it runs.
    """
    settings: dict[str, object] = {"cpp.dynamic_threads": True}
    if device.type == "cpu":
        # The wrapper only dispatches kernels, yet optimising it is half of the C++ compile time.
        settings["aot_inductor.compile_wrapper_opt_level"] = "O0"
    if hasattr(config.aot_inductor, "enable_line_tables"):  # PyTorch 2.11 lacks it
        settings["aot_inductor.enable_line_tables"] = False
    on_x86, own = get_device_target(torch.device("cpu")) in _X86, get_device_target(device)
    if on_x86 and hasattr(config.cpp, "march"):  # PyTorch 2.11 lacks it
        settings |= {"cpp.march": "x86-64-v3", "cpp.simdlen": 256, "cpp.vec_isa_ok": True}
        own = _X86[0] if own in _X86 else own
    return settings, _X86[_X86.index(own) :] if own in _X86 else (own,)
