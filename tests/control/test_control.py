"""End-to-end videos: against independent samplers, and against their boxes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import boxrt
from boxrt import Request, Scene, Track
from boxrt.perception.boxes import compute_iou
from boxrt.perception.color_detector import find_color_box
from fidelity import compute_psnr
from random_model import random_model
from shape_scenes import ShapeObject

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("backend", "device"),
    [("torch", "cpu"), ("reference", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)],
)
def test_shapes_matches_the_sampler_it_was_trained_with(backend, device, disable_tf32):
    """The stored videos come from tests/data/generate_shapes_oracle.py, in plain diffusers."""
    oracle = np.load(ROOT / "tests/data/shapes_oracle.npz")
    prompt = "a red ball and a blue block on a white background"
    tracks = [
        Track({0: (0.05, 0.05, 0.35, 0.35), -1: (0.6, 0.05, 0.95, 0.4)}, color=(0.9, 0.2, 0.1)),
        Track({0: (0.6, 0.65, 0.9, 0.95), -1: (0.1, 0.6, 0.4, 0.9)}, color=(0.1, 0.4, 0.8)),
    ]
    noise = np.random.default_rng(5).standard_normal((1, 8, 16, 8, 8), dtype=np.float32)
    videos = boxrt.load("shapes", backend=backend, device=device, dtype="float32").generate_batch(
        Request(prompt, tracks, image, latents=noise, num_inference_steps=12, control="adapter")
        for image in (None, oracle["first_frame"])
    )
    assert compute_psnr(videos[0].frames, oracle["boxes"]) > 40
    assert compute_psnr(videos[1].frames, oracle["boxes_and_first_frame"]) > 40


@pytest.mark.parametrize("guidance", [9, 1])
def test_model_without_a_control_module_matches_diffusers(tmp_path, guidance):
    """At ModelScope's schedule, with epsilon prediction, from a directory that diffusers saved."""
    from diffusers import TextToVideoSDPipeline

    model = random_model("small", with_control=False)
    pipeline = TextToVideoSDPipeline(
        model.vae, model.text_encoder, model.tokenizer, model.unet, model.scheduler
    )
    pipeline.save_pretrained(tmp_path)
    settings = {
        "negative_prompt": "a block" if guidance > 1 else None,
        "num_inference_steps": 5,
        "guidance_scale": guidance,
        "num_frames": 3,
        "width": 56,
        "height": 40,
    }
    generator = torch.Generator().manual_seed(3)
    expected = pipeline("a red ball", generator=generator, **settings).frames[0]
    video = boxrt.load(tmp_path, device="cpu").generate("a red ball", seed=3, **settings)
    assert expected.std() > 0.05
    assert compute_psnr(video.frames, (255 * expected).round()) > 50


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (8, {"num_inference_steps": 8, "num_frames": 4}),
        pytest.param(60, {}, marks=pytest.mark.slow),
    ],
    ids=["few", "many"],
)
@pytest.mark.parametrize("inputs", ["text", "boxes", "boxes and first frame"])
def test_objects_end_in_their_boxes(shapes, inputs, count, options):
    rng = np.random.default_rng(2027)
    scenes = [ShapeObject.create_random(rng) for _ in range(count)]
    videos = shapes.generate_batch(
        Request(
            scene.prompt,
            scene.boxes if "boxes" in inputs else None,
            scene.render_first_frame() if "first frame" in inputs else None,
            seed=seed,
            **options,
        )
        for seed, scene in enumerate(scenes)
    )
    mean_iou = np.mean(
        [scene.compute_last_frame_iou(video) for scene, video in zip(scenes, videos, strict=True)]
    )
    print(f"{inputs}: last-frame IoU {mean_iou:.3f}")
    assert mean_iou < 0.3 if inputs == "text" else mean_iou >= 0.8


@pytest.mark.parametrize("example", ["end_box", "growing", "path", "entering", "two_objects"])
def test_example_objects_stay_inside_their_boxes(shapes, example):
    scene = Scene.load(ROOT / "examples" / f"{example}.json")
    phrases = [track.phrase for track in scene.tracks]
    video = shapes.generate(
        f"{' and '.join(phrases)} on a white background", scene, seed=7, num_inference_steps=12
    )
    for index, phrase in enumerate(phrases):
        detected = np.array(
            [find_color_box(phrase.split()[1], frame) for frame in video.frames[4:]]
        )
        boxes = video.boxes.boxes[4:, index]
        assert (detected[:, :2] > boxes[:, :2] - 0.05).all()
        assert (detected[:, 2:] < boxes[:, 2:] + 0.05).all()
        assert compute_iou(detected[-1], boxes[-1]) > 0.7


def test_pixel_boxes_are_cropped_with_the_first_frame(shapes):
    scene = ShapeObject(
        "block", "red", "white", np.array([0.1, 0.1, 0.4, 0.4]), np.array([0.5, 0.5, 0.9, 0.9])
    )
    image = Image.new("RGB", (400, 200), "black")
    image.paste(scene.render_first_frame().resize((200, 200)), (100, 0))
    pixel_scene = Scene([{0: (120, 20, 180, 80), -1: (200, 100, 280, 180)}], units="pixels")
    video = shapes.generate(scene.prompt, pixel_scene, image, seed=0, num_inference_steps=12)
    assert compute_psnr(video.frames[0], np.asarray(scene.render_first_frame())) > 25
    assert scene.compute_last_frame_iou(video) > 0.8
