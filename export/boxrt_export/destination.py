"""Writes a bundle's directory atomically, replacing nothing but another bundle."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from boxrt.bundle.directory import Bundle
from boxrt.bundle.manifest import MANIFEST
from boxrt.errors import InputError, ModelError
from boxrt.files import StrPath, check_writable_directory, expand_path


@contextmanager
def atomic_write_bundle(path: StrPath) -> Iterator[Path]:
    """Yield an empty directory, which replaces `path` if the block exits without an error."""
    target = Path(os.path.realpath(expand_path(path)))
    _require_replaceable(target, path)
    check_writable_directory(target.parent, path)
    with TemporaryDirectory(dir=target.parent, prefix=".boxrt-") as scratch:
        staging_directory, old = Path(scratch, "new"), Path(scratch, "old")
        staging_directory.mkdir()
        yield staging_directory
        for file in list_files(staging_directory):
            with (staging_directory / file).open("r+b") as written:
                os.fsync(written.fileno())
        _require_replaceable(target, path)  # again, since an export takes minutes
        try:
            if target.exists():
                staging_directory.chmod(target.stat().st_mode)
                target.rename(old)
            staging_directory.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def list_files(directory: Path) -> list[str]:
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def _require_replaceable(target: Path, given: StrPath) -> None:
    if not os.path.lexists(target):
        return
    if not target.is_dir():
        raise InputError(f"cannot write {given}: it is a file; name a directory")
    if target.is_mount() or Path.cwd().is_relative_to(target):
        raise InputError(
            f"cannot write {given}: a bundle replaces its directory, and this one is in use as a "
            "mount or the working directory; name a new directory inside it"
        )
    try:
        bundle = Bundle.find(target)
    except ModelError as error:
        raise InputError(
            f"cannot write {given}: only a bundle is replaced, and this directory's manifest "
            f"cannot be read; remove the directory, or name another ({error})"
        ) from None
    own = {MANIFEST, *bundle.manifest.files} if bundle else set()
    if others := sorted(
        name for name in set(list_files(target)) - own if not _is_os_metadata(name)
    ):
        raise InputError(
            f"cannot write {given}: it contains {others[0]}, which no bundle manifest lists; "
            "name a new or empty directory"
        )
    check_writable_directory(target, given)


def _is_os_metadata(name: str) -> bool:
    """Whether Finder or Explorer created the file."""
    return Path(name).name in (".DS_Store", "Thumbs.db", "desktop.ini")
