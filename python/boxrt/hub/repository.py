"""A model's files, in the package, in a local directory, or on the Hugging Face Hub."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from boxrt.errors import BoxrtError, ModelError
from boxrt.files import StrPath, expand_path
from boxrt.hub import download
from boxrt.hub.registry import BUNDLED, DEFAULTS_FILE, MODELS, RegistryEntry

_HUB_PATH = re.compile(r"(\w[\w.-]*/[\w.-]+)((?:/\w[\w.-]*)*)/?")  # an id, and any directory in it
_MODEL_MARKER_FILES = "model_index.json", "adapter_config.json"


def list_local_files(directory: Path) -> list[Path]:
    """Lists two levels, which is the depth of a diffusers pipeline."""
    return [path for path in (*directory.glob("*"), *directory.glob("*/*")) if path.is_file()]


@contextmanager
def translate_read_errors(name: str, part: str) -> Iterator[None]:
    """The libraries report a corrupt file with many exception types."""
    try:
        yield
    except BoxrtError, MemoryError:
        raise
    except Exception as error:
        raise ModelError(f"cannot read {part} of {name!r}: {error}") from error


@dataclass(frozen=True)
class Repository:
    name: str
    files: frozenset[str]  # relative, with forward slashes; some may not be downloaded yet
    directory: Path | None  # None if `files` were listed by the Hub, not by its cache
    entry: RegistryEntry | None = None  # None unless the files come from the Hub

    @classmethod
    def find(
        cls,
        source: StrPath,
        registry: Mapping[str, RegistryEntry] = MODELS,
        *,
        validate: Callable[[Self], object] = lambda _: None,
    ) -> Self:
        """A string is a name, a directory or a Hub id, in that order.

        A local model directory takes precedence over a registry name. `validate` raises
        `ModelError` if required files are not listed. The Hub is queried only if there is no
        cached snapshot that passes it, or if that snapshot's file list is in doubt.
        """
        found = cls._resolve_source(source, registry)
        if isinstance(found, RegistryEntry):
            name = os.fspath(source)
            if cached := cls._find_cached(name, found):
                with suppress(ModelError):
                    validate(cached)
                    return cached
            found = cls(name, download.list_files(name, found), None, found)
        validate(found)
        return found

    @classmethod
    def _resolve_source(
        cls, source: StrPath, registry: Mapping[str, RegistryEntry]
    ) -> Self | RegistryEntry:
        name, directory = os.fspath(source), expand_path(source)
        if isinstance(source, str) and name in BUNDLED:
            return cls._from_directory(name, BUNDLED[name])
        contains_model = any((directory / marker).exists() for marker in _MODEL_MARKER_FILES)
        if isinstance(source, str) and name in registry and not contains_model:
            return registry[name]
        if directory.is_dir():
            return cls._from_directory(name, directory)
        if directory.exists():
            raise ModelError(
                f"{name!r} is a file; give the directory that contains it, or unpack it"
            )
        if isinstance(source, str) and (path := _HUB_PATH.fullmatch(name)):
            return RegistryEntry(repository=path[1], subfolder=path[2].strip("/"))
        names = [*registry, *(BUNDLED if registry is MODELS else ())]
        raise ModelError(
            f"{name!r} is not a directory, a Hub id such as 'owner/name', "
            f"or one of the names {', '.join(names)}"
        )

    @classmethod
    def _from_directory(cls, name: str, directory: Path) -> Self:
        files = (path.relative_to(directory).as_posix() for path in list_local_files(directory))
        return cls(name, frozenset(files), directory)

    @classmethod
    def _find_cached(cls, name: str, entry: RegistryEntry) -> Self | None:
        if (snapshot := download.find_cached_snapshot(entry)) is None:
            return None
        local = cls._from_directory(name, snapshot / entry.subfolder)
        # Pinned, so that missing files come from the same commit as the cached ones.
        pinned = entry.model_copy(update={"revision": snapshot.name})
        files = download.read_cached_tree(pinned)
        if files is None and entry.architecture is None and local._may_lack_boxrt_files():
            files = download.try_record_tree(pinned)
        return replace(local, files=files or local.files, entry=pinned)

    def _may_lack_boxrt_files(self) -> bool:
        """diffusers downloads a pipeline without its boxrt.json and its control module."""
        return "model_index.json" in self.files and DEFAULTS_FILE not in self.files

    def create_error(self, message: str) -> ModelError:
        return ModelError(f"{self.name!r} {message}")

    def create_corrupt_file_error(self, file: str, cause: str) -> ModelError:
        fix = "download it again"
        if entry := self.entry:  # a cached file is otherwise never replaced
            revision = f" --revision {entry.revision}" if entry.revision else ""
            path = posixpath.join(entry.subfolder, file)
            fix += f" with: hf download {entry.repository} {path}{revision} --force-download"
        return ModelError(f"cannot read {file} of {self.name!r}: {cause}; {fix}")

    def is_local(self, files: Iterable[str]) -> bool:
        return self.directory is not None and all(
            (self.directory / file).is_file() for file in files
        )

    def fetch(self, files: Collection[str]) -> Path:
        """Return the directory that contains `files`, downloading only those."""
        if self.entry is not None and not self.is_local(files):
            return download.download(self.name, self.entry, files)
        assert self.directory is not None
        return self.directory

    def announce_download(self, files: Collection[str]) -> None:
        """Tell the user of weights that are about to be downloaded."""
        if self.entry is not None and not self.is_local(files):
            download.announce_download(self.name, self.entry, files)

    def read_json(self, file: str) -> dict[str, Any]:
        content = (self.fetch([file]) / file).read_bytes()
        try:
            fields = json.loads(content)
        except ValueError as error:
            cause = f"it is not JSON ({error})" if content.strip() else "it is empty"
            raise self.create_corrupt_file_error(file, cause) from None
        if not isinstance(fields, dict):
            raise self.create_corrupt_file_error(file, "it is not a JSON object")
        return fields

    def read_defaults(self) -> dict[str, Any]:
        """Return the registry's defaults, overridden by the repository's boxrt.json."""
        with translate_read_errors(self.name, DEFAULTS_FILE):
            stored = self.read_json(DEFAULTS_FILE) if DEFAULTS_FILE in self.files else {}
            return (self.entry.defaults if self.entry else {}) | stored
