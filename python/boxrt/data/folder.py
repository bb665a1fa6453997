"""A dataset directory: NAME.mp4 and NAME.json per clip. Version 1 must remain readable."""

import json
import os
import zlib
from collections.abc import Mapping
from glob import glob
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from boxrt.data.clip import LabelledClip, LazyDataset
from boxrt.errors import InputError
from boxrt.files import StrPath, atomic_write, expand_path
from boxrt.media.decoding import decode_video
from boxrt.media.encoders import Frames, write_video
from boxrt.options import Prompt
from boxrt.scene.document import format_json, normalize_fields
from boxrt.scene.track import MAX_PHRASE_LENGTH
from boxrt.scene.units import is_in_fraction_range
from boxrt.scene.values import as_box, format_numbers
from boxrt.validation import prefix_errors, translate_validation_errors

_DECIMALS = 4  # a resolution of 0.2 pixels in a 2,000-pixel frame
_UNKNOWN_BOX = [np.nan] * 4


def _validate_fractional_box(coordinates: list[float]) -> list[float]:
    if not is_in_fraction_range(box := as_box(coordinates)):
        raise ValueError(f"{format_numbers(box)} looks like pixels; divide by the video's size")
    return coordinates


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _ObjectLabels(_StrictModel):
    phrase: str = Field(pattern=r"\S", max_length=MAX_PHRASE_LENGTH)
    boxes: list[Annotated[list[float], AfterValidator(_validate_fractional_box)] | None]


class _ClipLabels(_StrictModel):
    version: Literal[1]
    caption: Prompt
    origin: dict[str, str] = {}
    objects: list[_ObjectLabels]

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes(), object_pairs_hook=normalize_fields)
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot parse the file as JSON: {error}") from None
        with translate_validation_errors("not a version 1 label file"):
            return cls.model_validate(fields)

    def stack_boxes(self, num_frames: int) -> NDArray[np.float32]:
        boxes = np.empty((num_frames, len(self.objects), 4), np.float32)
        for index, entry in enumerate(self.objects):
            if len(entry.boxes) != num_frames:
                raise InputError(
                    f"objects[{index}] has {len(entry.boxes)} boxes, but the video has "
                    f"{num_frames} frames; provide one box or null per frame"
                )
            boxes[:, index] = [box or _UNKNOWN_BOX for box in entry.boxes]
        return boxes


class FolderData(LazyDataset):
    """The clips in a directory tree. Labels are validated eagerly; videos are decoded on access."""

    def __init__(self, path: StrPath) -> None:
        self._directory = expand_path(path)
        self._names = list_clip_names(self._directory)
        if not self._names:
            raise InputError(
                f"data: there are no clips in {path}; pass a directory written by "
                "`boxrt annotate`, or 'shapes'"
            )
        self.checksum = 0  # of the names and labels
        for name in self._names:
            video_path, labels_path = get_clip_paths(self._directory, name)
            with prefix_errors(str(labels_path)):
                content = _ClipLabels.load(labels_path).model_dump_json().encode()
                self.checksum = zlib.crc32(os.fsencode(name) + content, self.checksum)
                if not video_path.is_file():
                    raise InputError(
                        f"{video_path.name} is missing; restore it, or delete this file"
                    )

    def __len__(self) -> int:
        return len(self._names)

    def _load_clip(self, index: int) -> LabelledClip:
        name = self._names[index]
        video_path, labels_path = get_clip_paths(self._directory, name)
        frames = _read_frames(video_path)
        with prefix_errors(str(labels_path)):
            labels = _ClipLabels.load(labels_path)
            phrases = tuple(entry.phrase for entry in labels.objects)
            boxes = labels.stack_boxes(len(frames))
            return LabelledClip(name, frames, labels.caption, phrases, boxes)


def write_clip(
    directory: StrPath, clip: LabelledClip, *, fps: float, origin: Mapping[str, str]
) -> None:
    """Add a clip to a dataset. `origin` records which model or file produced each label."""
    rounded = clip.boxes.astype(float).round(_DECIMALS).swapaxes(0, 1)
    with translate_validation_errors(clip.name):
        objects = [
            _ObjectLabels(
                phrase=phrase,
                boxes=[None if np.isnan(box).any() else box.tolist() for box in boxes],
            )
            for phrase, boxes in zip(clip.phrases, rounded, strict=True)
        ]
        labels = _ClipLabels(version=1, caption=clip.caption, origin=dict(origin), objects=objects)
    video_path, labels_path = get_clip_paths(expand_path(directory), clip.name)
    video_path.parent.mkdir(parents=True, exist_ok=True)
    write_video(clip.frames, fps, video_path)
    # Written last, because the label file is what makes a clip part of the dataset.
    with atomic_write(labels_path) as temporary_path:
        temporary_path.write_text(format_json(labels.model_dump()) + "\n", encoding="utf-8")


def list_clip_names(directory: Path) -> list[str]:
    label_paths = (path for path in list_visible_files(directory) if path.suffix == ".json")
    return [path.with_suffix("").as_posix() for path in label_paths]


def get_clip_paths(directory: Path, name: str) -> tuple[Path, Path]:
    """Return the paths of a clip's video and label file."""
    return directory / f"{name}.mp4", directory / f"{name}.json"


def list_visible_files(directory: Path) -> list[Path]:
    """Return sorted relative paths. Temporary files, journals and OS metadata are all hidden."""
    # `Path.glob` would not follow symlinked directories.
    names = glob("**", root_dir=directory, recursive=True)  # noqa: PTH207
    return sorted(Path(name) for name in names if (directory / name).is_file())


def _read_frames(path: Path) -> Frames:
    try:
        frames = list(decode_video(path))
        if len({frame.size for frame in frames}) > 1:
            raise InputError("its frames differ in size")
        pixels = np.stack([frame.to_rgb() for frame in frames])
    except InputError as error:
        raise InputError(f"cannot decode {path} ({error}); remove it and its labels") from None
    if (first := frames[0]).rotation or first.is_mirrored:
        transform = "mirroring" if first.is_mirrored else f"rotation of {first.rotation} degrees"
        raise InputError(
            f"{path} has a display {transform}, so its boxes would be misaligned; "
            "re-encode it without a display matrix, as `boxrt annotate` does"
        )
    return pixels
