"""Synthetic requests that exercise all of a model's inputs, for warm-up, tuning and export."""

from collections.abc import Sequence
from typing import Unpack

import torch
from PIL import Image
from torch import Tensor

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.base import Preprocessor
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.options import ControlMethod, Options
from boxrt.request import Request
from boxrt.runtime.prepared_request import PreparedRequest, collate_inputs, prepare_request
from boxrt.sampling.runner import ModelRunner, StepParameters
from boxrt.scene import Track

_TIMESTEP_FRACTION = 0.8  # early enough in sampling for the boxes to have an effect


def list_step_variants(model: ModelDescriptor) -> list[ControlMethod | None]:
    """The available methods that change the denoising step, followed by None for no boxes."""
    is_variant = {"adapter": model.adapter, "phrase": model.max_phrase_objects, "drag": False}
    return [*(method for method in model.control_methods if is_variant.get(method, True)), None]


def create_dummy_request(
    model: ModelDescriptor, method: ControlMethod | None, **options: Unpack[Options]
) -> Request:
    last = (options.get("num_frames") or model.defaults.num_frames) - 1
    track = Track({0: (0.05, 0.5, 0.45, 0.9), last: (0.5, 0.1, 0.9, 0.5)}, phrase="a red ball")
    linear, radial = Image.linear_gradient("L"), Image.radial_gradient("L")
    image = Image.merge("RGB", (linear, radial, linear.rotate(90)))
    options |= {"seed": 0, "control": method}
    options["width"] = options.get("width") or model.defaults.width  # not from the image's shape
    if method == "phrase":
        options["phrase_share"] = 1
    elif method == "adapter" and model.defaults.adapter_step_fraction:
        options["adapter_step_fraction"] = 0.5  # so that a two-step warm-up captures both graphs
    return Request("a red ball", [track] if method else None, image, **options)


def prepare_dummy_request(
    preprocessor: Preprocessor, method: ControlMethod | None, **options: Unpack[Options]
) -> PreparedRequest:
    request = create_dummy_request(preprocessor.descriptor, method, **options)
    return prepare_request(preprocessor, request)


def create_dummy_step(request: PreparedRequest) -> StepParameters:
    timestep = _TIMESTEP_FRACTION * request.noise_schedule.num_train_timesteps
    return request.inputs.create_step_parameters(torch.tensor([timestep], dtype=torch.float32))


def run_dummy_step(
    runner: ModelRunner, batch: Sequence[PreparedRequest], runtime_config: RuntimeConfig
) -> Tensor:
    denoise = runner.prepare(collate_inputs(batch), create_dummy_step(batch[0]))
    latents = torch.stack([request.noise for request in batch]).to(runtime_config.device)
    return denoise(latents, 0).cpu()
