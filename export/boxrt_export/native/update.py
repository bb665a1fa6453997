"""Guidance, DDIM and the first-frame hold as one graph, and the tables that drive it.

DDIM and the hold are both linear, so their coefficients are read off the sampler's own code.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from boxrt.bundle.manifest import TensorType
from boxrt.errors import ExportError
from boxrt.families.unet3d.preprocessor import UNetPreprocessor
from boxrt.sampling.sampler import apply_guidance
from boxrt_export.graphs import Graph

_COEFFICIENTS = 4


def require_linear_steps(preprocessor: UNetPreprocessor) -> None:
    if preprocessor.defaults.sampler != "ddim":
        raise ExportError(
            f"the C library samples only with ddim, not {preprocessor.defaults.sampler}; "
            "export with sampler='ddim', or to onnx or tensorrt"
        )
    for setting in ("clip_sample", "thresholding"):
        if preprocessor.scheduler.config[setting]:
            raise ExportError(
                f"the scheduler of {preprocessor.descriptor.name!r} has {setting} on, "
                "which the native runtime's table cannot express; export to onnx or tensorrt"
            )


def step_table(preprocessor: UNetPreprocessor, steps: int) -> Tensor:
    """[1 + steps, 5]: a timestep and the update after it. Row 0 only sets the first frame."""
    solver = preprocessor.noise_schedule.create_solver("ddim", steps)
    first, second = torch.eye(2)
    ddim = [first, *(solver.step(second, step, first) for step in range(steps))]
    first_frame = [
        first if preprocessor.keeps_first_frame_clean else solver.add_noise(first, second, step)
        for step in range(steps + 1)
    ]
    timesteps = torch.cat([torch.zeros(1), solver.timesteps])
    return torch.column_stack([timesteps, torch.stack(ddim), torch.stack(first_frame)])


def trace_update(
    preprocessor: UNetPreprocessor, tensors: Mapping[str, TensorType], device: torch.device
) -> Graph:
    def update(
        latents: Tensor,
        prediction: Tensor,
        guidance: Tensor,
        coefficients: Tensor,
        noise: Tensor,
        image_latent: Tensor,
        has_image: Tensor,
    ) -> Sequence[Tensor]:
        of_latents, of_prediction, of_image, of_noise = coefficients
        guided = apply_guidance(prediction, guidance if preprocessor.defaults.guided else None)
        stepped = of_latents * latents + of_prediction * guided
        held = of_image * image_latent + of_noise * noise[:, :, 0]
        stepped[:, :, 0] = torch.where(has_image, held, stepped[:, :, 0])
        return [stepped]

    inputs = {
        "latents": tensors["latents"],
        "prediction": tensors["prediction"],
        "guidance": TensorType(dtype="float32", shape=(1,)),
        "coefficients": TensorType(dtype="float32", shape=(_COEFFICIENTS,)),
        "noise": tensors["latents"],
        "image_latent": tensors["image_latent"],
        "has_image": TensorType(dtype="bool", shape=(1,)),
    }
    return Graph.trace("update", update, inputs, ["next_latents"], device)
