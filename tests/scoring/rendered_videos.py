"""Videos of rectangles whose true boxes are known, with independently chosen requested boxes."""

from contextlib import contextmanager

import numpy as np
import torch

from boxrt import Scene, Video
from boxrt.scene.scheduler import interpolate_boxes

WIDTH, HEIGHT, FRAME_COUNT = 80, 40, 5
SIZE = (WIDTH, HEIGHT, WIDTH, HEIGHT)
# These are not in the palette of the shapes dataset.
ORANGE, PINK, BACKGROUND = (240, 130, 20), (250, 170, 220), (20, 70, 70)


def render_frames(*objects):
    """Each object is (color, first box, last box) in pixels. Later ones occlude earlier ones."""
    frames = np.full((FRAME_COUNT, HEIGHT, WIDTH, 3), BACKGROUND)
    for color, start, end in objects:
        boxes = np.linspace(start, end, FRAME_COUNT).round().astype(int).clip(0)
        for frame, (x0, y0, x1, y1) in zip(frames, boxes, strict=True):
            frame[y0:y1, x0:x1] = color
    noise = np.random.default_rng(0).integers(-5, 6, frames.shape)
    return (frames + noise).astype(np.uint8)


def make_video(tracks, *objects, tracker="color"):
    """`tracks` are in pixels."""
    requested = interpolate_boxes(
        Scene(tracks, "pixels"), FRAME_COUNT, image_size=(WIDTH, HEIGHT), crop=(0, 0, 1, 1)
    )
    frames, widened = render_frames(*objects), requested.to_widened_schedule()
    return Video(frames, 4, 0, widened, "adapter", requested, tracker)


@contextmanager
def use_unusual_torch_defaults():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
