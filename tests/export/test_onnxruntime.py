"""Bundles generate the same videos as their source models."""

import shutil
import sys
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import torch

import boxrt
from boxrt import BackendError, InputError, Request, Track
from boxrt.bundle.directory import Bundle
from boxrt.bundle.onnxruntime import load_graphs
from fidelity import compute_psnr
from support.layouts import PROMPT, TRACKS

uses_onnx_bundle = pytest.mark.xdist_group("onnx")


@pytest.fixture(scope="module")
def runtime(onnx_bundle, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXRT_CACHE", str(tmp_path_factory.mktemp("cache")))
        return boxrt.load(onnx_bundle, device="cpu")


@uses_onnx_bundle
def test_video_with_boxes_and_first_frame_matches_torch(runtime, shapes, scene):
    arguments = scene.prompt, scene.boxes, scene.render_first_frame()
    options = {"seed": 3, "num_inference_steps": 6}
    video, expected = (model.generate(*arguments, **options) for model in (runtime, shapes))
    assert (runtime.backend, runtime.defaults) == ("onnxruntime", shapes.defaults)
    assert compute_psnr(video.frames, expected.frames) > 40
    assert scene.compute_last_frame_iou(video) > 0.6


@uses_onnx_bundle
def test_options_other_than_size_may_differ_from_the_export(runtime, shapes, scene):
    requests = [
        Request("a blue block", seed=1, num_inference_steps=2, guidance_scale=1),
        Request(scene.prompt, scene.boxes, seed=2, num_inference_steps=3, guidance_scale=5),
        Request("a ball", negative_prompt="a white background", seed=3, num_inference_steps=3),
    ]
    videos, expected = runtime.generate_batch(requests), shapes.generate_batch(requests)
    assert min(compute_psnr(a.frames, b.frames) for a, b in zip(videos, expected, strict=True)) > 40


@uses_onnx_bundle
@pytest.mark.parametrize("sampler", ["ddim", "dpmsolver++", "lcm"])
def test_bundle_supports_drag_with_every_sampler(runtime, shapes, scene, sampler):
    arguments = scene.prompt, scene.boxes, scene.render_first_frame()
    options = {"seed": 1, "control": "drag", "sampler": sampler, "num_inference_steps": 4}
    video, expected = (model.generate(*arguments, **options) for model in (runtime, shapes))
    assert compute_psnr(video.frames, expected.frames) > 40


@uses_onnx_bundle
def test_unexported_control_method_is_rejected_with_a_suggested_fix(runtime, scene):
    with pytest.raises(InputError, match="exported without it; export with control='phrase'"):
        runtime.generate(scene.prompt, scene.boxes, control="phrase")


@pytest.mark.xdist_group("lvd")
def test_lvd_bundle_supports_every_control_method(lvd_export):
    """One step graph replaces the engine's two, and no input leaks between requests."""
    model, bundle, size = lvd_export.model, lvd_export.bundle, lvd_export.settings
    image = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    requests = [
        Request(PROMPT, TRACKS, seed=1, **size),
        Request(PROMPT, TRACKS[:1], seed=2, **size),
        Request(PROMPT, TRACKS, seed=3, control="phrase", **size),
        Request(PROMPT, seed=4, **size),
        Request(PROMPT, TRACKS[:1], image, seed=5, control="drag", **size),
    ]
    videos, expected = (
        boxrt.load(x, device="cpu").generate_batch(requests) for x in (bundle, model)
    )
    assert [video.control for video in videos] == ["adapter", "adapter", "phrase", None, "drag"]
    assert min(compute_psnr(a.frames, b.frames) for a, b in zip(videos, expected, strict=True)) > 50


@uses_onnx_bundle
def test_request_from_a_callback_does_not_affect_the_outer_request(runtime, scene):
    def interrupt(process, total):
        runtime.generate("a blue block", None, scene.render_first_frame(), num_inference_steps=1)

    options = {"seed": 1, "num_inference_steps": 2}
    expected = runtime.generate(scene.prompt, scene.boxes, **options)
    interrupted = runtime.generate(scene.prompt, scene.boxes, on_step=interrupt, **options)
    assert np.array_equal(interrupted.frames, expected.frames)


@uses_onnx_bundle
def test_telemetry_is_disabled_before_onnxruntime_is_imported(onnx_bundle, tmp_path, monkeypatch):
    """Uses a stub of the library, so that no telemetry is sent even if the test fails."""
    (tmp_path / "onnxruntime.py").write_text(
        "import os; raise SystemExit(f'disabled: {os.environ.get(\"ORT_DISABLE_TELEMETRY\")}')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with pytest.raises(SystemExit, match=r"^disabled: 1$"):
        boxrt.load(onnx_bundle, device="cpu")


@uses_onnx_bundle
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 128}, "width: got 128, .* generates only 16 frames of 64x64"),
        ({"num_frames": 8}, "num_frames: got 8"),
        ({"latents": np.zeros((1, 8, 16, 4, 8))}, "height: got 32"),
    ],
)
def test_different_size_is_rejected(runtime, options, message):
    with pytest.raises(InputError, match=message):
        runtime.generate("a ball", **options)


@pytest.mark.xdist_group("float16")
def test_batched_float16_bundle_of_odd_size_matches_torch(float16_export, shapes, scene):
    bundle, size = float16_export.onnx, float16_export.settings
    requests = [
        Request(scene.prompt, scene.boxes, seed=1, **size),
        Request("a blue block", None, scene.render_first_frame(), seed=2, guidance_scale=4, **size),
        Request("a green ball", scene.boxes, seed=3, **size),
        Request("a cyan ball", scene.boxes, seed=4, guidance_scale=1, **size),
    ]
    videos = boxrt.load(bundle, device="cpu").generate_batch(requests)
    for video, expected in zip(videos, shapes.generate_batch(requests), strict=True):
        assert compute_psnr(video.frames, expected.frames) > 40


@pytest.mark.slow
def test_bundle_without_control_module_or_guidance(model_directory, scene, tmp_path):
    shutil.rmtree(model_directory / "boximator")
    options = {"num_frames": 1, "num_inference_steps": 4, "guidance_scale": 1}
    bundle = boxrt.export(model_directory, tmp_path / "plain", **options)
    assert list(Bundle.read(bundle).manifest.graphs["condition"].inputs) == [
        "prompt_ids",
        "region_boxes",
        "region_words",
    ]
    assert Bundle.read(bundle).manifest.model == model_directory.name

    video = boxrt.generate(scene.prompt, model=bundle, device="cpu", seed=1)
    expected = boxrt.load(model_directory, device="cpu").generate(scene.prompt, seed=1, **options)
    assert compute_psnr(video.frames, expected.frames) > 40
    video = boxrt.generate(
        scene.prompt, [Track({0: scene.start}, phrase=scene.phrase)], model=bundle, device="cpu"
    )
    assert video.control == "phrase"
    with pytest.raises(InputError, match="has no control module"):
        boxrt.generate(scene.prompt, [{0: scene.start}], model=bundle, device="cpu")
    with pytest.raises(InputError, match="exported with no negative branch"):
        boxrt.generate(scene.prompt, model=bundle, device="cpu", guidance_scale=2)


@uses_onnx_bundle
def test_provider_initialization_failure_is_an_error(onnx_bundle, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda session: [])
    with pytest.raises(BackendError, match="could not start on 'cpu'"):
        boxrt.load(onnx_bundle, device="cpu")


@uses_onnx_bundle
def test_cuda_libraries_are_preloaded_before_a_session_is_created(onnx_bundle, monkeypatch):
    library = Mock(wraps=onnxruntime)
    library.get_available_providers.return_value = ["CUDAExecutionProvider"]
    library.preload_dlls.return_value = None
    library.InferenceSession.side_effect = RuntimeError("no GPU")
    monkeypatch.setitem(sys.modules, "onnxruntime", library)
    with pytest.raises(BackendError, match="no GPU"):
        load_graphs(Bundle.read(onnx_bundle), {}, torch.device("cuda", 0))
    calls = [name for name, *_ in library.method_calls]
    assert calls.index("preload_dlls") < calls.index("InferenceSession")


@uses_onnx_bundle
@pytest.mark.gpu
def test_cuda_provider_matches_torch(onnx_bundle, shapes, scene):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        with pytest.raises(BackendError, match="onnx-gpu extra"):
            boxrt.load(onnx_bundle, device="cuda")
        pytest.skip("needs onnxruntime-gpu")
    arguments = scene.prompt, scene.boxes, scene.render_first_frame()
    video = boxrt.load(onnx_bundle, device="cuda").generate(*arguments, seed=3)
    assert compute_psnr(video.frames, shapes.generate(*arguments, seed=3).frames) > 40
