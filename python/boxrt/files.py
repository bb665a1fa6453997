"""Path validation and atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from boxrt.errors import InputError

StrPath = str | os.PathLike[str]

_TEMPORARY_PREFIX = ".boxrt-"


def expand_path(path: StrPath) -> Path:
    """Expand `~` as a shell does. Unlike pathlib, this does not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_writable(path: StrPath) -> Path:
    """Return the file that `path` leads to, or raise `InputError` if it cannot be replaced."""
    target = Path(os.path.realpath(expand_path(path)))
    with _translate_os_errors(path, target.parent):
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is a directory or a device; name a file")
    check_writable_directory(target.parent, path)
    return target


def check_writable_directory(directory: Path, path: StrPath) -> None:
    """Tests by creating a file, because permission bits do not show read-only mounts."""
    with _translate_os_errors(path, directory):
        TemporaryFile(dir=directory).close()


def make_directory(path: StrPath) -> Path:
    """Create the directory and its parents, unless it exists."""
    directory = expand_path(path)
    with _translate_os_errors(path, directory):
        directory.mkdir(parents=True, exist_ok=True)
    check_writable_directory(directory, path)
    return directory


@contextmanager
def _translate_os_errors(path: StrPath, directory: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"cannot write {path}: create the directory {directory} first") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from None


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block exits without an error."""
    target = check_writable(path)
    # The caller creates the file, so it gets the umask's permissions, not mkstemp's 0600.
    with (
        _name_file_in_os_errors(target),
        TemporaryDirectory(dir=target.parent, prefix=_TEMPORARY_PREFIX) as directory,
    ):
        temporary_path = Path(directory, target.name)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


@contextmanager
def _name_file_in_os_errors(target: Path) -> Iterator[None]:
    """The error of a full disk names no file, or else a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or _TEMPORARY_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


def check_not_an_input(output: Path, **inputs: Path | None) -> None:
    """Follows links. Each keyword is the name of its file in the error message."""
    target = expand_path(output)
    for name, path in inputs.items():
        source = path and expand_path(path)
        if source and source.exists() and target.exists() and target.samefile(source):
            role = name.replace("_", " ")
            raise InputError(f"cannot write {output}: it is the {role}; choose another name")
