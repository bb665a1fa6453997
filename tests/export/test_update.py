"""The native runtime's step table and update graph reproduce the sampler."""

from dataclasses import replace

import pytest
import torch
from diffusers import DDIMScheduler

from boxrt.bundle.manifest import TensorType
from boxrt.families.unet3d.boximator import ControlConfig
from boxrt.generation_config import GenerationConfig
from boxrt.sampling.constraints import FrameConstraint, SamplingState
from boxrt.sampling.sampler import sample
from boxrt_export.native.update import compute_step_table, trace_update
from support.compare import relative_error


@pytest.mark.parametrize(
    ("prediction_type", "spacing", "first_frame_mode", "scale", "steps"),
    [
        ("epsilon", "leading", "noised", 9.0, 50),
        ("v_prediction", "trailing", "clean", 2.0, 7),
        ("sample", "linspace", "noised", 1.0, 1),
        ("epsilon", "trailing", None, 1.0, 61),
    ],
)
def test_step_table_matches_the_sampler(
    shapes, prediction_type, spacing, first_frame_mode, scale, steps
):
    preprocessor = replace(
        shapes.preprocessor,
        descriptor=replace(shapes.descriptor, defaults=GenerationConfig(guidance_scale=scale)),
        control=first_frame_mode and ControlConfig(first_frame=first_frame_mode),
        scheduler=DDIMScheduler(
            prediction_type=prediction_type,
            timestep_spacing=spacing,
            clip_sample=False,
            set_alpha_to_one=False,
            steps_offset=1,
        ),
    )
    noise, image_latent = torch.randn(1, 4, 3, 2, 5), torch.randn(4, 2, 5)
    guidance, branches = torch.tensor([scale]), 1 + preprocessor.defaults.guided

    def predict(latents, timestep):
        return torch.cat([(latents + timestep / 500 + n).tanh() for n in range(branches)])

    solver = preprocessor.noise_schedule.create_solver("ddim", steps)
    constraint = FrameConstraint(0, 0, first_frame_mode == "clean").prepare(
        SamplingState(noise[0], solver, lambda _: image_latent[:, None], ())
    )
    expected = sample(
        lambda latents, step: predict(latents, solver.timesteps[step]),
        solver,
        noise,
        guidance if preprocessor.defaults.guided else None,
        [[constraint] if first_frame_mode else []],
        lambda: None,
    )

    tensors = {
        "latents": noise,
        "prediction": predict(noise, torch.ones(())),
        "image_latent": image_latent,
    }
    tensor_types = {name: TensorType.from_tensor(tensor) for name, tensor in tensors.items()}
    update, latents = trace_update(preprocessor, tensor_types, noise.device).program.module(), noise
    for row in compute_step_table(preprocessor, steps):
        inputs = guidance, row[1:], noise, image_latent, torch.tensor([bool(first_frame_mode)])
        (latents,) = update(latents, predict(latents, row[0]), *inputs)
    assert relative_error(latents, expected) < 1e-5
