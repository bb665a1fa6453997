"""Compiles a graph to a .pt2 package that holds no path of the exporting machine."""

import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
from torch._inductor import aot_compile
from torch._inductor.package.package import package_aoti
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.export import ExportedProgram


def write_package(program: ExportedProgram, settings: Mapping[str, object], path: Path) -> None:
    module = program.module(check_guards=False)
    options = {**settings, "aot_inductor.package": True}
    with torch.no_grad():
        files = aot_compile(module, *program.example_inputs, options=options)
    assert isinstance(files, list)
    for file in map(Path, cast(list[str], files)):
        if file.suffix == ".cpp":
            # It quotes the compiler's command line. libtorch 2.11 needs the name, but no content.
            file.write_bytes(b"")
        else:
            _redact_directories(file, cache_dir(), *torch.__path__)
    package_aoti(str(path), files)


def _redact_directories(path: Path, *directories: str) -> None:
    """Overwrite each occurrence in place, so that a binary's offsets stay valid.

    `-ffile-prefix-map` would cover only `__FILE__`, not the GPU kernels' file names.
    """
    pattern = re.compile(b"|".join(re.escape(os.fsencode(name)) for name in directories))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for start, end in [match.span() for match in pattern.finditer(content)]:
            content[start:end] = b"_" * (end - start)
