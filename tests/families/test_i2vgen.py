"""The I2VGen-XL layout against diffusers' pipeline."""

import numpy as np
import pytest
import torch
from diffusers import I2VGenXLPipeline
from PIL import Image

import boxrt
from boxrt import InputError, ModelError, Request
from fidelity import compute_psnr
from support.kernels import compute_kernel_error
from support.layouts import PROMPT, SMALL_VIDEO, TRACKS, save_control, save_i2vgen

IMAGE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    torch.manual_seed(0)
    return save_i2vgen(tmp_path_factory.mktemp("i2vgen"))


@pytest.fixture(scope="module")
def runtime(saved_model):
    return boxrt.load(saved_model.directory, device="cpu")


@pytest.mark.parametrize(
    ("backend", "device", "guidance"),
    [
        ("torch", "cpu", 9),
        ("torch", "cpu", 1),
        ("reference", "cpu", 9),
        pytest.param("triton", "cuda", 9, marks=pytest.mark.gpu),
    ],
)
def test_video_matches_diffusers(saved_model, monkeypatch, disable_tf32, backend, device, guidance):
    settings = SMALL_VIDEO | {"guidance_scale": guidance, "width": 16}
    image, pipeline = Image.fromarray(IMAGE[:, :16]), I2VGenXLPipeline(**saved_model.components)
    # The pipeline looks for a layer where older transformers kept it.
    monkeypatch.setitem(vars(saved_model.text_encoder), "text_model", saved_model.text_encoder)
    torch.manual_seed(3)  # the image latent is then sampled right after the noise
    noise = torch.randn(1, 4, 3, 2, 2)
    frames = pipeline(PROMPT, image, target_fps=12, latents=noise, output_type="np", **settings)[0]

    runtime = boxrt.load(saved_model.directory, backend=backend, device=device, dtype="float32")
    video = runtime.generate(PROMPT, None, image, seed=3, fps=12, **settings)
    assert compute_psnr(video.frames, (255 * frames[0]).round()) > 55


def test_image_encoder_input_is_the_center_crop_as_in_diffusers(saved_model, runtime):
    image = Image.fromarray(IMAGE).resize((96, 64), Image.Resampling.BICUBIC)
    square = image.crop((16, 0, 80, 64)).resize((16, 16), Image.Resampling.BILINEAR)
    pipeline = I2VGenXLPipeline(**saved_model.components)
    pipeline._guidance_scale = 1
    actual = runtime._runner._conditioning_encoder.image(torch.tensor(np.asarray(image))[None])
    torch.testing.assert_close(actual, pipeline._encode_image(square, "cpu", 1), atol=0.02, rtol=0)


def test_box_layers_attach_and_run_through_the_kernels(saved_model, tmp_path, disable_tf32):
    adapter = save_control(saved_model.unet, tmp_path)
    assert compute_kernel_error(saved_model.directory, "adapter", adapter) < 1e-4


@pytest.mark.parametrize("control", ["adapter", "phrase", "drag"])
def test_every_control_method_changes_the_video(saved_model, tmp_path, control):
    adapter = save_control(saved_model.unet, tmp_path)
    engine, reference = (
        boxrt.load(saved_model.directory, adapter=adapter, backend=name, device="cpu")
        for name in ("torch", "reference")
    )
    arguments, options = (PROMPT, TRACKS[:1], IMAGE), SMALL_VIDEO | {"seed": 1, "control": control}
    video = engine.generate(*arguments, **options)
    assert compute_psnr(video.frames, reference.generate(*arguments, **options).frames) > 55
    assert (
        compute_psnr(
            video.frames, engine.generate(PROMPT, None, IMAGE, seed=1, **SMALL_VIDEO).frames
        )
        < 45
    )


def test_each_request_in_a_batch_uses_its_own_image_and_fps(runtime):
    requests = [
        Request(PROMPT, None, image, seed=1, fps=fps, **SMALL_VIDEO)
        for image, fps in ((IMAGE, 8), (np.zeros_like(IMAGE), 8), (IMAGE, 24))
    ]
    videos = runtime.generate_batch(requests)
    for video, request in zip(videos, requests, strict=True):
        assert compute_psnr(video.frames, runtime.generate_batch([request])[0].frames) > 55
    assert all(compute_psnr(videos[0].frames, other.frames) < 45 for other in videos[1:])


def test_first_frame_is_required(runtime):
    with pytest.raises(InputError, match=r"first_frame: .* animates an image"):
        runtime.generate(PROMPT, **SMALL_VIDEO)


def test_missing_component_is_reported(tmp_path):
    (save_i2vgen(tmp_path).directory / "feature_extractor/preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match="lacks feature_extractor/preprocessor_config"):
        boxrt.load(tmp_path, device="cpu")
