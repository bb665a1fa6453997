"""Tuning results on disk, in one file per signature, so that concurrent tuners do not conflict."""

import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from boxrt_kernels.cache import get_cache_directory
from boxrt_kernels.gpu_info import GpuInfo


class TileCache:
    def __init__(self, gpu: GpuInfo) -> None:
        sources = sorted(Path(__file__).parents[1].rglob("*.py"))
        versions = torch.__version__, torch.version.cuda, torch.backends.cudnn.version()
        build = repr((gpu, versions, version("triton"), [path.read_bytes() for path in sources]))
        self.directory = (
            get_cache_directory("tiles")
            / f"{re.sub(r'[^A-Za-z0-9]+', '-', gpu.name)}-{_hash_text(build)}"
        )

    def get_best_variant(self, signature: str) -> str | None:
        """The `repr` of the fastest variant. None if the entry is missing or corrupt."""
        try:
            return str(json.loads(self._get_path(signature).read_bytes())["variant"])
        except OSError, ValueError, KeyError, TypeError:
            return None

    def store(self, signature: str, variant: str, microseconds: dict[str, float]) -> None:
        entry = {"signature": signature, "variant": variant, "microseconds": microseconds}
        self.directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.directory) as temporary_directory:
            temporary_path = Path(temporary_directory, "entry")
            temporary_path.write_text(json.dumps(entry, indent=2))
            temporary_path.replace(self._get_path(signature))

    def _get_path(self, signature: str) -> Path:
        return self.directory / f"{_hash_text(signature)}.json"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
