"""The labelled clip, which is the element type of every dataset."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxrt.errors import InputError
from boxrt.media.image import compute_center_crop


@dataclass(frozen=True, eq=False)
class LabelledClip:
    """A video clip with its caption and ground truth boxes."""

    name: str
    frames: NDArray[np.uint8]  # [frames, height, width, 3]
    caption: str
    phrases: tuple[str, ...]  # one per object
    # [frames, objects, 4]: xyxy as fractions of the frame, which may be outside [0, 1]; NaN where
    # the object's position is unknown.
    boxes: NDArray[np.float32]


class LazyDataset(Sequence[LabelledClip]):
    """A dataset that loads or renders each clip on access."""

    @abstractmethod
    def _load_clip(self, index: int) -> LabelledClip: ...

    @overload
    def __getitem__(self, index: int) -> LabelledClip: ...
    @overload
    def __getitem__(self, index: slice) -> list[LabelledClip]: ...
    def __getitem__(self, index: int | slice) -> LabelledClip | list[LabelledClip]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return list(map(self._load_clip, selected))
        return self._load_clip(selected)


Dataset = Sequence[LabelledClip]
Split = Literal["train", "test"]


def crop_clip(
    clip: LabelledClip,
    width: int,
    height: int,
    num_frames: int,
    rng: np.random.Generator | None = None,
) -> LabelledClip:
    """Crop `num_frames` consecutive frames to the aspect ratio of `width` x `height`, and resize.

    With `rng` the region and the start frame are random; otherwise they are the centre and frame 0.
    Boxes become fractions of the region, and may lie outside it.
    """
    frame_count, source_height, source_width, _ = clip.frames.shape
    if frame_count < num_frames:
        raise InputError(
            f"the clip {clip.name!r} has {frame_count} frames, but num_frames is {num_frames}; "
            "remove the clip, or request fewer frames"
        )
    start_frame = 0 if rng is None else rng.integers(frame_count - num_frames + 1)
    window = slice(start_frame, start_frame + num_frames)

    centre_region = compute_center_crop((source_width, source_height), width, height)
    size = np.subtract(centre_region[2:], centre_region[:2])
    origin = (1 - size) * (0.5 if rng is None else rng.random(2))
    left, top = origin * (source_width, source_height)
    right, bottom = np.minimum(origin + size, 1) * (source_width, source_height)
    region = left, top, right, bottom
    frames = [
        Image.fromarray(frame).resize((width, height), Image.Resampling.LANCZOS, region)
        for frame in clip.frames[window]
    ]
    boxes = (clip.boxes[window] - np.tile(origin, 2)) / np.tile(size, 2)
    return replace(clip, frames=np.array(frames), boxes=boxes.astype(np.float32))
