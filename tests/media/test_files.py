import os
import stat

import pytest

from boxrt.errors import InputError
from boxrt.files import atomic_write


def write_atomically(path, text, after_write=lambda: None):
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text)
        after_write()


def test_failed_write_keeps_original_and_removes_temporary_files(tmp_path):
    path = tmp_path / "out.txt"
    write_atomically(path, "old")
    with pytest.raises(ZeroDivisionError):
        write_atomically(path, "new", after_write=lambda: 1 / 0)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_permissions_follow_the_umask(tmp_path):
    previous_umask = os.umask(0o027)
    try:
        write_atomically(tmp_path / "out.txt", "new")
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE((tmp_path / "out.txt").stat().st_mode) == 0o640


def test_write_follows_symlink(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    link.symlink_to(target)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert target.read_text() == "new"


def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="a directory or a device"):
        write_atomically(tmp_path / "pipe", "new")


def test_write_expands_home_directory_and_preserves_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clip").touch(0o600)
    with atomic_write("~/clip") as temporary_path:
        temporary_path.write_text("new")
    assert ((tmp_path / "clip").read_text(), (tmp_path / "clip").stat().st_mode & 0o777) == (
        "new",
        0o600,
    )
