"""Runs a batch of prepared requests, from noise to videos."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from boxrt.control.background import freeze_background
from boxrt.perception import DEFAULT_TRACKER
from boxrt.perception.scoring import load_prompt_tracker, score_video
from boxrt.request import Video
from boxrt.runtime.prepared_request import PreparedRequest, collate_inputs
from boxrt.sampling.constraints import SamplingState
from boxrt.sampling.presets import with_extrapolation
from boxrt.sampling.runner import ModelRunner
from boxrt.sampling.sampler import sample


def denoise_batch(
    runner: ModelRunner,
    batch: Sequence[PreparedRequest],
    device: torch.device,
    after_step: Callable[[], None],
) -> Tensor:
    """The requests share a `batch_key`. They are not modified, so they can be retried."""
    if any(request.is_scored for request in batch):  # first, so that a failure wastes no work
        load_prompt_tracker(batch[0].settings.tracker or DEFAULT_TRACKER, device)
    # One reference of each request at a time, so that the batch size stays the same.
    images: list[list[Tensor]] = [[] for _ in batch]
    for references in zip(*(request.references for request in batch), strict=True):
        latents = denoise_batch(runner, references, device, after_step)
        for request_images, row in zip(images, latents, strict=True):
            request_images.append(runner.decode(row)[0])

    first, settings = batch[0], batch[0].settings
    generators = [request.generator.clone_state() for request in batch]
    solver = first.noise_schedule.create_solver(
        settings.sampler, settings.num_inference_steps, first.inputs.start_step, generators
    )
    noise = torch.stack([request.noise for request in batch]).to(device)
    scales = [request.settings.guidance_scale for request in batch]
    guidance_scales = noise.new_tensor(scales) if settings.guided else None
    constraints = []
    for request, row, request_images in zip(batch, noise, images, strict=True):
        state = SamplingState(row, solver, runner.encode, request_images)
        constraints.append([each.prepare(state) for each in request.inputs.constraints])
    steps = first.inputs.create_step_parameters(solver.timesteps)
    denoise = with_extrapolation(runner.prepare(collate_inputs(batch), steps), steps, first.stride)
    return sample(denoise, solver, noise, guidance_scales, constraints, after_step)


def decode_video(runner: ModelRunner, request: PreparedRequest, latents: Tensor) -> Video:
    frames, boxes, settings = runner.decode(latents), request.inputs.boxes, request.settings
    if boxes and request.inputs.has_static_background:
        frames = freeze_background(frames, boxes)
    video = Video(
        frames.numpy(),
        settings.fps,
        request.seed,
        boxes,
        request.control,
        request.scene.interpolated,
        settings.tracker,
        request.scene.crop,
    )
    if not request.is_scored:
        return video
    return replace(video, score=score_video(video, device=latents.device))


def generate_best_video(
    runner: ModelRunner,
    request: PreparedRequest,
    device: torch.device,
    after_step: Callable[[], None],
) -> Video:
    videos = (
        decode_video(runner, candidate, latents)
        for batch in request.candidate_batches
        for candidate, latents in zip(
            batch, denoise_batch(runner, batch, device, after_step), strict=True
        )
    )
    return max(videos, key=lambda video: video.score.mean_iou if video.score else 0)
