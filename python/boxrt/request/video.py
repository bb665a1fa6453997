"""A generated video."""

from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from boxrt.errors import InputError
from boxrt.files import StrPath
from boxrt.media.encoders import Frames, write_video
from boxrt.media.labels import BoxLabels, write_labels
from boxrt.media.overlay import draw_boxes
from boxrt.scene import BoxSchedule
from boxrt.scene.scheduler import InterpolatedBoxes
from boxrt.scene.values import WHOLE_IMAGE, Box

if TYPE_CHECKING:
    from boxrt.perception.scoring import VideoScore

MIN_FPS, MAX_FPS = 0.01, 1000
MAX_SCALE = 16


@dataclass(frozen=True, eq=False, repr=False)
class Video:
    """A video, with the inputs needed to interpret and reproduce it.

    Attributes:
        frames: RGB as uint8 [frames, height, width, 3].
        fps: Frames per second.
        seed: The seed that gives this video again.
        boxes: The boxes that controlled it, if any.
        control: The control method that applied them, if any.
        requested_boxes: The scene and its box on each frame, without the soft-box margin.
        tracker: The name of the tracker that suits the model, which `score_video` uses by default.
        crop: The region of the first frame that the video shows, as xyxy fractions.
        score: The result of `score_video`, if the request set `score` or `best_of`.
    """

    frames: Frames
    fps: float
    seed: int
    boxes: BoxSchedule | None = None
    control: str | None = None
    requested_boxes: InterpolatedBoxes | None = None
    tracker: str | None = None
    crop: Box = WHOLE_IMAGE
    score: VideoScore | None = None

    def __post_init__(self) -> None:
        dtype, shape = self.frames.dtype, self.frames.shape
        if dtype != np.uint8 or shape[3:] != (3,) or 0 in shape:
            raise InputError(
                f"frames must be uint8 [frames, height, width, 3], got {dtype} {list(shape)}"
            )
        if not MIN_FPS <= self.fps <= MAX_FPS:
            raise InputError(f"fps must be from {MIN_FPS} to {MAX_FPS}, got {self.fps}")
        for schedule in self.boxes, self.requested_boxes:
            if schedule is not None and (frame_count := len(schedule.boxes)) != shape[0]:
                raise InputError(
                    f"boxes are scheduled for {frame_count} frames, but there are {shape[0]}"
                )

    def __repr__(self) -> str:
        count, height, width, _ = self.frames.shape
        control = "" if self.control is None else f", control={self.control!r}"
        size = f"{count} frames of {width}x{height}"
        return f"Video({size}, fps={self.fps:g}, seed={self.seed}{control})"

    def save(self, path: StrPath) -> Path:
        """Atomically write an .mp4, .gif or .webp file."""
        return write_video(self.frames, float(self.fps), path)

    def save_labels(self, path: StrPath, score: VideoScore | None = None) -> Path:
        """Atomically write the requested boxes as COCO (.json) or MOTChallenge (.txt).

        If `score` is given, the boxes that `score_video` tracked are written instead.
        """
        labels = self.get_requested_labels()
        if score is not None:
            if np.shape(getattr(score, "boxes", ())) != labels.boxes.shape:
                raise InputError(
                    f"score: got {score!r}, which lacks boxes of {list(labels.boxes.shape)}; "
                    "pass the result of score_video for this video"
                )
            labels = BoxLabels(
                "tracked", labels.phrases, score.boxes, np.zeros_like(labels.is_soft)
            )
        _, height, width, _ = self.frames.shape
        return write_labels(labels, (width, height), path)

    def get_requested_labels(self) -> BoxLabels:
        if self.requested_boxes is None or not self.requested_boxes.scene.tracks:
            raise InputError("the video has no requested boxes; pass boxes to generate")
        return BoxLabels.from_requested(self.requested_boxes)

    def with_boxes(self, scale: int = 1) -> Self:
        """Return a copy, `scale` times as large, with hard boxes solid and soft ones dashed."""
        if not (isinstance(scale, Integral) and 1 <= scale <= MAX_SCALE):
            raise InputError(f"scale must be an integer from 1 to {MAX_SCALE}, got {scale!r}")
        frames = self.frames.repeat(scale, axis=1).repeat(scale, axis=2)
        if self.boxes is not None:
            draw_boxes(frames, self.boxes)
        return replace(self, frames=frames)
