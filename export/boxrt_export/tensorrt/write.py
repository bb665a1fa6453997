"""Builds a TensorRT bundle from an ONNX one."""

import shutil
from functools import partial
from pathlib import Path

from boxrt.backends.runtime_config import format_target
from boxrt.bundle.directory import Bundle
from boxrt.bundle.manifest import SAMPLE, TOKENIZER
from boxrt.data.training_record import RECORD_FILE
from boxrt_export.bundle_builder import describe_files, write_manifest
from boxrt_export.subprocess_runner import run_in_subprocess
from boxrt_export.tensorrt.builder import build_engine
from boxrt_export.tensorrt.toolchain import Toolchain


def write_engines(source: Bundle, toolchain: Toolchain, directory: Path) -> None:
    manifest, graphs, libraries = source.manifest, {}, dict(source.manifest.libraries)
    for name, entry in manifest.graphs.items():
        graphs[name] = entry.model_copy(update={"file": f"{name}.engine"})
        files = source.directory / entry.file, directory / graphs[name].file
        box_layers = sum(tensor.startswith("box_keys_") for tensor in entry.inputs)
        plugins = box_layers if toolchain.plugin else 0
        build = partial(build_engine, toolchain.module, toolchain.architectures, *files, plugins)
        libraries[toolchain.module] = run_in_subprocess(f"build the {name} engine", build)
    (directory / TOKENIZER).mkdir()
    for name in manifest.files:
        if name in (SAMPLE, RECORD_FILE) or name.startswith(f"{TOKENIZER}/"):
            shutil.copyfile(source.directory / name, directory / name)
    changes = {
        "format": "tensorrt",
        "targets": tuple(map(format_target, toolchain.architectures)),
        "libraries": libraries,
        "graphs": graphs,
        "files": describe_files(directory),
    }
    write_manifest(directory, manifest.model_copy(update=changes))
