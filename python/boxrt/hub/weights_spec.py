"""The keywords that select which weights to load."""

import math
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import NamedTuple, Self

from boxrt.errors import InputError
from boxrt.files import StrPath, expand_path
from boxrt.hub.repository import list_local_files

_MODEL_SUFFIXES = {".safetensors", ".bin", ".json"}


class WeightsSpec(NamedTuple):
    model: StrPath
    adapter: StrPath | None = None
    lora: StrPath | None = None
    lora_scale: float | None = None

    def validate(self) -> Self:
        for name, value in zip(self._fields[:3], self, strict=False):
            is_omitted = value is None and name != "model"
            if not (is_omitted or (isinstance(value, str | PathLike) and value)):
                raise InputError(f"{name}: got {value!r}; pass one name, path or Hub id")
        scale = self.lora_scale
        if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
            raise InputError(f"lora_scale: got {scale!r}; pass a number, such as 0.8")
        if scale is not None and self.lora is None:
            raise InputError("lora_scale: it has no effect with no lora; pass one")
        return self

    def compute_cache_key(self) -> object:
        """Includes the timestamps of local files, so that rewritten weights are reloaded."""
        sources = (expand_path(x) for x in (self.model, self.adapter, self.lora) if x)
        paths = (path for source in sources for path in _list_model_files(source))
        stats = ((path.absolute(), path.stat()) for path in paths)
        return repr(self), frozenset((path, x.st_mtime_ns, x.st_ctime_ns) for path, x in stats)

    def require_model_only(self) -> None:
        """For a bundle, whose weights are compiled into its graphs."""
        for name, value in self._asdict().items():
            if name != "model" and value is not None:
                raise InputError(
                    f"{name}: the bundle {fspath(self.model)!r} cannot take one; "
                    "pass it to `boxrt export` with the bundle's source model"
                )


def _list_model_files(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    return [path for path in list_local_files(source) if path.suffix in _MODEL_SUFFIXES]
