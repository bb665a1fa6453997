"""Video decoding that applies timestamps, color tags, rotation and the pixel aspect ratio."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation
from numpy.typing import NDArray
from PIL import Image

from boxrt.errors import InputError
from boxrt.media.color import UNSPECIFIED, apply_color_tags, is_bt2020
from boxrt.media.file_type import describe_rejected_file

# FFmpeg's default conversion to RGB is up to 3 levels too dark, which adds up on re-encoding.
_ACCURATE_AREA = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_MAX_SD_LONG_SIDE, _MAX_SD_SHORT_SIDE = 1279, 576  # where players switch from BT.601 to BT.709
# Larger values come from corrupt headers, and would make a tiny file cost hours or gigabytes.
_MAX_FRAME_SECONDS = 3600
_MAX_PIXEL_ASPECT = 10


@dataclass(frozen=True, eq=False)
class DecodedFrame:
    """A decoded frame. Conversion to RGB is deferred, because most frames are never sampled."""

    index: int
    start_time: float  # seconds
    duration: float
    frame: av.VideoFrame
    pixel_aspect: float

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) after display rotation, in source pixels."""
        size = self.frame.width, self.frame.height
        return size[::-1] if self._orientation[0, 0] == 0 else size

    @property
    def rotation(self) -> int:
        """The display rotation, in degrees counterclockwise."""
        return round(math.degrees(math.atan2(-self._orientation[0, 1], self._orientation[0, 0])))

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self._orientation) < 0)

    def to_rgb(self) -> NDArray[np.uint8]:
        """Convert to sRGB at the stored size and orientation."""
        return self._convert()  # other flags would change the frames of existing datasets

    def to_display_rgb(self, max_short_side: int) -> NDArray[np.uint8]:
        """Convert to upright sRGB with square pixels and even sides."""
        display_size = np.array([self.frame.width * self.pixel_aspect, self.frame.height])
        scale = min(1, max_short_side / display_size.min())
        width, height = (np.maximum(1, display_size * scale / 2).round() * 2).tolist()
        pixels = self._convert(int(width), int(height), _ACCURATE_AREA)
        if self._orientation[0, 0] == 0:
            pixels = pixels.swapaxes(0, 1)
        x_step, y_step = np.where(self._orientation.sum(0) < 0, -1, 1)
        return pixels[::y_step, ::x_step]

    def to_gray(self, size: int) -> NDArray[np.uint8]:
        """Return a square thumbnail of the stored luma."""
        with self._translate_conversion_errors():
            luma = self.frame.to_ndarray(width=size, height=size, format="gray")
        return np.asarray(luma, np.uint8)

    def _convert(
        self, width: int | None = None, height: int | None = None, flags: int | None = None
    ) -> NDArray[np.uint8]:
        frame, matrix = self.frame, self._guess_matrix()
        with self._translate_conversion_errors():
            pixels = frame.to_ndarray(
                width=width,
                height=height,
                format="rgb24",
                src_colorspace=matrix,
                interpolation=flags,
            )
        image = apply_color_tags(Image.fromarray(pixels), frame.color_primaries, frame.color_trc)
        return np.asarray(image)

    @contextmanager
    def _translate_conversion_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            frame = self.frame
            raise InputError(
                f"cannot convert {frame.format.name} pixels with the H.273 color tags "
                f"{frame.color_primaries}-{frame.color_trc}-{frame.colorspace} "
                f"to RGB: {error.strerror}"
            ) from None

    def _guess_matrix(self) -> Colorspace | None:
        """Return the YUV matrix that players assume, or None if the frame is tagged with one."""
        frame = self.frame
        if frame.colorspace != UNSPECIFIED:
            return None
        if is_bt2020(frame.color_primaries, frame.color_trc):
            return Colorspace.BT2020
        is_hd = max(self.size) > _MAX_SD_LONG_SIDE or min(self.size) > _MAX_SD_SHORT_SIDE
        return Colorspace.ITU709 if is_hd else Colorspace.ITU601

    @cached_property
    def _orientation(self) -> NDArray[np.float64]:
        """The display matrix's rotation and mirroring, which maps (x, y) to (x, y) @ matrix."""
        matrix = self.frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return np.eye(2)
        orientation = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].astype(float)
        orientation = (orientation / max(1, np.abs(orientation).max())).round()
        return orientation if np.linalg.det(orientation) else np.eye(2)  # as players do


def decode_video(path: Path) -> Iterator[DecodedFrame]:
    """Yield at least one frame, or raise an `InputError` whose message is only the cause."""
    frame_count = 0
    try:
        with _open_container(path) as container:
            for decoded in _decode_frames(container):
                yield decoded
                frame_count += 1
        if frame_count == 0:
            raise InputError("it has no frames")
    except (av.FFmpegError, OSError, ValueError) as error:
        location = f"after frame {frame_count - 1}, " if frame_count else ""
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{location}{cause}") from None


def _open_container(path: Path) -> InputContainer:
    try:
        # FFmpeg would parse a relative path that contains a colon as a URL.
        return av.open(path.absolute(), "r")
    except av.FFmpegError:
        with path.open("rb") as file:
            raise InputError(describe_rejected_file(file)) from None


def _decode_frames(container: InputContainer) -> Iterator[DecodedFrame]:
    stream = _select_stream(container)
    pixel_aspect = float(stream.sample_aspect_ratio or 1)
    if not 1 / _MAX_PIXEL_ASPECT <= pixel_aspect <= _MAX_PIXEL_ASPECT:
        raise InputError(f"it is damaged: its pixel aspect ratio is {pixel_aspect:g}")
    default_duration = 1 / float(stream.guessed_rate or 25)
    # AVI stores only DTS, and the PTS that FFmpeg synthesizes for H.264 is out of order.
    time_base, is_avi = stream.time_base or 0, container.format.name == "avi"
    end_time = 0.0
    for index, frame in enumerate(container.decode(stream)):
        if frame.is_corrupt:  # the decoder has filled the missing parts with guesses
            raise InputError("it is damaged")
        timestamp = frame.dts if is_avi else frame.pts
        start_time = end_time if timestamp is None else float(timestamp * time_base)
        duration = float(frame.duration * time_base) or default_duration
        if max(duration, start_time - end_time if index else 0) > _MAX_FRAME_SECONDS:
            raise InputError(f"it is damaged: a frame lasts more than {_MAX_FRAME_SECONDS} s")
        end_time = start_time + duration
        yield DecodedFrame(index, start_time, duration, frame, pixel_aspect)


def _select_stream(container: InputContainer) -> av.VideoStream:
    if not isinstance(stream := container.streams.best("video"), av.VideoStream):
        raise InputError(f"the {container.format.long_name} file has no video stream")
    if stream.codec_context is None:
        raise InputError(f"the codec of this {container.format.long_name} file is unsupported")
    # FFmpeg reports a file that ends between two frames as a normal end.
    file_size = container.size or math.inf
    if any(entry.pos + entry.size > file_size for entry in stream.index_entries[-1:]):
        raise InputError("it is truncated")
    return stream
