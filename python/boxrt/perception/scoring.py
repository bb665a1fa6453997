"""Measures how closely a video's objects follow their requested boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np
import torch

from boxrt.backends.host_state import use_default_settings
from boxrt.backends.runtime_config import resolve_device
from boxrt.errors import InputError
from boxrt.media.encoders import Frames
from boxrt.perception import COLOR_TRACKER, DEFAULT_TRACKER
from boxrt.perception.boxes import (
    BoxPrompt,
    Floats,
    compute_area,
    compute_containment,
    compute_iou,
)
from boxrt.perception.color_tracker import track_colors
from boxrt.request import Video

# Returns [objects, frames, 4], with NaN where an object is not found.
type PromptTracker = Callable[[Frames, Sequence[BoxPrompt]], Floats]


@dataclass(frozen=True, eq=False, repr=False)
class VideoScore:
    """The result of `score_video`. Objects are in the order of the scene's tracks.

    Attributes:
        boxes: The tracked boxes, [frames, objects, 4]: xyxy in 0..1, and NaN where not found.
        frame_iou: [frames, objects], from 0 to 1, and NaN on the frames that are not scored.
        tracker: The name of the tracker.
    """

    boxes: Floats
    frame_iou: Floats
    tracker: str

    @property
    def iou(self) -> tuple[float, ...]:
        """Each object's mean over its constrained frames."""
        return tuple(np.nanmean(self.frame_iou, axis=0).tolist())

    @property
    def mean_iou(self) -> float:
        return fmean(self.iou)

    def __repr__(self) -> str:
        iou = tuple(round(value, 3) for value in self.iou)
        return f"VideoScore(iou={iou}, tracker={self.tracker!r})"


def score_video(
    video: Video, *, tracker: str | None = None, device: str | torch.device | None = None
) -> VideoScore:
    """Track each object from its first box, and compare the result with its requested boxes.

    Args:
        video: A video that was generated with boxes.
        tracker: "color", or a SAM 2 model's Hub id or directory. Defaults to `video.tracker`.
        device: The device for SAM 2. Defaults to a GPU if there is one.
    """
    if not isinstance(video, Video):
        raise InputError(
            f"video: got a {type(video).__name__}; pass a Video that generate returned"
        )
    requested = video.get_requested_labels()
    has_area = compute_area(requested.boxes) > 0
    prompts = [
        BoxPrompt(frame_index, requested.boxes[frame_index, index])
        for index, frame_index in enumerate(has_area.argmax(0).tolist())
    ]
    name = (video.tracker or DEFAULT_TRACKER) if tracker is None else tracker
    with use_default_settings():
        tracked = load_prompt_tracker(name, device)(video.frames, prompts).swapaxes(0, 1)

    overlaps = np.where(
        requested.is_soft,
        compute_containment(tracked, requested.boxes),
        compute_iou(tracked, requested.boxes),
    )
    # A box outside the frame counts only if the object is visible, since IoU is otherwise 0 / 0.
    is_scored = has_area | ~np.isnan(requested.boxes + tracked).any(axis=-1)
    return VideoScore(tracked, np.where(is_scored, overlaps, np.nan), name)


def load_prompt_tracker(name: str, device: str | torch.device | None) -> PromptTracker:
    if not isinstance(name, str) or not name:
        raise InputError(
            f"tracker: got {name!r}; pass {COLOR_TRACKER!r}, or a SAM 2 model's Hub id or "
            "directory as a string"
        )
    if name == COLOR_TRACKER:
        return track_colors
    return _load_mask_tracker(name, resolve_device(device))


@lru_cache(maxsize=1)
def _load_mask_tracker(name: str, device: torch.device) -> PromptTracker:
    from boxrt.perception.mask_tracker import MaskTracker  # transformers takes seconds to import

    return MaskTracker(name, device).track_prompts
