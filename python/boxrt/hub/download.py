"""Reads the Hugging Face cache without network requests, and downloads from the Hub."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partialmethod
from pathlib import Path
from textwrap import shorten

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from boxrt.errors import ModelError
from boxrt.hub.registry import RegistryEntry
from boxrt.progress import ProgressBar

_MAX_CAUSE_LENGTH = 200
_MAX_PROBE_SECONDS = 30  # some mirrors need an HF_HUB_ETAG_TIMEOUT that is effectively infinite
_OPTIONAL_PROBE_SECONDS = 2
_MAX_POLL_SECONDS = (2**31 - 1) // 1000


def find_cached_snapshot(entry: RegistryEntry) -> Path | None:
    """The repository's directory in the cache, named after its commit. It may be incomplete."""
    try:
        return _download_snapshot(entry, [], local_files_only=True)
    except HFValidationError, LocalEntryNotFoundError:
        return None


def read_cached_tree(entry: RegistryEntry) -> frozenset[str] | None:
    """All of the revision's files, downloaded or not. Only `snapshot_download` records them."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(entry.repository, revision=entry.revision)
    except CachedRepoTreeNotFoundError:
        return None
    return _select_subfolder(entry, (file.path for file in tree))


def try_record_tree(entry: RegistryEntry) -> frozenset[str] | None:
    """Cache the revision's file list, if the Hub answers at once. The model loads without it."""
    with suppress(Exception):  # see `_connect`
        probe_hub(entry, _OPTIONAL_PROBE_SECONDS)
        _download_snapshot(entry, [])
    return read_cached_tree(entry)


def list_files(name: str, entry: RegistryEntry) -> frozenset[str]:
    with _connect(name, entry):
        files = huggingface_hub.list_repo_files(entry.repository, revision=entry.revision)
    return _select_subfolder(entry, files)


def download(name: str, entry: RegistryEntry, files: Iterable[str]) -> Path:
    with _connect(name, entry):
        return _download_snapshot(entry, files) / entry.subfolder


def announce_download(name: str, entry: RegistryEntry, files: Iterable[str]) -> None:
    """Print a download's size and licence, unless every file is already cached."""
    with _connect(name, entry) as info:
        planned = huggingface_hub.snapshot_download(
            entry.repository,
            revision=entry.revision,
            allow_patterns=[_get_prefix(entry) + file for file in files],
            dry_run=True,
            tqdm_class=_SilentProgressBar,
        )
    if not (size := sum(file.file_size or 0 for file in planned if file.will_download)):
        return
    licence = (info and info.card_data and info.card_data.license) or "see the model's page"
    terms = f" {entry.terms}." if entry.terms else ""
    formatted_size = ProgressBar.format_sizeof(size, "B")
    print(
        f"Downloading {name} from {entry.repository}: {formatted_size}. Licence: {licence}.{terms}",
        file=sys.stderr,
    )


def probe_hub(
    entry: RegistryEntry, max_seconds: float = _MAX_PROBE_SECONDS
) -> huggingface_hub.ModelInfo | None:
    """Raises promptly if the Hub is unreachable, where its other calls retry or never time out."""
    # Every download starts here. A longer timeout makes httpcore2 raise OverflowError on connect.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_POLL_SECONDS)
    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, max_seconds)
    try:
        return huggingface_hub.model_info(
            entry.repository, revision=entry.revision, timeout=timeout
        )
    except HfHubHTTPError as error:
        if error.response.is_server_error:
            raise
        return None  # a mirror may serve files but no model metadata


@contextmanager
def _connect(name: str, entry: RegistryEntry) -> Iterator[huggingface_hub.ModelInfo | None]:
    try:
        yield probe_hub(entry)
    except Exception as error:  # network errors have the types of whichever client the Hub uses
        cause = shorten(f"{type(error).__name__}: {error}", _MAX_CAUSE_LENGTH)
        raise ModelError(
            f"{name!r} is not cached, and the Hub did not serve {entry.repository} ({cause}). "
            "The bundled model 'shapes' needs no download."
        ) from error


class _SilentProgressBar(ProgressBar):
    __init__ = partialmethod(ProgressBar.__init__, disable=True)


def _download_snapshot(
    entry: RegistryEntry, files: Iterable[str], *, local_files_only: bool = False
) -> Path:
    directory = huggingface_hub.snapshot_download(
        entry.repository,
        revision=entry.revision,
        allow_patterns=[_get_prefix(entry) + file for file in files],
        local_files_only=local_files_only,
    )
    return Path(directory)


def _get_prefix(entry: RegistryEntry) -> str:
    return entry.subfolder and f"{entry.subfolder}/"


def _select_subfolder(entry: RegistryEntry, files: Iterable[str]) -> frozenset[str]:
    prefix = _get_prefix(entry)
    return frozenset(file.removeprefix(prefix) for file in files if file.startswith(prefix))
