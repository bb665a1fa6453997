"""Each sampler: its timesteps, and its videos, unbatched and batched."""

import json

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, LCMScheduler

from boxrt import InputError, ModelError, Request
from boxrt.families.unet3d.scheduler import (
    DiffusionSchedule,
    create_scheduler,
    deserialize_scheduler,
    serialize_scheduler,
)
from fidelity import compute_psnr
from shape_scenes import ShapeObject
from support.compare import relative_error

SAMPLERS = "ddim", "dpmsolver++", "lcm"
# Like ModelScope's, it has no timestep_spacing.
BASE_CONFIG = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
}


@pytest.mark.parametrize("spacing", ["leading", "trailing"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_supported_step_count_gives_distinct_timesteps(sampler, spacing):
    schedule = DDIMScheduler(timestep_spacing=spacing)
    counts = [
        steps
        for steps in range(1, 1001)
        if DiffusionSchedule(schedule).supports_steps(sampler, steps)
    ]
    assert counts[:50] == list(range(1, 51))
    for steps in counts:
        timesteps = DiffusionSchedule(schedule).create_solver(sampler, steps).timesteps
        assert len(timesteps) == steps
        assert timesteps.min() >= 0
        assert (timesteps.diff() < 0).all()


@pytest.mark.parametrize("skipped", [0, 3])
@pytest.mark.parametrize("zero_snr", [False, True])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_exact_predictions_recover_the_clean_latents(sampler, zero_snr, skipped):
    """This holds only if `noise_levels` match the scheduler's own."""
    schedule = DDIMScheduler(
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        rescale_betas_zero_snr=zero_snr,
    )
    solver = DiffusionSchedule(schedule).create_solver(sampler, 10, skipped, [torch.Generator()])
    clean_latents, noise = torch.randn(2, 1, 4, 2, 3, 3)
    latents = solver.add_noise(clean_latents, noise, 0)
    for step, (alpha, sigma) in enumerate(solver.noise_levels[:-1]):
        velocity = (alpha * latents - clean_latents) / sigma
        latents = solver.step(velocity, step, latents)
    assert len(solver.timesteps) == 10 - skipped
    assert relative_error(latents, clean_latents) < 1e-3


def test_dpm_solver_timesteps_match_diffusers(shapes):
    reference = DPMSolverMultistepScheduler.from_config(shapes.preprocessor.scheduler.config)
    reference.set_timesteps(25)
    assert torch.equal(
        shapes.preprocessor.noise_schedule.create_solver("dpmsolver++", 25).timesteps,
        reference.timesteps,
    )


@pytest.mark.parametrize(
    ("sampler", "explicit"),
    [
        ("dpmsolver++", {}),
        ("dpmsolver++", {"timestep_spacing": "leading"}),
        ("dpmsolver++", {"timestep_spacing": "trailing"}),
        ("dpmsolver++", {"use_karras_sigmas": True}),
        ("dpmsolver++", {"solver_order": 3, "final_sigmas_type": "sigma_min"}),
        ("dpmsolver++", {"thresholding": True, "sample_max_value": 2.0}),
        ("lcm", {}),
        ("lcm", {"original_inference_steps": 100, "timestep_scaling": 0.01}),
        ("lcm", {"clip_sample": True}),
    ],
    ids=str,
)
def test_explicit_config_values_match_diffusers_also_in_a_bundle(sampler, explicit):
    config = BASE_CONFIG | explicit
    if sampler == "lcm":
        reference = LCMScheduler.from_config({"timestep_scaling": 4.0} | config)
    else:
        reference = DPMSolverMultistepScheduler.from_config(config)
    reference.set_timesteps(6)
    noise, *predictions = torch.randn(7, 1, 4, 2, 3, 3)
    expected, generator = noise, torch.Generator()
    for timestep, prediction in zip(reference.timesteps, predictions, strict=True):
        expected = reference.step(prediction, timestep, expected, generator=generator).prev_sample

    scheduler = create_scheduler(config)
    bundled = deserialize_scheduler(json.loads(json.dumps(serialize_scheduler(scheduler))))
    for schedule in scheduler, bundled:
        DiffusionSchedule(schedule).validate_steps(sampler, 6)
        solver, actual = (
            DiffusionSchedule(schedule).create_solver(sampler, 6, generators=[torch.Generator()]),
            noise,
        )
        for step, prediction in enumerate(predictions):
            actual = solver.step(prediction, step, actual)
        assert torch.equal(solver.timesteps, reference.timesteps)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("spacing", "expected"), [("leading", [999, 666, 333]), ("trailing", [999, 666, 332])]
)
def test_bundle_without_implicit_keys_keeps_its_timesteps(spacing, expected):
    stored = BASE_CONFIG | {"timestep_spacing": spacing, "use_karras_sigmas": True}
    assert (
        DiffusionSchedule(deserialize_scheduler(stored))
        .create_solver("dpmsolver++", 3)
        .timesteps.tolist()
        == expected
    )


def test_step_limits_follow_the_explicit_config():
    explicit = {"timestep_spacing": "leading", "original_inference_steps": 20}
    schedule = create_scheduler(BASE_CONFIG | explicit)
    for sampler, steps in ("dpmsolver++", 500), ("lcm", 21):
        with pytest.raises(InputError, match=f"{steps} steps do not fit .* use {steps - 1}$"):
            DiffusionSchedule(schedule).validate_steps(sampler, steps)


def test_invalid_config_value_is_a_model_error():
    schedule = create_scheduler(BASE_CONFIG | {"solver_type": "unknown"})
    with pytest.raises(ModelError, match=r"invalid for the sampler dpmsolver\+\+: unknown"):
        DiffusionSchedule(schedule).validate_steps("dpmsolver++", 10)


@pytest.mark.parametrize("sampler", SAMPLERS[1:])
def test_objects_reach_their_boxes_batched_and_unbatched(shapes, sampler):
    scenes = [ShapeObject.create_random(np.random.default_rng(seed)) for seed in range(3)]
    requests = [
        Request(
            x.prompt,
            x.boxes,
            x.render_first_frame(),
            seed=7,
            sampler=sampler,
            num_inference_steps=8,
            num_frames=4,
        )
        for x in scenes
    ]
    videos = shapes.generate_batch(requests)
    assert (
        np.mean([x.compute_last_frame_iou(video) for x, video in zip(scenes, videos, strict=True)])
        > 0.7
    )
    assert compute_psnr(shapes.generate_batch(requests[1:2])[0].frames, videos[1].frames) > 55


def test_explicit_latents_do_not_change_the_per_step_noise(shapes):
    options = {"seed": 1, "sampler": "lcm", "num_inference_steps": 3, "num_frames": 2}
    noise = torch.randn(1, 8, 2, 8, 8, generator=torch.Generator().manual_seed(1))
    video = shapes.generate("a ball", latents=noise, **options)
    assert np.array_equal(video.frames, shapes.generate("a ball", **options).frames)
