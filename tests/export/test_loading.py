"""A corrupt, incompatible or incorrect bundle is rejected when it loads."""

import os
import sys

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

import boxrt
from boxrt import BackendError, InputError, ModelError
from boxrt.bundle import loading
from boxrt.bundle.directory import Bundle
from boxrt.diagnostics.doctor import run_checks
from boxrt.hub.weights_spec import WeightsSpec
from support.bundles import edit_manifest, flip_one_byte, update_manifest_hashes

pytestmark = pytest.mark.xdist_group("onnx")


def load_on_cpu(directory, **arguments):
    return boxrt.load(directory, **{"device": "cpu"} | arguments)


@pytest.mark.parametrize("name", ["step.weights", "decode.onnx", "tokenizer/tokenizer.json"])
def test_truncated_or_missing_file_is_reported(bundle_copy, name):
    os.truncate(bundle_copy / name, 1000)
    with pytest.raises(ModelError, match=f"corrupt: {name} has 1,000 bytes, not"):
        load_on_cpu(bundle_copy)
    (bundle_copy / name).unlink()
    with pytest.raises(ModelError, match=f"corrupt: {name} is missing"):
        load_on_cpu(bundle_copy)


def test_modified_file_is_detected_after_a_successful_load(bundle_copy):
    load_on_cpu(bundle_copy)
    flip_one_byte(bundle_copy / "step.weights")
    with pytest.raises(ModelError, match=r"step\.weights has changed"):
        load_on_cpu(bundle_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "novelty": 1}, "has version 2, and this boxrt reads version 1"),
        ({"format": "coreml"}, "format: Input should be"),
        ({"graphs": {}}, "lists no condition graph"),
        ({"files": {}}, r"does not list the file sample\.safetensors"),
        ({"files": {"../secret": {"size": 1, "sha256": ""}}}, "should match pattern"),
        ({"batch_size": 2}, "its graphs take 1 video"),
    ],
)
def test_invalid_manifest_is_rejected(bundle_copy, changes, message):
    edit_manifest(bundle_copy, **changes)
    with pytest.raises(ModelError, match=message):
        load_on_cpu(bundle_copy)


def test_truncated_manifest_is_rejected(bundle_copy):
    os.truncate(bundle_copy / "manifest.json", 100)
    with pytest.raises(ModelError, match=r"cannot read manifest\.json"):
        load_on_cpu(bundle_copy)


def test_different_gpu_architecture_is_rejected(bundle_copy, monkeypatch):
    edit_manifest(bundle_copy, targets=["sm80", "sm89"])
    monkeypatch.setattr(loading, "resolve_device", torch.device)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    with pytest.raises(BackendError, match="built for sm80, sm89: H100 is sm90; export one for it"):
        load_on_cpu(bundle_copy, device="cuda")


def test_loaded_bundle_does_not_depend_on_its_files(bundle_copy):
    runtime, image = load_on_cpu(bundle_copy), np.full((64, 64, 3), 200, np.uint8)
    before = runtime.generate("a ball", None, image, seed=1, num_inference_steps=1)
    for path in bundle_copy.glob("*.*"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    after = runtime.generate("a ball", None, image, seed=1, num_inference_steps=1)
    assert np.array_equal(after.frames, before.frames)


def test_step_graph_that_ignores_boxes_is_rejected_on_every_load(bundle_copy):
    model = onnx.load(bundle_copy / "step.onnx", load_external_data=False)
    model.functions[0].node[-1].input[1:] = "own_key", "own_value"
    onnx.save(model, bundle_copy / "step.onnx")
    update_manifest_hashes(bundle_copy)
    for _ in range(2):
        with pytest.raises(
            BackendError, match=r"does not reproduce .* prediction has relative error"
        ):
            load_on_cpu(bundle_copy)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("image_latent", lambda x: x * 1.05, "image_latent has relative error 4.8%"),
        ("frames", lambda x: x.flip(-1), "frames has relative error"),
        ("latents", lambda x: x * np.nan, "prediction has relative error nan%"),
        ("frame_latents", lambda x: x * np.inf, "not finite"),
    ],
)
def test_each_graph_is_verified_against_the_sample(bundle_copy, name, change, message):
    sample = {key: x.clone() for key, x in load_file(bundle_copy / "sample.safetensors").items()}
    save_file(sample | {name: change(sample[name])}, bundle_copy / "sample.safetensors")
    update_manifest_hashes(bundle_copy)
    with pytest.raises(BackendError, match=message):
        load_on_cpu(bundle_copy)


def test_verification_runs_once_per_device(onnx_bundle, monkeypatch):
    calls = []
    monkeypatch.setattr(loading, "find_sample_mismatch", lambda *arguments: calls.append("sample"))
    monkeypatch.setattr(Bundle, "check_hashes", lambda bundle: calls.append("hashes"))
    load_on_cpu(onnx_bundle)
    load_on_cpu(onnx_bundle)
    monkeypatch.setattr(loading, "_get_hardware_name", lambda device: "another GPU")
    load_on_cpu(onnx_bundle)
    assert calls == ["hashes", "sample", "sample"]


def test_doctor_repeats_the_verification(onnx_bundle, monkeypatch):
    def run_doctor():
        return list(run_checks(WeightsSpec(onnx_bundle), {}, "cpu", None, "auto"))

    assert run_doctor()[-1].status == "ok"
    monkeypatch.setattr(loading, "find_sample_mismatch", lambda *arguments: "sample mismatch")
    with pytest.raises(BackendError, match="sample mismatch"):
        run_doctor()


def test_unwritable_cache_is_not_an_error(onnx_bundle, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BOXRT_CACHE", str(tmp_path / "file"))
    assert load_on_cpu(onnx_bundle).backend == "onnxruntime"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "tensorrt"}, "runs only on 'onnxruntime'"),
        ({"backend": "torch"}, "runs only on 'onnxruntime'"),
        ({"dtype": "float16"}, "was exported in float32"),
        ({"adapter": "shapes"}, "adapter: .* cannot take one"),
        ({"lora": "mcm-laion"}, "lora: .* cannot take one"),
        ({"attention": "xformers"}, "attention: got 'xformers'"),
    ],
)
def test_options_fixed_at_export_cannot_be_overridden(onnx_bundle, arguments, message):
    with pytest.raises(InputError, match=message):
        load_on_cpu(onnx_bundle, **arguments)


def test_missing_library_error_names_its_extra(onnx_bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BackendError, match=r"pip install '\.\[onnx\]'"):
        load_on_cpu(onnx_bundle)


def test_pipeline_with_an_unrelated_manifest_is_not_a_bundle(model_directory):
    (model_directory / "manifest.json").write_text("[]")
    assert load_on_cpu(model_directory).backend == "torch"
