"""Shared by the builder and the runner, for TensorRT 10, 11 and RTX. It does not import torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from boxrt.errors import BoxrtError, InputError
from boxrt.extras import import_extra
from boxrt.files import atomic_write
from boxrt_kernels.cache import get_cache_directory

FULL, RTX = "tensorrt", "tensorrt_rtx"  # the modules, and their keys in a manifest's libraries


class TensorRT:
    """Its calls report failure with False or None, and give the cause only to a logger."""

    def __init__(self, module: str, error: type[BoxrtError]) -> None:
        self.is_rtx, self._error = module == RTX, error
        self.api = api = import_extra(module, extra=module.replace("_", "-"), error=error)
        self.name = f"TensorRT{'-RTX' if self.is_rtx else ''} {api.__version__}"
        self.errors: list[str] = []
        errors = self.errors

        class Logger(api.ILogger):  # type: ignore[misc,name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def require[T](self, result: T | None, action: str) -> T:
        """`result`, or an error with the first cause that was logged since the last success."""
        cause = " ".join(self.errors[0].split()) if self.errors else "it gave no reason"
        self.errors.clear()
        if result is None or result is False:
            raise self._error(f"{self.name} could not {action}: {cause}")
        return result

    def cache_file(self, tensor_type: str, sm: str) -> Path:
        return get_cache_directory("tensorrt") / f"{tensor_type}-{self.name.replace(' ', '-')}-{sm}"


def read_cache(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def write_cache(path: Path, blob: Any) -> None:
    """The cache is optional, so a failed write is ignored."""
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(blob)
