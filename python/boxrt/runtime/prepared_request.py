"""A request resolved for one model. Every input error is raised here, before it is queued."""

import secrets
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from boxrt.control.inputs import ControlContext, ControlInputs
from boxrt.control.selection import Methods, select_control_methods
from boxrt.errors import InputError
from boxrt.families.base import Preprocessor
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.options import Options
from boxrt.request import Request
from boxrt.request.framing import FramedScene, frame_scene
from boxrt.request.settings import resolve_settings
from boxrt.sampling.presets import compute_stride
from boxrt.sampling.solver import NoiseSchedule, draw_noise

_RANDOM_SEED_BITS = 32  # short enough to retype


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """What the queue stores. It omits the `Request`, which holds the full-size first frame."""

    settings: GenerationConfig
    seed: int
    control: str | None
    scene: FramedScene
    inputs: ControlInputs
    references: tuple[PreparedRequest, ...]  # `inputs.references`, prepared
    noise_schedule: NoiseSchedule
    noise: Tensor  # [channels, latent frames, h, w], fp32, on the CPU
    generator: torch.Generator  # for any later noise
    stride: int  # steps between evaluations of the denoiser
    is_scored: bool
    candidate_batches: tuple[tuple[PreparedRequest, ...], ...] = ()  # for `best_of`

    @property
    def candidate_step_count(self) -> int:
        own_count = self.settings.num_inference_steps - self.inputs.start_step
        return own_count + sum(reference.step_count for reference in self.references)

    @property
    def step_count(self) -> int:
        """As reported to `on_step`. The candidates in one batch take each step together."""
        return self.candidate_step_count * max(1, len(self.candidate_batches))

    @cached_property
    def batch_key(self) -> Hashable:
        """Requests with equal keys can share a batch."""
        if self.candidate_batches:
            return object()
        settings = self.settings
        sampling = settings.sampler, settings.num_inference_steps, settings.guided, self.stride
        reference_keys = tuple(reference.batch_key for reference in self.references)
        return self.noise.shape, sampling, self.inputs.batch_key, reference_keys


class ResolvedRequest(NamedTuple):
    settings: GenerationConfig
    scene: FramedScene
    methods: Methods
    latents: Tensor | None


def resolve_request(model: ModelDescriptor, request: Request) -> ResolvedRequest:
    """This needs only the descriptor, so an invalid request can fail before any download."""
    latents = request.options.get("latents")
    latents = None if latents is None else _convert_latents(latents, model.geometry.channels)
    image_size = request.image.size if request.image else None
    latent_shape = None if latents is None else latents.shape
    settings = resolve_settings(model, request.options, image_size, latent_shape)
    scene = frame_scene(request.scene, settings, image_size)
    methods = select_control_methods(model, request, settings, scene)
    if _is_scored(request.options) and not methods:
        raise InputError(
            "score and best_of compare a video with its boxes; pass boxes, or omit them"
        )
    if (request.options.get("best_of") or 1) > 1 and latents is not None:
        raise InputError("best_of: with latents, every candidate would be the same; omit one")
    return ResolvedRequest(settings, scene, methods, latents)


def prepare_request(
    preprocessor: Preprocessor, request: Request, batch_size: int = 1
) -> PreparedRequest:
    resolved, options = resolve_request(preprocessor.descriptor, request), request.options
    settings = resolved.settings
    preprocessor.noise_schedule.validate_steps(settings.sampler, settings.num_inference_steps)
    images = [
        None if image is None else resolved.scene.crop_image(image, settings)
        for image in (request.first_frame, request.last_frame)
    ]
    if (seed := options.get("seed")) is None:
        seed = secrets.randbits(_RANDOM_SEED_BITS)
    # Not consecutive, so that requests with consecutive seeds have different candidates.
    other_count = (options.get("best_of") or 1) - 1
    other_seeds = np.random.default_rng(seed).integers(2**_RANDOM_SEED_BITS, size=other_count)
    candidates = [
        _prepare_seed(preprocessor, request, resolved, images, candidate_seed)
        for candidate_seed in [seed, *other_seeds.tolist()]
    ]
    if not other_count:
        return candidates[0]
    return replace(candidates[0], candidate_batches=tuple(batched(candidates, batch_size)))


def _prepare_seed(
    preprocessor: Preprocessor,
    request: Request,
    resolved: ResolvedRequest,
    images: Sequence[NDArray[np.uint8] | None],
    seed: int,
) -> PreparedRequest:
    model, schedule, options = preprocessor.descriptor, preprocessor.noise_schedule, request.options
    settings, scene, methods, latents = resolved
    generator = torch.Generator().manual_seed(seed)
    # Drawn even if `latents` is given: it may come from the same seed, and later noise must differ.
    noise = draw_noise(model.geometry.get_latent_shape(settings), generator)
    noise = noise if latents is None else latents

    first_frame, last_frame = images
    inputs = preprocessor.prepare_inputs(
        ControlContext(
            model,
            schedule,
            request,
            settings,
            methods,
            scene,
            first_frame,
            last_frame,
            seed,
            noise,
            generator,
        )
    )
    references = tuple(prepare_request(preprocessor, each) for each in inputs.references)
    stride = compute_stride(options.get("preset") or "exact", settings.num_inference_steps)
    control = "+".join(methods) or None
    return PreparedRequest(
        settings,
        seed,
        control,
        scene,
        inputs,
        references,
        schedule,
        noise,
        generator,
        stride,
        _is_scored(options),
    )


def _is_scored(options: Options) -> bool:
    return bool(options.get("score")) or (options.get("best_of") or 1) > 1


def collate_inputs(batch: Sequence[PreparedRequest]) -> dict[str, Tensor]:
    """Stack the requests' tensors, padding the first dimension of each with zeros."""
    return {
        name: pad_sequence([request.inputs.tensors[name] for request in batch], batch_first=True)
        for name in batch[0].inputs.tensors
    }


def _convert_latents(latents: object, channels: int) -> Tensor:
    """Return a copy of the caller's initial noise, without its batch dimension."""
    expected = f"a tensor of [1, {channels}, frames, h, w]"
    if isinstance(latents, np.ndarray):
        latents = torch.from_numpy(np.array(latents, np.float32, order="C"))
    if not isinstance(latents, Tensor):
        raise InputError(f"latents: got a {type(latents).__name__}; pass {expected}")
    if latents.ndim != 5 or len(latents) != 1:
        raise InputError(f"latents: got {list(latents.shape)}; pass {expected}")
    noise = latents[0].detach().to("cpu", torch.float32, copy=True)
    if not noise.isfinite().all():
        raise InputError("latents: some are NaN or infinite; pass finite noise")
    return noise
