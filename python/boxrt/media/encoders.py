"""MP4, GIF and WebP encoders."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxrt.errors import InputError
from boxrt.files import StrPath, atomic_write, check_writable, expand_path

type Frames = NDArray[np.uint8]  # [frames, height, width, 3]

_BT709 = 1  # The H.273 code for BT.709 primaries, transfer characteristics and matrix.


@dataclass(frozen=True)
class _Encoder:
    name: str
    write: Callable[[Frames, float, Path], None]
    max_side: int
    max_pixels: float = math.inf
    max_fps: float = math.inf
    requires_even_sides: bool = False

    def check_size(self, width: int | None, height: int | None, scale: int) -> None:
        """A side of None is unknown, and is not checked."""
        sides = [side * scale for side in (width, height) if side]
        size = "x".join(str(side * scale) if side else "?" for side in (width, height))
        fix = f"lower scale from {scale}" if scale > 1 else "use a smaller size"
        if any(side > self.max_side for side in sides):
            raise InputError(
                f"{self.name} width and height must be at most {self.max_side}, got {size}; {fix}"
            )
        if math.prod(sides) > self.max_pixels:
            raise InputError(
                f"{self.name} frames must have at most {self.max_pixels:,} pixels, "
                f"got {size}; {fix}"
            )
        if self.requires_even_sides and any(side % 2 for side in sides):
            raise InputError(
                f"{self.name} width and height must be even, got {size}; use .webp or .gif"
            )


def check_output(
    path: StrPath,
    fps: float | None = None,
    *,
    width: int | None = None,
    height: int | None = None,
    scale: int = 1,
) -> Path:
    """Return the expanded `path`, or raise `InputError` if a video cannot be saved there.

    The video is `width` by `height` pixels, enlarged `scale` times. Omitted values are not checked.
    """
    path = expand_path(path)
    check_writable(path)
    if (suffix := path.suffix.lower()) not in _ENCODERS:
        raise InputError(f"cannot write {path}: the suffix must be one of {', '.join(_ENCODERS)}")
    if fps:
        check_frame_rate(suffix, fps)
    _ENCODERS[suffix].check_size(width, height, scale)
    return path


def check_frame_rate(suffix: str, fps: float) -> None:
    if fps > (max_fps := _ENCODERS[suffix].max_fps):
        raise InputError(f"this format supports at most {max_fps} fps, got {fps:g}; use .mp4")


def write_video(frames: Frames, fps: float, path: StrPath) -> Path:
    _, height, width, _ = frames.shape
    path = check_output(path, fps, width=width, height=height)
    with atomic_write(path) as temporary_path:
        _ENCODERS[path.suffix.lower()].write(frames, fps, temporary_path)
    return path


def _write_mp4(frames: Frames, fps: float, path: Path) -> None:
    import av
    from av.video.reformatter import ColorRange, Colorspace

    _, height, width, _ = frames.shape
    # Recovers both 23.976 and 24000/1001 from their floats.
    frame_rate = Fraction(fps).limit_denominator(1001)
    with av.open(path, "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", frame_rate, {"crf": "12"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        for pixels in frames:
            # The encoder's implicit conversion uses BT.601, regardless of the color tags.
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _write_gif(frames: Frames, fps: float, path: Path) -> None:
    _write_animation(frames, _compute_durations(len(frames), fps, resolution_ms=10), path, "GIF")


def _write_webp(frames: Frames, fps: float, path: Path) -> None:
    _write_animation(
        frames, _compute_durations(len(frames), fps, resolution_ms=1), path, "WEBP", lossless=True
    )


def _write_animation(
    frames: Frames, durations: list[int], path: Path, format: str, **options: bool
) -> None:
    first, *rest = map(Image.fromarray, frames)
    first.save(
        path, format, save_all=True, append_images=rest, duration=durations, loop=0, **options
    )


def _compute_durations(frame_count: int, fps: float, resolution_ms: int) -> list[int]:
    """Return frame durations in ms. Timestamps are rounded, so errors do not accumulate."""
    timestamps = [
        round(index * 1000 / resolution_ms / fps) * resolution_ms
        for index in range(frame_count + 1)
    ]
    return [end - start for start, end in pairwise(timestamps)]


# FFmpeg addresses a frame with 32-bit integers. Browsers display frames of 10 ms for 100 ms.
_ENCODERS = {
    ".mp4": _Encoder("MP4", _write_mp4, 16384, max_pixels=16000**2, requires_even_sides=True),
    ".gif": _Encoder("GIF", _write_gif, 65535, max_fps=50),
    ".webp": _Encoder("WebP", _write_webp, 16383, max_fps=90),
}
