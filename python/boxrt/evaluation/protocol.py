"""The paper's protocol: generate from ground truth captions and boxes, then track the objects."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Unpack

import numpy as np

from boxrt.data import Dataset
from boxrt.data.clip import crop_clip
from boxrt.errors import InputError
from boxrt.evaluation.case import EvaluationCase
from boxrt.evaluation.contact_sheet import draw_contact_sheet
from boxrt.evaluation.held_out import exclude_training_clips
from boxrt.evaluation.judge import Judge, MetricAccumulator
from boxrt.evaluation.report import GROUND_TRUTH, TITLES, Report
from boxrt.evaluation.rows import ROWS, choose_rows
from boxrt.generation_config import GenerationConfig
from boxrt.options import DEFAULT_BATCH_SIZE, Options
from boxrt.progress import ProgressBar
from boxrt.request import Request
from boxrt.request.settings import resolve_settings
from boxrt.runtime import Runtime
from boxrt.validation import prefix_errors

_MIN_FRAMES = 3  # two with hard boxes, and one between them


def evaluate(
    runtime: Runtime,
    data: Dataset,
    judge: Judge,
    *,
    clips: int = 40,
    rows: Sequence[str] = tuple(ROWS),
    **options: Unpack[Options],
) -> Report:
    """Evaluate a model on up to `clips` clips of `data` that it was not trained on.

    `options` are those of `boxrt.generate`. `seed` applies to the first clip and defaults to 0.
    """
    selected_rows, options = choose_rows(rows), Request("", **options).options
    if runtime.descriptor.adapter:  # the protocol measures the adapter, which dragging would hide
        options.setdefault("control", "adapter")
    settings = resolve_settings(runtime.descriptor, options)
    if clips < 1:
        raise InputError(f"clips: got {clips}; it must be at least 1")
    if settings.num_frames < _MIN_FRAMES:
        raise InputError(f"num_frames: got {settings.num_frames}; use {_MIN_FRAMES} or more")
    seed = options.get("seed") or 0
    if runtime.weights:
        data = exclude_training_clips(data, runtime.weights.model, runtime.weights.adapter)

    # Score the ground truth and validate every request first, because generation is slow.
    ground_truth = MetricAccumulator(judge, has_first_frame=False)
    clip_count, object_count = 0, 0
    cases = islice(_iterate_cases(data, settings, seed), clips)
    for case in ProgressBar(
        cases, "ground truth", min(clips, len(data)), leave=False, disable=None
    ):
        with prefix_errors(f"clip {case.clip.name!r}"):
            for row in selected_rows:
                with prefix_errors(f"row {row.name!r}"):
                    runtime.validate_request(case.build_request(row, options))
            ground_truth.add(case, case.clip.frames)
        clip_count, object_count = clip_count + 1, object_count + len(case.scored_indices)
    if clip_count == 0:
        raise InputError(
            f"data: no clip has an object that is visible in all of its first "
            f"{settings.num_frames} frames after cropping to {settings.width}x{settings.height}; "
            "add such clips"
        )

    accumulators = {
        row.name: MetricAccumulator(judge, has_first_frame=row.first_frame) for row in selected_rows
    }
    control_methods: set[str] = set()
    cases = islice(_iterate_cases(data, settings, seed), clip_count)
    video_count = clip_count * len(selected_rows)
    with ProgressBar(total=video_count, unit="clip", leave=False, disable=None) as progress_bar:
        while batch := list(islice(cases, DEFAULT_BATCH_SIZE)):
            for row in selected_rows:
                requests = [case.build_request(row, options) for case in batch]
                videos = runtime.generate_batch(requests)
                for case, video in zip(batch, videos, strict=True):
                    accumulators[row.name].add(case, video.frames)
                control_methods.update(video.control for video in videos if video.control)
                progress_bar.update(len(batch))

    accumulators[GROUND_TRUTH] = ground_truth
    columns = {
        TITLES[name]: accumulator.preview_samples for name, accumulator in accumulators.items()
    }
    return Report(
        settings={
            "model": runtime.model,
            "clips": clip_count,
            "objects": object_count,
            "size": f"{settings.num_frames}x{settings.width}x{settings.height}",
            "sampler": settings.sampler,
            "steps": settings.num_inference_steps,
            "guidance": settings.guidance_scale,
            "preset": options.get("preset", "exact"),
            "control": " and ".join(sorted(control_methods)) or "none",
            "seed": seed,
        },
        scores={
            name: accumulator.compute_scores(ground_truth)
            for name, accumulator in accumulators.items()
        },
        skipped_metrics=judge.get_skipped_metrics(clip_count),
        contact_sheet=draw_contact_sheet(columns),
    )


def _iterate_cases(
    data: Dataset, settings: GenerationConfig, seed: int
) -> Iterator[EvaluationCase]:
    """Yield scorable clips in a fixed random order, because adjacent clips often share a video."""
    for position, index in enumerate(np.random.default_rng(0).permutation(len(data)).tolist()):
        clip = crop_clip(data[index], settings.width, settings.height, settings.num_frames)
        case = EvaluationCase.from_clip(clip, (seed + position) % 2**64)
        if case.scored_indices.size:
            yield case
