"""Real engines, which TensorRT-RTX builds with no GPU."""

import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import pytest
import tensorrt_rtx
import torch

import boxrt
from boxrt import BackendError, ExportError
from boxrt.bundle.directory import Bundle
from boxrt.bundle.tensorrt_library import TensorRT
from boxrt_export.subprocess_runner import run_in_subprocess
from boxrt_export.tensorrt.builder import build_engine, configure_rtx
from boxrt_export.tensorrt.toolchain import Toolchain
from boxrt_export.tensorrt.write import write_engines
from fidelity import compute_psnr
from support.bundles import FULL_TENSORRT, update_manifest_hashes

uses_onnx_bundle = pytest.mark.xdist_group("onnx")


@pytest.mark.xdist_group("float16")
def test_engines_are_built_for_sm80_and_sm89(float16_export):
    directory = float16_export.tensorrt
    bundle = Bundle.read(directory)
    bundle.check_hashes()
    manifest = bundle.manifest
    assert (manifest.format, manifest.dtype) == ("tensorrt", "float16")
    assert manifest.targets == ("sm80", "sm89")
    assert manifest.libraries["tensorrt_rtx"] == tensorrt_rtx.__version__
    assert not [name for name in manifest.files if name.endswith((".onnx", ".weights"))]
    assert manifest.files["step.engine"].size > 7e6  # the U-Net's weights alone
    for graph in manifest.graphs.values():
        plan = (directory / graph.file).read_bytes()
        assert [name for name in graph.tensors if name.encode() not in plan] == []

    with pytest.raises(BackendError, match="built for sm80, sm89: it needs such a GPU"):
        boxrt.load(directory, device="cpu")


def test_rtx_engines_require_user_allocated_memory():
    trt = TensorRT("tensorrt_rtx", ExportError)
    builder = tensorrt_rtx.Builder(trt.logger)
    configure_rtx(trt, config := builder.create_builder_config(), [80])
    assert config.get_flag(tensorrt_rtx.BuilderFlag.REQUIRE_USER_ALLOCATION)


@uses_onnx_bundle
def test_first_build_error_aborts_the_export(bundle_copy, tmp_path, capfd):
    model = onnx.load(bundle_copy / "step.onnx", load_external_data=False)
    model.graph.node[5].op_type = "Imaginary"
    onnx.save(model, bundle_copy / "step.onnx")
    update_manifest_hashes(bundle_copy)
    with pytest.raises(ExportError, match=r"could not read step\.onnx: .*Imaginary") as exc_info:
        boxrt.export(bundle_copy, tmp_path / "engines", format="tensorrt", cards=["sm80"])
    assert "\n" not in str(exc_info.value)
    assert list(tmp_path.iterdir()) == [bundle_copy]
    assert capfd.readouterr() == ("", "")  # including the condition engine, which was built


@uses_onnx_bundle
@pytest.mark.parametrize(
    ("fatal_signal", "message"),
    [(signal.SIGSEGV, r"died \(Segmentation fault\)"), (signal.SIGKILL, "memory ran out")],
)
def test_builder_crash_is_an_error(onnx_bundle, tmp_path, monkeypatch, fatal_signal, message):
    (tmp_path / "tensorrt_rtx.py").write_text(
        f"import os; os.kill(os.getpid(), {fatal_signal.value})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ExportError, match=message):
        boxrt.export(onnx_bundle, tmp_path / "engines", format="tensorrt", cards=["sm80"])
    assert not (tmp_path / "engines").exists()


@uses_onnx_bundle
def test_full_tensorrt_caches_timings_and_replaces_a_corrupt_cache(
    onnx_bundle, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(FULL_TENSORRT)
    engine = tmp_path / "encode.engine"
    build = partial(build_engine, "tensorrt", [80], onnx_bundle / "encode.onnx", engine)
    version = run_in_subprocess("build", build)
    (timings,) = Path(os.environ["BOXRT_CACHE"], "tensorrt").iterdir()
    assert timings.name == f"timings-TensorRT-{version}-sm80"
    timings.write_bytes(b"corrupt")
    engine.unlink()
    run_in_subprocess("build", build)
    assert engine.stat().st_size > 1e6
    assert timings.read_bytes() != b"corrupt"


@uses_onnx_bundle
def test_parser_that_skips_the_plugin_is_detected(onnx_bundle, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FULL_TENSORRT)
    bundle = Bundle.read(onnx_bundle)
    graphs = {"step": bundle.manifest.graphs["step"]}
    step_only = replace(bundle, manifest=bundle.manifest.model_copy(update={"graphs": graphs}))
    with pytest.raises(ExportError, match="did not use the box attention plugin"):
        write_engines(step_only, Toolchain("tensorrt", (80,), plugin=True), tmp_path)


@pytest.mark.gpu
def test_engine_for_the_local_gpu_matches_torch(export_shapes, shapes, scene):
    try:
        Toolchain.find(None)
    except boxrt.BoxrtError as error:
        pytest.skip(str(error))
    runtime = boxrt.load(export_shapes("--format", "tensorrt"))
    arguments = scene.prompt, scene.boxes, scene.render_first_frame()
    video, expected = (model.generate(*arguments, seed=3) for model in (runtime, shapes))
    assert (runtime.backend, runtime.dtype) == ("tensorrt", torch.float16)
    assert compute_psnr(video.frames, expected.frames) > 35
