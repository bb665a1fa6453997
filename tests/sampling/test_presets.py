"""Presets: which steps run the U-Net, and their fidelity to the exact video."""

import numpy as np
import pytest
import torch

from boxrt import Request
from boxrt.control.inputs import ControlInputs, ControlWindow
from boxrt.sampling.presets import compute_stride, with_extrapolation
from fidelity import compute_psnr
from presets import compute_psnr_in_boxes
from shape_scenes import ShapeScene


def test_extrapolation_is_exact_for_linear_predictions_and_resets_when_control_changes():
    executed_steps = []

    def compute_exact(step):
        return torch.tensor([2.0 * step + (100 if step < 7 else 0)])

    inputs = ControlInputs(windows={"adapter": ControlWindow(range(7))})
    step_parameters = inputs.create_step_parameters(torch.arange(15))
    predict = with_extrapolation(
        lambda latents, step: executed_steps.append(step) or compute_exact(step), step_parameters, 3
    )
    inexact_steps = [
        step for step in range(15) if not torch.allclose(predict(None, step), compute_exact(step))
    ]
    assert executed_steps == [0, 3, 6, 7, 10, 13]
    assert inexact_steps == [1, 2, 8, 9]  # only one earlier prediction is available


def test_stride_shrinks_with_the_step_count():
    assert [compute_stride("draft", steps) for steps in (4, 11, 12, 25, 50, 1000)] == [
        1,
        1,
        2,
        4,
        7,
        7,
    ]


def test_presets_approximate_exact_and_fast_outperforms_fewer_steps(shapes):
    rng = np.random.default_rng(2027)
    scenes = [ShapeScene.create_random(rng, count) for count in (1, 2)]

    def generate_videos(steps=50, **options):
        return shapes.generate_batch(
            Request(x.prompt, x.boxes, seed=1, num_inference_steps=steps, num_frames=4, **options)
            for x in scenes
        )

    def compute_mean_psnr(videos):
        return np.mean(list(map(compute_psnr_in_boxes, videos, exact, scenes)))

    def compute_mean_iou(videos):
        return np.mean(list(map(ShapeScene.compute_last_frame_iou, scenes, videos)))

    exact, fast, draft = (
        generate_videos(),
        generate_videos(preset="fast"),
        generate_videos(preset="draft"),
    )
    assert (
        np.inf
        > compute_mean_psnr(fast)
        > max(28, compute_mean_psnr(generate_videos(steps=17)), compute_mean_psnr(draft))
    )
    assert compute_mean_iou(fast) > compute_mean_iou(exact) - 0.02
    assert compute_mean_iou(draft) > compute_mean_iou(exact) - 0.05


@pytest.mark.parametrize("control", ["phrase", "drag"])
def test_each_request_in_a_batch_uses_its_own_preset(shapes, control):
    scene = ShapeScene.create_random(np.random.default_rng(1), 1)
    options = {"seed": 1, "num_frames": 2, "num_inference_steps": 18, "sampler": "dpmsolver++"}
    arguments = scene.prompt, scene.boxes, scene.render_first_frame()
    requests = [Request(*arguments, control=control, preset=x, **options) for x in (None, "fast")]
    exact, fast = shapes.generate_batch(requests)
    assert np.array_equal(fast.frames, shapes.generate_batch(requests[1:])[0].frames)
    assert 28 < compute_psnr(fast.frames, exact.frames) < np.inf
