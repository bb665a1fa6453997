"""The `Scene` class: the tracks of one video, with their units."""

import os
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, Unpack, get_args

from boxrt.errors import InputError
from boxrt.files import StrPath, atomic_write, expand_path
from boxrt.scene.document import (
    DEFAULT_MARGIN,
    MAX_FILE_BYTES,
    MAX_TRACKS,
    VERSION,
    SceneDocument,
    TrackEntry,
)
from boxrt.scene.importers import (
    Detections,
    ImportOptions,
    Recording,
    read_cvat,
    read_detections,
    read_table,
    select_tracks,
)
from boxrt.scene.track import KeysLike, Track
from boxrt.scene.units import Units, check_units
from boxrt.scene.values import (
    Number,
    Numbers,
    as_number,
    as_sequence,
    as_size,
    read_bounded,
    set_frozen_fields,
)
from boxrt.validation import prefix_errors


@dataclass(frozen=True, init=False)
class Scene:
    """The objects in a video and their motion.

    Args:
        tracks: One `Track`, or one keyframe dict, per object.
        units: Whether boxes and paths are "fractions" or "pixels" of the upright first frame.
        canvas: The (width, height) that pixel coordinates refer to. Defaults to the first frame's.
        margin: The padding on each side of an interpolated box, as a fraction of the frame, or
            "random" to sample it from Beta(1, 8) as in the paper.
    """

    tracks: tuple[Track, ...]
    units: Units
    canvas: tuple[int, int] | None
    margin: float | Literal["random"]

    def __init__(
        self,
        tracks: Sequence[Track | KeysLike],
        units: Units = "fractions",
        canvas: Numbers | None = None,
        margin: Number | Literal["random"] = DEFAULT_MARGIN,
    ) -> None:
        if units not in get_args(Units):
            raise InputError(f'units must be "fractions" or "pixels", got {reprlib.repr(units)}')
        if canvas is not None and units != "pixels":
            raise InputError(f'canvas {canvas} is for pixels; remove it, or use units="pixels"')
        if margin != "random":
            margin = as_number(margin, 'margin, unless "random",', 0, 1)
        with prefix_errors("canvas"):
            size = None if canvas is None else as_size(canvas)
        set_frozen_fields(
            self, tracks=_as_tracks(tracks, units), units=units, canvas=size, margin=margin
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        document = SceneDocument.parse(text)
        tracks = []
        for index, entry in enumerate(document.tracks):
            with prefix_errors(f"tracks[{index}]"):
                tracks.append(entry.to_track())
        return cls(tracks, document.units, document.canvas, document.margin)

    @classmethod
    def from_mot(cls, path: StrPath, **options: Unpack[ImportOptions]) -> Self:
        """Import a MOTChallenge, KITTI or CSV table. See `from_recording` for the options."""
        return cls.from_recording(read_table(path), **options)

    @classmethod
    def from_cvat(
        cls, path: StrPath, *, task: str | int | None = None, **options: Unpack[ImportOptions]
    ) -> Self:
        """Import CVAT for video 1.1. `task` is the id or name of one video of a project."""
        return cls.from_recording(read_cvat(path, task=task), **options)

    @classmethod
    def from_detections(
        cls, detections: Iterable[Detections], **options: Unpack[ImportOptions]
    ) -> Self:
        """Import supervision's tracked `Detections`, one per video frame."""
        return cls.from_recording(read_detections(detections), **options)

    @classmethod
    def from_recording(cls, recording: Recording, **options: Unpack[ImportOptions]) -> Self:
        """Build a scene from a time range of a source video's tracks.

        Args:
            source_fps: The frame rate of the source video. Required.
            start: The source frame that becomes frame 0, in the source's numbering.
            num_frames: The number of frames in the video. Defaults to 16.
            fps: The frame rate of the video. Defaults to 4.
            ids: The objects to keep, at most 64. Defaults to all that are visible in the video.
            phrases: Phrases by object id. Defaults to the source's labels.
            canvas: The (width, height) of the source video, if the recording has no size.
        """
        tracks, canvas = select_tracks(recording, options), options.get("canvas")
        return cls(list(tracks.values()), "pixels", recording.size if canvas is None else canvas)

    def resolve_frames(self, num_frames: int) -> Self:
        """Return the scene with non-negative, ascending frame indices in a video of this length."""
        tracks = []
        for index, track in enumerate(self.tracks):
            with prefix_errors(f"tracks[{index}]"):
                tracks.append(track.resolve_frames(num_frames))
        return replace(self, tracks=tuple(tracks))

    def to_json(self) -> str:
        return SceneDocument(
            version=VERSION,
            units=self.units,
            canvas=None if self.canvas is None else list(self.canvas),
            margin=self.margin,
            tracks=[TrackEntry.from_track(track) for track in self.tracks],
        ).dump()

    @classmethod
    def load(cls, path: StrPath) -> Self:
        text = read_bounded(path, MAX_FILE_BYTES, "scene file")
        with prefix_errors(str(path)):
            return cls.from_json(text)

    def save(self, path: StrPath) -> Path:
        """Write the scene file atomically, and return its path."""
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(self.to_json(), encoding="utf-8")
        return expand_path(path)


Boxes = Scene | Sequence[Track | KeysLike] | StrPath


def as_scene(boxes: Boxes) -> Scene:
    """Convert a scene file path, or a list of tracks or keyframe dicts in fractions, to a scene."""
    if isinstance(boxes, Scene):
        return boxes
    if isinstance(boxes, str | os.PathLike):
        return Scene.load(boxes)
    return Scene(boxes)


def _as_tracks(items: Sequence[Track | KeysLike], units: Units) -> tuple[Track, ...]:
    with prefix_errors("tracks"):
        as_sequence(
            items,
            f"a list of at most {MAX_TRACKS} Tracks or dicts",
            min_length=0,
            max_length=MAX_TRACKS,
        )
    tracks: list[Track] = []
    for index, item in enumerate(items):
        with prefix_errors(f"tracks[{index}]"):
            track = item if isinstance(item, Track) else Track(item)
            check_units(track, units)
            if track.color is not None and any(track.color == other.color for other in tracks):
                raise InputError(
                    f"color {track.color} is already another object's id; change or omit it"
                )
        tracks.append(track)
    return tuple(tracks)
