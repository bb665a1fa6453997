"""Export is slow, so the tests that use the same bundle share an xdist group."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import boxrt
from boxrt_export import api
from shape_scenes import ShapeObject
from support.bundles import export_in_process
from support.layouts import SMALL_VIDEO, save_lvd, save_shallow_shapes


@pytest.fixture(scope="session")
def shallow_model(tmp_path_factory):
    torch.manual_seed(0)
    return save_shallow_shapes(tmp_path_factory.mktemp("shallow") / "model")


@pytest.fixture(scope="session")
def shallow_runtime(shallow_model):
    return boxrt.load(shallow_model, device="cpu")


@pytest.fixture(scope="session")
def export_shapes(tmp_path_factory):
    """Exports with the CLI, and asserts that it prints exactly one line."""

    def export(*flags, model="shapes"):
        directory = tmp_path_factory.mktemp("bundle") / "shapes bundle"
        command = [sys.executable, "-m", "boxrt", "export", "--model", model, "-o", directory]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BOXRT_CACHE", str(directory.with_name("cache")))
            process = subprocess.run([*command, *flags], capture_output=True, text=True)
        assert (process.returncode, process.stderr) == (0, "")
        assert process.stdout.startswith(f"{directory}: ")
        assert process.stdout.count("\n") == 1
        return directory

    return export


@pytest.fixture(scope="session")
def onnx_bundle(export_shapes):
    return export_shapes("--format", "onnx", "--dtype", "float32")


@pytest.fixture(scope="session")
def native_bundle(export_shapes, shallow_model):
    return export_shapes("--format", "native", "--device", "cpu", model=shallow_model)


@pytest.fixture(scope="session")
def native_cuda_bundle(export_shapes):
    return export_shapes("--format", "native", "--device", "cuda", "--dtype", "float32")


@pytest.fixture(scope="session")
def lvd_export(tmp_path_factory):
    """A small LVD model and its ONNX bundle, with phrases, in batches of two."""
    directory = tmp_path_factory.mktemp("lvd")
    torch.manual_seed(0)
    model = save_lvd(directory / "model").directory
    settings = SMALL_VIDEO | {"sampler": "dpmsolver++"}
    with pytest.MonkeyPatch.context() as patch:
        export_in_process(patch)
        bundle = boxrt.export(
            model, directory / "bundle", control="phrase", batch_size=2, **settings
        )
    return SimpleNamespace(model=model, bundle=bundle, settings=settings)


@pytest.fixture(scope="session")
def float16_export(tmp_path_factory):
    """A TensorRT bundle of an odd size, and the intermediate ONNX bundle that it was built from."""
    directory, write_engines = tmp_path_factory.mktemp("float16"), api.write_engines
    settings = {"width": 40, "height": 24, "num_frames": 5, "num_inference_steps": 3}

    def copy_onnx_and_write_engines(source, *arguments):
        shutil.copytree(source.directory, directory / "onnx")
        write_engines(source, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        export_in_process(patch)
        patch.setattr(api, "write_engines", copy_onnx_and_write_engines)
        patch.setenv("BOXRT_CACHE", str(directory / "cache"))
        options = {"format": "tensorrt", "cards": ["sm80", "sm89"], "batch_size": 2}
        engines = boxrt.export("shapes", directory / "tensorrt", **options, **settings)
    return SimpleNamespace(onnx=directory / "onnx", tensorrt=engines, settings=settings)


@pytest.fixture
def bundle_copy(onnx_bundle, tmp_path):
    """An ONNX bundle that a test may modify."""
    return shutil.copytree(onnx_bundle, tmp_path / "bundle_copy")


@pytest.fixture
def scene():
    return ShapeObject.create_random(np.random.default_rng(5))
