import gc
import json
import os
import shutil
import sys
from importlib.util import find_spec

import pytest
import torch

import boxrt
from boxrt.cli import main
from boxrt.hub.registry import BUNDLED

HAS_GPU = torch.cuda.is_available()

# Triton reads this when it is first imported. With a GPU, the same tests run the real kernels.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that import ONNX Runtime themselves
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


gc.set_threshold(100_000)  # as in the CLI: full collections over torch's objects are slow


def pytest_sessionstart():
    if not HAS_GPU and find_spec("triton"):
        from support.interpreter import speed_up_interpreter

        speed_up_interpreter()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXRT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def disable_tf32(monkeypatch):
    """On a GPU, cuDNN rounds fp32 to TF32 by default."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="session")
def shapes():
    """The bundled model, as it runs where there is no GPU."""
    return boxrt.load("shapes", device="cpu")


@pytest.fixture
def model_directory(tmp_path):
    """A copy of the bundled model, which a test may modify."""
    return shutil.copytree(BUNDLED["shapes"], tmp_path / "model")


@pytest.fixture(scope="session")
def negative_prompt_runtime(tmp_path_factory):
    """The bundled model, with the default negative prompt "blue"."""
    directory = shutil.copytree(BUNDLED["shapes"], tmp_path_factory.mktemp("negative") / "model")
    path = directory / "boxrt.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"negative_prompt": "blue"}))
    return boxrt.load(directory, device="cpu")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A fake Hub with an empty cache. It is imported here, because it needs the dev extra."""
    import huggingface_hub
    from huggingface_hub.utils._http import default_client_factory

    from support.hub import FakeHub

    hub = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(hub.create_client)
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Runs the CLI in this process, and returns its exit code, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["boxrt", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run


def pytest_xdist_auto_num_workers():
    """Workers would compete for one GPU's memory."""
    return 1 if HAS_GPU else min(4, os.cpu_count())


@pytest.fixture
def require_gpu_memory():
    def require(gibibytes):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
            pytest.skip(f"needs {gibibytes} GiB of free GPU memory")

    return require
