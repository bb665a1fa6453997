"""`boxrt generate`."""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import boxrt
from boxrt.cli import print_error
from boxrt.cli.flags import (
    Adapter,
    Backend,
    Device,
    Dtype,
    Lora,
    LoraScale,
    Model,
    add_option_flags,
)
from boxrt.errors import translate_allocation_errors
from boxrt.files import check_not_an_input
from boxrt.hub import DEFAULT_MODEL
from boxrt.options import OPTION_TYPES


@add_option_flags(*(name for name in OPTION_TYPES if name != "seed"))
def generate(
    prompt: Annotated[str, Argument(help="What the video shows.")],
    output: Annotated[Path, Option("--output", "-o", help="An .mp4, .gif or .webp file to write.")],
    scene: Annotated[Path | None, Option(help="A scene file with the objects' boxes.")] = None,
    first_frame: Annotated[Path | None, Option(help="The image to start from.")] = None,
    last_frame: Annotated[Path | None, Option(help="The image to end on.")] = None,
    seed: Annotated[
        list[int] | None,
        Option(help="Random by default. If repeated, -o clip.mp4 writes each as clip-SEED.mp4."),
    ] = None,
    model: Model = DEFAULT_MODEL,
    adapter: Adapter = None,
    lora: Lora = None,
    lora_scale: LoraScale = None,
    show_boxes: Annotated[
        bool, Option("--show-boxes", help="Draw the boxes over the video.")
    ] = False,
    scale: Annotated[
        int, Option(min=1, max=16, help="Enlarge the saved video this many times.")
    ] = 1,
    labels: Annotated[
        Literal["coco", "mot"] | None,
        Option(help="Also write the boxes beside the video: with --score, the tracked ones."),
    ] = None,
    backend: Backend = "auto",
    device: Device = None,
    dtype: Dtype = None,
    attention: Annotated[str, Option(help="sdpa, or xformers for the torch backend.")] = "sdpa",
    **options: Any,
) -> None:
    """Generate a video. Sizes and sampling settings default to the model's own."""
    from boxrt.media import check_output

    started = time.perf_counter()
    # Before the slow imports, so that a mistake shows at once.
    outputs = {key: check_output(path) for key, path in _assign_outputs(output, seed or []).items()}
    for video_seed, path in outputs.items():
        for each in path, *([_get_labels_path(path, labels)] if labels else []):
            check_not_an_input(
                each, scene_file=scene, first_frame=first_frame, last_frame=last_frame
            )
        boxrt.Request(prompt, seed=video_seed)
    request = boxrt.Request(prompt, scene, first_frame, last_frame=last_frame, **options)
    check_output(
        output, options["fps"], width=options["width"], height=options["height"], scale=scale
    )
    if labels and not request.scene:
        raise boxrt.InputError("--labels: there are no boxes to write; pass --scene")

    from boxrt.hub.weights_spec import WeightsSpec
    from boxrt.runtime.loading import load_cached
    from boxrt.runtime.prepared_request import resolve_request

    weights = WeightsSpec(model, adapter, lora, lora_scale)
    runtime = load_cached(request, weights, device, dtype, backend, attention)
    settings = resolve_request(runtime.descriptor, request).settings
    check_output(output, settings.fps, width=settings.width, height=settings.height, scale=scale)
    has_failed = False
    for video_seed, path in outputs.items():
        try:
            # Without batching, each video is exactly that of its seed alone.
            video = runtime.generate(
                prompt,
                request.scene,
                request.first_frame,
                **request.options | {"last_frame": request.last_frame, "seed": video_seed},
            )
            saved = _save_video(video, path, show_boxes, scale)
            if labels:
                labels_path = _get_labels_path(path, labels)
                saved.save_labels(labels_path, video.score if options["score"] else None)
        except (boxrt.GenerationError, OSError) as error:  # any other would recur for each seed
            print_error(f"seed {video_seed}: {error}" if len(outputs) > 1 else error)
            has_failed = True
        else:
            print(f"{path}: {_summarize(video, time.perf_counter() - started)}", flush=True)
        started = time.perf_counter()
    if has_failed:
        raise Exit(1)


def _get_labels_path(video_path: Path, label_format: str) -> Path:
    return video_path.with_suffix({"coco": ".coco.json", "mot": ".mot.txt"}[label_format])


def _summarize(video: boxrt.Video, seconds: float) -> str:
    from boxrt.scene.values import WHOLE_IMAGE, format_numbers

    parts = [f"{len(video.frames)} frames", f"seed {video.seed}", f"{seconds:.1f} s"]
    if video.control:
        parts.append(f"controlled by {video.control}")
    if video.score:
        parts.append(f"IoU {' '.join(f'{iou:.2f}' for iou in video.score.iou)}")
    if video.crop != WHOLE_IMAGE:
        parts.append(f"image cropped to {format_numbers(video.crop)}")
    return ", ".join(parts)


def _assign_outputs(output: Path, seeds: list[int]) -> dict[int | None, Path]:
    if len(seeds) < 2:
        return {seeds[0] if seeds else None: output}
    if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise boxrt.InputError(f"--seed: {repeated[0]} is repeated; give each seed once")
    return {seed: output.parent / f"{output.stem}-{seed}{output.suffix}" for seed in seeds}


def _save_video(video: boxrt.Video, path: Path, show_boxes: bool, scale: int) -> boxrt.Video:
    action = f"saving {video!r} at scale {scale}"
    with translate_allocation_errors(boxrt.GenerationError, action, "lower --scale or the size"):
        enlarged = (video if show_boxes else replace(video, boxes=None)).with_boxes(scale)
        enlarged.save(path)
    return enlarged
