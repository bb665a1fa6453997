"""A native bundle's graphs, run from Python: to check them, and to time them beside the others."""

import re
from functools import partial
from typing import Any

import torch

from boxrt.bundle.directory import Bundle
from boxrt.bundle.manifest import GraphEntry
from boxrt.bundle.runner import Buffers, Graphs
from boxrt.errors import BackendError

_REBUILD = "rebuild the bundle with `boxrt export --format native`"


def load_graphs(bundle: Bundle, buffers: Buffers, device: torch.device) -> tuple[Graphs, str]:
    graphs, exported_with = {}, bundle.manifest.libraries.get("torch", torch.__version__)
    # Compiled graphs call libtorch's stable C ABI, to which each release adds functions.
    if _parse_release(torch.__version__) < _parse_release(exported_with):
        raise BackendError(
            f"the bundle {bundle.name!r} was compiled with PyTorch {exported_with}, which is newer "
            f"than the installed {torch.__version__}; upgrade PyTorch, or {_REBUILD}"
        )
    for name, entry in bundle.manifest.network_graphs.items():
        path, index = str(bundle.folder / entry.file), -1 if device.index is None else device.index
        try:
            package = torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, index)
        except RuntimeError as error:
            raise BackendError(
                f"PyTorch {torch.__version__} cannot load {path}, which was compiled with "
                f"{exported_with} ({error}); {_REBUILD}"
            ) from error
        graphs[name] = partial(_run, package, entry, buffers)
    return graphs, f"PyTorch {torch.__version__}"


def _parse_release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _run(package: Any, entry: GraphEntry, buffers: Buffers) -> None:
    outputs = package.run([buffers[name] for name in entry.inputs])
    for name, output in zip(entry.outputs, outputs, strict=True):
        buffers[name].copy_(output)
