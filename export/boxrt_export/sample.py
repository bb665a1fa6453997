"""Creates a bundle's sample: one video's inputs, and diffusers' float32 outputs for them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.bundle.manifest import TensorType
from boxrt.bundle.sample import BATCHED, Sample, compute_outputs
from boxrt.bundle.tensor_names import BOOST, BOX_LAYERS, TIMESTEP, serialize_inputs, serialize_steps
from boxrt.families.unet3d.lvd import LvdConfig
from boxrt.families.unet3d.preprocessor import UNetPreprocessor
from boxrt.families.unet3d.reference import ReferenceBackend
from boxrt.families.unet3d.runner import UNetRunner
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.families.unet3d.vae import Vae
from boxrt.runtime.dummy_inputs import create_dummy_step, prepare_dummy_request
from boxrt.runtime.prepared_request import collate_inputs
from boxrt.sampling.constraints import FrameConstraint

type Examples = dict[str, TensorType]


def record_sample(source: SourceModel, preprocessor: UNetPreprocessor) -> Sample:
    """Runs on the CPU, which has no TF32 rounding and enough memory for float32 weights."""
    inputs = _create_step_inputs(preprocessor)
    cpu = RuntimeConfig.resolve("cpu", "float32", "reference")
    with _in_float32(source), torch.no_grad(), cpu.device_context():
        runner = UNetRunner(source, ReferenceBackend(source.unet), cpu)
        latent = runner.encode(inputs["image"][None])[:, 0]
        count = Vae(source.vae).compute_chunk_size(inputs["latents"][0])
        inputs["frame_latents"] = torch.stack([latent.roll(frame, -1) for frame in range(count)], 1)
        return {
            name: x.contiguous() for name, x in (inputs | compute_outputs(runner, inputs)).items()
        }


def _create_step_inputs(preprocessor: UNetPreprocessor) -> dict[str, Tensor]:
    """The union of the inputs of the bundle's control methods, which its graphs will take."""
    request = prepare_dummy_request(preprocessor, "adapter" if preprocessor.control else None)
    inputs, steps = collate_inputs([request]), serialize_steps(create_dummy_step(request))
    step_inputs, control = {TIMESTEP: steps[TIMESTEP]}, preprocessor.control
    if isinstance(control, LvdConfig):
        padding = control.slots - inputs["phrase_ids"].shape[1]
        inputs["phrase_ids"] = functional.pad(inputs["phrase_ids"], (0, 0, 0, padding))
    if isinstance(control, LvdConfig) or (control and control.skip_without_boxes):
        step_inputs[BOX_LAYERS] = steps[BOX_LAYERS]
    if preprocessor.descriptor.max_phrase_objects:
        phrase_request = prepare_dummy_request(preprocessor, "phrase")
        inputs = collate_inputs([phrase_request]) | inputs
        step_inputs[BOOST] = serialize_steps(create_dummy_step(phrase_request))[BOOST]
    (first_frame,) = request.inputs.constraints
    assert isinstance(first_frame, FrameConstraint)
    others = {"latents": request.noise[None], "image": torch.tensor(first_frame.image)}
    return serialize_inputs(inputs) | step_inputs | others


def get_batched_types(sample: Sample, batch_size: int) -> Examples:
    """The sample's types, for a batch."""

    def batched(x: Tensor) -> Tensor:
        return x.expand(batch_size, *x.shape[1:])

    return {
        name: TensorType.from_tensor(batched(x) if name in BATCHED else x)
        for name, x in sample.items()
    }


@contextmanager
def _in_float32(source: SourceModel) -> Iterator[None]:
    """Converts in place, and losslessly, because a copy of a real model would not fit."""
    dtype = source.unet.dtype
    for network in source.networks.values():
        nn.Module.to(network, torch.float32)
    yield
    for network in source.networks.values():
        nn.Module.to(network, dtype)
