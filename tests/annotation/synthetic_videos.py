"""Small synthetic videos with known content."""

from fractions import Fraction

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)


def make_sliding_square(frame_count, size=(64, 48), step=1):
    """Return frames of a white 16-pixel square on black, with its left edge at `step * index`."""
    frames = np.zeros((frame_count, size[1], size[0], 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[16:32, index * step : index * step + 16] = 255
    return frames


def find_left_edges(frames):
    return [int((frame[24, :, 0] > 128).argmax()) for frame in frames]


def write_test_video(
    path, frames, fps=8, timestamps=None, configure_stream=lambda stream: None, options=None
):
    """Pass `timestamps`, in seconds, for a variable frame rate."""
    path.parent.mkdir(parents=True, exist_ok=True)
    timestamps = np.arange(len(frames)) / fps if timestamps is None else timestamps
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", fps, {"crf": "8", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.height, codec.width = frames[0].shape[:2]
        codec.time_base = MILLISECOND
        configure_stream(stream)
        for timestamp, pixels in zip(timestamps, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = round(timestamp * 1000), MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
