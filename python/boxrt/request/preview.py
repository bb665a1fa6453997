"""Renders a scene's boxes as a video, without loading a model."""

import numpy as np
from PIL import Image

from boxrt.hub import DEFAULT_MODEL
from boxrt.hub.registry import BUNDLED, MODULE_DIRECTORY, read_named_defaults
from boxrt.media import ImageSource
from boxrt.media.overlay import draw_boxes, draw_captions
from boxrt.request.framing import frame_scene
from boxrt.request.request import Request
from boxrt.request.settings import apply_options
from boxrt.request.video import Video
from boxrt.scene import Boxes

_LONGER_SIDE = 640
_BACKGROUND = (224, 224, 224)
_BACKGROUND_PALETTE_SIZE = 224  # of a GIF's 256 colours; the rest are for boxes and captions


def preview(
    boxes: Boxes,
    first_frame: ImageSource | None = None,
    *,
    model: str = DEFAULT_MODEL,
    num_frames: int | None = None,
    width: int | None = None,
    height: int | None = None,
    fps: float | None = None,
    seed: int = 0,
) -> Video:
    """Draw the boxes that `generate` would use over its crop of the first frame.

    The arguments are those of `generate`, but `model` is not loaded. The result has the video's
    aspect ratio, at a legible size.
    """
    request = Request(
        "",
        boxes,
        first_frame,
        num_frames=num_frames,
        width=width,
        height=height,
        fps=fps,
        seed=seed,
    )
    image = request.first_frame
    image_size = image.size if image else None
    settings = apply_options(read_named_defaults(model), request.options, image_size)
    framed = frame_scene(request.scene, settings, image_size)
    has_module = model in BUNDLED and (BUNDLED[model] / MODULE_DIRECTORY).is_dir()
    schedule = framed.schedule(soft_boxes=has_module, seed=seed)

    size = _compute_display_size(settings.width, settings.height)
    if image is None:
        background = Image.new("RGB", size, _BACKGROUND)
    else:
        left, top, right, bottom = np.multiply(framed.crop, image.size * 2)
        background = image.resize(size, Image.Resampling.LANCZOS, (left, top, right, bottom))
        # Quantising once avoids per-frame work and flicker in a GIF.
        background = background.quantize(_BACKGROUND_PALETTE_SIZE).convert("RGB")
    frames = np.repeat(np.asarray(background)[None], settings.num_frames, axis=0)
    draw_boxes(frames, schedule)
    draw_captions(frames, schedule, [track.phrase for track in request.tracks])
    return Video(frames, settings.fps, seed)


def _compute_display_size(width: int, height: int) -> tuple[int, int]:
    """Both sides are even, as MP4 requires."""
    half_scale = _LONGER_SIDE / max(width, height) / 2
    return 2 * max(1, round(width * half_scale)), 2 * max(1, round(height * half_scale))
