"""An export is atomic, stops at its first error, and deletes no unrelated file."""

import json
import signal
import sys
import tempfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._inductor import config as inductor_config

import boxrt
from boxrt import ExportError, InputError
from boxrt_export import api
from boxrt_export.destination import atomic_write_bundle, list_files
from boxrt_export.tensorrt import toolchain
from boxrt_export.tensorrt.toolchain import Toolchain
from support.bundles import export_in_process
from support.layouts import save_i2vgen, save_lvd

uses_onnx_bundle = pytest.mark.xdist_group("onnx")
TINY_SIZE = {"width": 16, "height": 16, "num_frames": 1}


@pytest.fixture
def in_process_export(monkeypatch):
    """For validation errors, which occur before any work that needs a subprocess."""
    export_in_process(monkeypatch)


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in list_files(directory)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "coreml"}, "format: got 'coreml'; choose from onnx, tensorrt, native"),
        ({"dtype": "bfloat16"}, "dtype: got 'bfloat16'; choose from float16, float32"),
        ({"width": 60}, "width: got 60; it must be a multiple of 8"),
        ({"num_frames": 0}, "num_frames"),
        ({"seed": 1}, "seed: unknown keyword"),
        ({"batch_size": 0}, "batch_size"),
        ({"device": "cpu"}, "device: a bundle in onnx is given one when it is loaded"),
        ({"cards": ["sm80"]}, "cards: they are for the format tensorrt"),
        ({"format": "tensorrt", "cards": 7}, "cards: got '7'"),
        ({"plugin": False}, "plugin: it is for the format tensorrt"),
        ({"format": "native", "batch_size": 2}, "one video a call"),
        ({"format": "tensorrt", "cards": ["A100"]}, "cards: got 'A100'; give a compute"),
        ({"control": "magic"}, "control: got 'magic'"),
        ({"control": "phrase", "format": "native"}, "the C library takes no phrases"),
        ({"format": "tensorrt", "cards": ["sm80", "sm90"]}, "sm90 takes a build on that GPU"),
    ],
)
@pytest.mark.usefixtures("in_process_export")
def test_invalid_arguments_write_no_files(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        boxrt.export("shapes", tmp_path / "bundle", **arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("cards", ["sm89, SM_80", ["8.9", "80"], [80, 8.9], ("sm80,sm89", "sm80")])
def test_compute_capabilities_parse_in_common_formats(cards):
    assert Toolchain.find(cards) == Toolchain("tensorrt_rtx", (80, 89))


def test_export_command_passes_tensorrt_options(run_cli, tmp_path, monkeypatch):
    def fail_with_toolchain(model, export_config, directory):
        raise ExportError(repr(export_config.toolchain))

    monkeypatch.setattr(api, "write_bundle", fail_with_toolchain)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    flags = "--model", "shapes", "--format", "tensorrt", "--cards", "sm80,sm89"
    _, _, stderr = run_cli("export", *flags, "-o", tmp_path / "bundle")
    assert stderr == f"boxrt: {Toolchain('tensorrt_rtx', (80, 89))!r}\n"


def test_full_tensorrt_builds_only_for_the_local_gpu(monkeypatch):
    monkeypatch.setattr(toolchain, "find_spec", lambda module: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        toolchain.GpuInfo, "from_device", lambda device: toolchain.GpuInfo("A100", 80)
    )
    assert Toolchain.find(None) == Toolchain.find(["sm80"]) == Toolchain("tensorrt", (80,), True)
    assert not Toolchain.find(None, plugin=False).plugin
    assert Toolchain.find(["sm89"]) == Toolchain("tensorrt_rtx", (89,))
    monkeypatch.setattr(toolchain, "find_spec", lambda module: module == "tensorrt_rtx")
    monkeypatch.setattr(
        toolchain.GpuInfo, "from_device", lambda device: toolchain.GpuInfo("H100", 90)
    )
    with pytest.raises(ExportError, match=r"pip install '\.\[tensorrt\]'"):
        Toolchain.find(None)


def test_missing_exporter_is_reported_before_model_lookup(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ExportError, match=r"pip install '\.\[onnx\]'"):
        boxrt.export("no such model", tmp_path / "bundle")


def test_missing_compiler_is_reported_before_model_lookup(tmp_path):
    missing_compiler = inductor_config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing_compiler, pytest.raises(ExportError, match=r"needs a C\+\+ compiler"):
        boxrt.export("no such model", tmp_path / "bundle", format="native")


def test_temporary_directory_with_a_space_is_reported_before_model_lookup(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "my files"))
    with pytest.raises(ExportError, match="my files'; set TMPDIR"):
        boxrt.export("no such model", tmp_path / "bundle", format="native")


def test_unwritable_destination_is_reported_before_model_lookup(tmp_path, monkeypatch):
    for name in ("file", "full/notes.txt", "other/manifest.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = read_files(tmp_path)
    for name, message in {
        "file": "it is a file",
        "full": r"it contains notes\.txt, which no bundle manifest lists",
        "other": "manifest cannot be read",
        "absent/bundle": "create the directory",
        "here": "the working directory",
    }.items():
        with pytest.raises(InputError, match=message):
            boxrt.export("no such model", tmp_path / name)
    with pytest.raises(InputError, match="create the directory"):
        boxrt.export("~no such model", "~no such user/bundle")
    assert read_files(tmp_path) == before


@uses_onnx_bundle
def test_bundle_is_replaced_atomically_through_a_symlink(bundle_copy, tmp_path):
    (tmp_path / "link").symlink_to(bundle_copy)
    (bundle_copy / "tokenizer/.DS_Store").touch()
    bundle_copy.chmod(0o700)
    with atomic_write_bundle(tmp_path / "link") as temporary_directory:
        (temporary_directory / "new").write_bytes(b"new")
    assert read_files(bundle_copy) == {"new": b"new"}
    assert bundle_copy.stat().st_mode & 0o777 == 0o700
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle_copy", "link"]


@uses_onnx_bundle
def test_file_added_to_the_destination_during_export_is_kept(bundle_copy):
    with (
        pytest.raises(InputError, match=r"it contains video\.mp4"),
        atomic_write_bundle(bundle_copy),
    ):
        (bundle_copy / "video.mp4").write_bytes(b"mine")
    assert (bundle_copy / "video.mp4").read_bytes() == b"mine"


@uses_onnx_bundle
def test_interrupted_export_keeps_the_old_bundle(bundle_copy):
    def interrupt_export():
        with atomic_write_bundle(bundle_copy) as temporary_directory:
            (temporary_directory / "half").touch()
            raise KeyboardInterrupt

    before = read_files(bundle_copy.parent)
    with pytest.raises(KeyboardInterrupt):
        interrupt_export()
    assert read_files(bundle_copy.parent) == before


@uses_onnx_bundle
@pytest.mark.usefixtures("in_process_export")
def test_failed_export_starts_no_build_and_keeps_the_old_bundle(
    bundle_copy, model_directory, monkeypatch
):
    path = model_directory / "unet/diffusion_pytorch_model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    tensors["conv_out.bias"][0] = torch.nan
    save_file(tensors, path, {"format": "pt"})
    builds, before = [], read_files(bundle_copy.parent)
    monkeypatch.setattr(api, "write_engines", lambda *arguments: builds.append(arguments))
    with pytest.raises(ExportError, match="has corrupt weights"):
        boxrt.export(model_directory, bundle_copy, format="tensorrt", cards=["sm80"], **TINY_SIZE)
    assert builds == []
    assert read_files(bundle_copy.parent) == before


@pytest.mark.usefixtures("in_process_export")
def test_native_export_rejects_a_nonlinear_scheduler(model_directory, tmp_path):
    path = model_directory / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"clip_sample": True}))
    with pytest.raises(ExportError, match="has clip_sample on"):
        boxrt.export(model_directory, tmp_path / "bundle", format="native", **TINY_SIZE)


@pytest.mark.parametrize(
    ("save", "arguments", "message"),
    [
        (save_lvd, {"format": "native"}, "needs phrases, which the C library does not take"),
        (None, {"format": "native", "sampler": "lcm"}, "samples only with ddim, not lcm"),
        (save_i2vgen, {}, "no graph for a U-Net's image inputs"),
    ],
)
@pytest.mark.usefixtures("in_process_export")
def test_unsupported_export_is_rejected_with_the_reason(tmp_path, save, arguments, message):
    model = save(tmp_path / "model").directory if save else "shapes"
    with pytest.raises(ExportError, match=message):
        boxrt.export(model, tmp_path / "bundle", **arguments, **TINY_SIZE)


@uses_onnx_bundle
def test_bundle_as_source_is_accepted_only_for_tensorrt_builds(bundle_copy, tmp_path):
    with pytest.raises(InputError, match="is already a bundle"):
        boxrt.export(bundle_copy, tmp_path / "out", format="native")
    with pytest.raises(InputError, match=r"width: the bundle .* has fixed it"):
        boxrt.export(bundle_copy, tmp_path / "out", format="tensorrt", width=128)
    with pytest.raises(InputError, match="it is the model"):
        boxrt.export(bundle_copy, bundle_copy, format="tensorrt")
