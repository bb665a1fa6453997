"""Plans the still videos from which drag cuts its objects when the request has no image."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxrt.control.inputs import ControlContext
from boxrt.control.phrase import remove_phrases
from boxrt.options import Options
from boxrt.perception.boxes import compute_area, compute_iou
from boxrt.request import Request
from boxrt.scene import Track


class Reference(NamedTuple):
    request: Request
    track_indices: list[int]
    boxes: NDArray[np.float64]  # [len(track_indices), 4]


def plan_references(context: ControlContext) -> list[Reference]:
    """A model confuses objects that it draws together, so phrases give each its own video."""
    prompt, tracks = context.request.prompt, context.request.tracks
    phrases = [track.phrase for track in tracks if track.phrase]
    prompts = [remove_phrases(prompt, phrases, index) for index in range(len(phrases))]
    if len(phrases) < len(tracks) or None in prompts:
        return [_plan_reference(context, prompt, list(range(len(tracks))))]
    return [_plan_reference(context, text or "", [index]) for index, text in enumerate(prompts)]


def _plan_reference(context: ControlContext, prompt: str, track_indices: list[int]) -> Reference:
    """It has the video's size and noise, so it needs no other graph, even in a bundle."""
    request, settings = context.request, context.settings
    steps = settings.num_inference_steps
    boxes = _select_boxes(context.scene.interpolated.boxes[:, track_indices])
    tracks = [
        Track(dict.fromkeys(range(settings.num_frames), box), phrase=request.tracks[index].phrase)
        for index, box in zip(track_indices, boxes, strict=True)
    ]
    options: Options = {
        **request.options,
        "control": "+".join(method for method in context.methods if method != "drag"),
        "num_inference_steps": min(steps, settings.max_reference_steps or steps),
        "latents": context.noise[None],
        "seed": context.seed,
        "background": None,
        "score": None,
        "best_of": None,
    }
    return Reference(Request(prompt, tracks, **options), track_indices, boxes)


def _select_boxes(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """[frames, objects, 4] to each object's box on the frame that shows all of them best."""
    overhang = boxes[..., :2].clip(max=0) + (boxes[..., 2:] - 1).clip(min=0)
    boxes = (boxes - np.tile(overhang, 2)).clip(0, 1)
    areas, overlaps = compute_area(boxes), compute_iou(boxes[:, :, None], boxes[:, None]).sum(2) - 1
    best_frame = np.sqrt(areas * (1 - overlaps).clip(0, 1)).sum(1).argmax()
    # An object that is absent or still entering there takes its largest box instead.
    frame_indices = np.where(areas[best_frame] > areas.max(0) / 4, best_frame, areas.argmax(0))
    return boxes[frame_indices, np.arange(boxes.shape[1])]
