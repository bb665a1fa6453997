"""A new family, with temporal compression and a flow schedule, needs only a registry entry."""

import io

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from PIL import Image
from torch.nn.functional import avg_pool2d, interpolate

import boxrt
from boxrt.control.drag import apply_drag
from boxrt.control.inputs import ControlInputs
from boxrt.families.registry import FAMILIES
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import LatentGeometry, ModelDescriptor
from boxrt.sampling.solver import NoiseLevel, Solver
from boxrt.serve.local import Server
from boxrt.serve.settings import Settings
from boxrt.serve.worker import ModelWorker
from support.clients import create_client

DEFAULTS = GenerationConfig(
    width=8, height=8, num_frames=5, sampler="dpmsolver++", guidance_scale=1
)
GEOMETRY = LatentGeometry(channels=3, spatial_scale=2, temporal_scale=4)


class ToyFamily:
    """Its own checkpoint, model, preprocessor and runner. It draws grey at the prompt's level."""

    name, num_train_timesteps = "torch", 1000
    descriptor = ModelDescriptor("toy", DEFAULTS, GEOMETRY, ("dpmsolver++",), ("drag",))
    matches = staticmethod(lambda repository: "toy.json" in repository.files)
    validate_files = validate_steps = staticmethod(lambda *_: None)
    from_repository = load = create_runner = staticmethod(lambda *_: ToyFamily())
    preprocessor = noise_schedule = property(lambda self: self)

    def create_solver(self, sampler, steps, start_step=0, generators=()):
        scheduler = DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        )
        scheduler.set_timesteps(steps)
        levels = [NoiseLevel(1 - sigma, sigma) for sigma in scheduler.sigmas[:-1].tolist()]
        return Solver(scheduler, levels, start_step)

    def prepare_inputs(self, context):
        inputs = ControlInputs(
            tensors={"level": torch.tensor([len(context.request.prompt) * 10.0])}
        )
        return inputs | apply_drag(context) if context.methods else inputs

    def prepare(self, inputs, steps):
        clean = inputs["level"].view(-1, 1, 1, 1, 1) / 255
        return lambda latents, step: (latents - clean) / (steps.timesteps[step] / 1000)

    def encode(self, frames):
        return avg_pool2d(frames[::4].permute(3, 0, 1, 2) / 255, 2)

    def decode(self, latents):
        frames = interpolate(latents[None], scale_factor=(4, 2, 2))[0, :, 3:]
        return (frames.permute(1, 2, 3, 0) * 255).round().byte()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", f"{__name__}:ToyFamily")
    (tmp_path / "toy.json").touch()
    return str(tmp_path)


def test_toy_family_generates_through_python(model):
    runtime, image = boxrt.load(model, device="cpu"), np.zeros((8, 8, 3), np.uint8)
    video = runtime.generate(
        "a toy", [{0: (0, 0, 0.5, 0.5), -1: (0.5, 0.5, 1, 1)}], image, num_frames=9
    )
    assert (video.control, video.frames.shape) == ("drag", (9, 8, 8, 3))
    np.testing.assert_allclose(video.frames, 50, atol=1)
    assert len(runtime.generate("a toy", latents=torch.zeros(1, 3, 4, 4, 4)).frames) == 13
    with pytest.raises(boxrt.InputError, match="1 plus a multiple of 4, such as 9"):
        runtime.generate("a toy", num_frames=6)


def test_toy_family_generates_through_the_server(model):
    settings = Settings(model=model, device="cpu")
    with Server(settings, port=0) as server, create_client(server.url) as client:
        server.open(ModelWorker.create(settings))
        fields = {"prompt": "a red toy", "output_format": "webp"}
        content = client.post("/v1/videos/sync", json=fields).raise_for_status().content
        assert client.get("/v1/models").json()["data"][0]["size_step"] == 2
    np.testing.assert_allclose(Image.open(io.BytesIO(content)).convert("RGB"), 90, atol=1)
