"""Selection and resampling of a recording's tracks for one video."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Required, TypedDict

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from boxrt.errors import InputError
from boxrt.generation_config import GenerationConfig
from boxrt.options import PLAIN_NUMBER, FrameCount, FrameRate
from boxrt.scene.document import MAX_TRACKS
from boxrt.scene.importers.recording import Floats, Recording, SourceTrack
from boxrt.scene.importers.source import MAX_INDEX
from boxrt.scene.track import Track
from boxrt.scene.values import Numbers
from boxrt.validation import prefix_errors, translate_validation_errors

_MAX_LISTED_TRACKS = 300
_NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_INDEX), PLAIN_NUMBER]


class ImportOptions(TypedDict, total=False):
    """Selects the frames and objects of a recording to import."""

    source_fps: Required[float]  # No track format stores it.
    start: int | None  # the video's first frame, in the source's numbering
    num_frames: int | None
    fps: float | None
    ids: Sequence[int] | None
    phrases: Mapping[int, str] | None  # by id, overriding the source's labels
    canvas: Numbers | None


class _Selection(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source_fps: Annotated[float, Field(ge=0.001, le=100_000), PLAIN_NUMBER]
    start: _NonNegativeInt | None = None
    num_frames: FrameCount = GenerationConfig().num_frames
    fps: FrameRate = GenerationConfig().fps
    ids: Annotated[list[_NonNegativeInt], Field(min_length=1)] | None = None
    phrases: dict[_NonNegativeInt, str] = {}


def select_tracks(recording: Recording, options: ImportOptions) -> dict[int, Track]:
    """Return the selected tracks by id, with a hard key on each frame where they are visible."""
    fields = {name: value for name, value in options.items() if value is not None}
    fields.pop("canvas", None)
    with translate_validation_errors():
        selection = _Selection.model_validate(fields)
    frames = _compute_source_frames(recording, selection)
    visible_tracks = {track.id: track for track in recording.tracks if _is_visible(track, frames)}
    frame_range = _format_frame_range(recording, frames[0], frames[-1])
    if not visible_tracks:
        raise InputError(
            f"no object has a box on the video's frames, which are taken from {frame_range}; "
            f"the boxes lie on {_format_track_range(recording, recording.tracks)}, "
            "so change start, or check source_fps"
        )
    ids = list(dict.fromkeys(selection.ids or visible_tracks))
    for id in ids:
        if id not in visible_tracks:
            matches = [track for track in recording.tracks if track.id == id]
            reason = (
                f"lies on {_format_track_range(recording, matches)}"
                if matches
                else "is not in the source"
            )
            raise InputError(
                f"ids: {id} {reason}; "
                f"the video's {frame_range} show {_format_track_ids(visible_tracks.values())}"
            )
    if len(ids) > MAX_TRACKS:
        raise InputError(
            f"a scene takes at most {MAX_TRACKS} objects, "
            f"got {len(ids):,} on {frame_range}; "
            f"set ids to some of {_format_track_ids([visible_tracks[id] for id in ids])}"
        )
    if unknown_ids := selection.phrases.keys() - ids:
        raise InputError(f"phrases: {min(unknown_ids)} is not one of the ids {ids}; remove it")
    return _resample_tracks([visible_tracks[id] for id in ids], frames, selection.phrases)


def _compute_source_frames(recording: Recording, selection: _Selection) -> Floats:
    """Return the source frame index of each video frame, which may be fractional."""
    start = recording.start if selection.start is None else selection.start - recording.frame_base
    if start < 0:
        raise InputError(
            f"start: got {selection.start}, "
            f"but this source counts frames from {recording.frame_base}"
        )
    # Rounded, or floating-point error could put an index just before an object's first frame.
    steps = np.arange(selection.num_frames, dtype=np.float64)
    return start + (steps * selection.source_fps / selection.fps).round(6)


def _is_visible(track: SourceTrack, frames: Floats) -> bool:
    overlaps = track.frames[0] <= frames[-1] and frames[0] <= track.frames[-1]
    return bool(overlaps and track.is_present_at(frames).any())


def _resample_tracks(
    source_tracks: Sequence[SourceTrack], frames: Floats, phrases: Mapping[int, str]
) -> dict[int, Track]:
    tracks, errors = {}, []
    for source in source_tracks:
        try:
            tracks[source.id] = _resample_track(
                source, frames, phrases.get(source.id, source.label)
            )
        except InputError as error:
            errors.append(error)
    if errors and tracks:
        valid_ids = ",".join(map(str, tracks))
        raise InputError(f"{errors[0]}; to import only the valid objects, set ids to {valid_ids}")
    if errors:
        raise errors[0]
    return tracks


def _resample_track(track: SourceTrack, frames: Floats, phrase: str | None) -> Track:
    boxes = track.interpolate_at(frames).round(4)
    present = ~np.isnan(boxes[:, 0])
    # The first frame of each gap gets a key of None.
    keyframes = np.flatnonzero(present | np.append(False, present[:-1]))
    with prefix_errors(f"id {track.id}"):
        return Track(
            {frame: boxes[frame] if present[frame] else None for frame in keyframes}, phrase=phrase
        )


def _format_track_range(recording: Recording, tracks: Sequence[SourceTrack]) -> str:
    first = min(track.frames[0] for track in tracks)
    last = max(track.frames[-1] for track in tracks)
    return _format_frame_range(recording, first, last)


def _format_frame_range(recording: Recording, first: float, last: float) -> str:
    return f"frames {first + recording.frame_base:.0f} to {last + recording.frame_base:.0f}"


def _format_track_ids(tracks: Iterable[SourceTrack]) -> str:
    names = [f"{track.id} ({track.label})" if track.label else str(track.id) for track in tracks]
    suffix = (
        f" and {len(names) - _MAX_LISTED_TRACKS:,} more" if len(names) > _MAX_LISTED_TRACKS else ""
    )
    return ", ".join(names[:_MAX_LISTED_TRACKS]) + suffix
