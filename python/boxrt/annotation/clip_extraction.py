"""Splits a video into shots, samples clips from them, and measures each clip's motion."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxrt.annotation.settings import AnnotationSettings
from boxrt.annotation.source import SourceError
from boxrt.errors import InputError
from boxrt.media.decoding import DecodedFrame, decode_video
from boxrt.media.encoders import Frames
from boxrt.perception.boxes import Frame

_TIME_TOLERANCE = 0.002  # seconds, because some containers round timestamps to milliseconds
_THUMBNAIL_SIZE = 64  # frames are downscaled before comparison, which averages out noise
_CHANGE_THRESHOLD = 0.1  # for pixel values in [0, 1]


@dataclass(frozen=True, eq=False)
class SampledClip:
    """Frames of one shot, sampled at a fixed time interval."""

    decoded_frames: tuple[DecodedFrame, ...]
    max_short_side: int

    @property
    def frame_indices(self) -> list[int]:
        return [frame.index for frame in self.decoded_frames]

    def to_rgb(self) -> Frames:
        with _translate_decoding_errors():
            return np.stack(
                [frame.to_display_rgb(self.max_short_side) for frame in self.decoded_frames]
            )


class ShotBoundaryDetector:
    """Detects hard cuts as a jump in the frame difference, which stays steady during a pan."""

    def __init__(self) -> None:
        self._thumbnail: NDArray[np.float64] | None = None
        self._difference: float | None = None

    def is_shot_start(self, frame: DecodedFrame, next_frame: DecodedFrame | None) -> bool:
        thumbnail = _make_thumbnail(frame)
        previous, self._thumbnail = self._thumbnail, thumbnail
        if previous is None:
            return True
        baseline, self._difference = self._difference, np.abs(thumbnail - previous).mean()
        if baseline is None:  # A video may start with one black frame, so use the next difference.
            baseline = (
                np.abs(_make_thumbnail(next_frame) - thumbnail).mean() if next_frame else np.inf
            )
        return bool(self._difference - baseline > _CHANGE_THRESHOLD)


def extract_clips(path: Path, settings: AnnotationSettings) -> Iterator[SampledClip]:
    """Sample by timestamp at `settings.fps`, so the source frame rate may differ or vary."""
    detector, clip_count = ShotBoundaryDetector(), 0
    sampled: list[DecodedFrame] = []
    shot_start_time, sample_count = 0.0, 0
    for frame, next_frame in pairwise(chain(_decode_source(path), [None])):
        assert frame is not None
        if detector.is_shot_start(frame, next_frame) or (sampled and sampled[0].size != frame.size):
            sampled, shot_start_time, sample_count = [], frame.start_time, 0
        end_time = next_frame.start_time if next_frame else frame.start_time + frame.duration
        while shot_start_time + sample_count / settings.fps < end_time - _TIME_TOLERANCE:
            sampled.append(frame)
            sample_count += 1
            if len(sampled) == settings.num_frames:
                yield SampledClip(tuple(sampled), settings.size)
                sampled, clip_count = [], clip_count + 1
    if clip_count == 0:
        raise SourceError(
            f"no shot is long enough for a clip of {settings.num_frames} frames at "
            f"{settings.fps:g} fps; lower --frames, or raise --fps"
        )


def compute_motion_fraction(first: Frame, last: Frame) -> float:
    """Return the fraction of pixels that differ by more than `_CHANGE_THRESHOLD`."""
    size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
    thumbnails = (Image.fromarray(frame).resize(size) for frame in (first, last))
    before, after = (np.asarray(image) / 255 for image in thumbnails)
    return float((np.abs(after - before).max(-1) > _CHANGE_THRESHOLD).mean())


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise SourceError(f"cannot decode the video: {error}") from None


def _decode_source(path: Path) -> Iterator[DecodedFrame]:
    with _translate_decoding_errors():
        yield from decode_video(path)


def _make_thumbnail(decoded: DecodedFrame) -> NDArray[np.float64]:
    with _translate_decoding_errors():
        return np.asarray(decoded.to_gray(_THUMBNAIL_SIZE) / 255, np.float64)
