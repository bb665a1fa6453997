"""`attention="xformers"` is detected by a call, because a release may import and not work."""

import sys

import pytest

from boxrt import BackendError
from boxrt.backends.runtime_config import RuntimeConfig

EXTENSION_WARNING = "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions."


@pytest.fixture
def install_xformers_stub(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "xformers").mkdir()
        (tmp_path / "xformers/__init__.py").touch()
        (tmp_path / "xformers/ops.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    modules = "xformers", "xformers.ops"
    for name in modules:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield install
    for name in modules:
        sys.modules.pop(name, None)


def test_only_the_extension_warning_is_suppressed(install_xformers_stub, caplog):
    install_xformers_stub(f"""
import logging
logging.getLogger("xformers").warning({EXTENSION_WARNING!r})
logging.getLogger("xformers").warning("another warning")
memory_efficient_attention = lambda query, key, value: query
""")
    assert RuntimeConfig.resolve("cpu", attention="xformers").attention == "xformers"
    assert caplog.messages == ["another warning"]


def test_release_without_attention_is_rejected(install_xformers_stub):
    install_xformers_stub("")
    with pytest.raises(BackendError, match=r"memory_efficient_attention.* xformers extra"):
        RuntimeConfig.resolve("cpu", attention="xformers")
