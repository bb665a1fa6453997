"""Drawing of scheduled boxes and captions on video frames."""

import textwrap
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from boxrt.scene import BoxSchedule

_LUMA_WEIGHTS = (0.2126, 0.7152, 0.0722)
_LINE_WIDTH_DIVISOR = 128  # The line width is the frame's shorter side divided by this.
_DASH_LENGTH = 4  # in line widths
_TEXT_SIZE = 18
_TEXT_PADDING = 4
_MAX_CAPTION_LENGTH = 40


def draw_boxes(frames: NDArray[np.uint8], schedule: BoxSchedule) -> None:
    """Outline each active box in place, in its id color: solid if hard, dashed if soft."""
    _, height, width, _ = frames.shape
    line_width = max(1, round(min(height, width) / _LINE_WIDTH_DIVISOR))

    for index, track in np.argwhere(schedule.active):
        x0, y0, x1, y1 = schedule.boxes[index, track]
        column_insets = _compute_insets(x0, x1, width, line_width)
        row_insets = _compute_insets(y0, y1, height, line_width)
        y, x = _find_outline_pixels(row_insets, column_insets, line_width)
        inset_x, inset_y = column_insets[x], row_insets[y]
        inset = np.minimum(inset_x, inset_y)
        edge_position = np.where(inset_y < inset_x, x, y)
        mask = schedule.hard[index, track] | (edge_position // (_DASH_LENGTH * line_width) % 2 == 0)
        color = schedule.colors[track]
        # A contrasting border keeps the line visible on a background of the same color.
        frames[index, y[mask], x[mask]] = _get_contrasting_gray(color)
        mask &= (inset >= 0) & (inset < line_width)
        frames[index, y[mask], x[mask]] = np.rint(color * 255)


def draw_captions(
    frames: NDArray[np.uint8], schedule: BoxSchedule, phrases: Sequence[str | None]
) -> None:
    """Draw the frame index in a corner and each phrase above its box, in place."""
    _, height, width, _ = frames.shape
    font = ImageFont.load_default(_TEXT_SIZE)
    labels = {
        track: _render_label(
            _format_caption(phrase) or f"tracks[{track}]", schedule.colors[track], font
        )
        for track, phrase in enumerate(phrases)
        if phrase
    }
    for index, pixels in enumerate(frames):
        image = Image.fromarray(pixels)
        for track, label in labels.items():
            if schedule.active[index, track]:
                x, y = np.rint(schedule.boxes[index, track, :2] * (width, height)).astype(int)
                image.paste(label, (max(0, min(x, width - label.width)), max(0, y - label.height)))
        frame_label = _render_label(f"frame {index}", np.zeros(3, np.float32), font)
        image.paste(frame_label, (width - frame_label.width, height - frame_label.height))
        pixels[:] = image


def _format_caption(phrase: str) -> str:
    """Shorten `phrase` to one line of ASCII, because Pillow's default font has no other glyphs."""
    ascii_text = unicodedata.normalize("NFKD", phrase).encode("ascii", "ignore").decode()
    return textwrap.shorten(ascii_text, _MAX_CAPTION_LENGTH, placeholder="...")


def _render_label(
    text: str, color: NDArray[np.float32], font: ImageFont.FreeTypeFont | ImageFont.ImageFont
) -> Image.Image:
    size = round(font.getlength(text)) + 2 * _TEXT_PADDING, _TEXT_SIZE + 2 * _TEXT_PADDING
    label = Image.new("RGB", size, tuple(round(255 * channel) for channel in color.tolist()))
    ImageDraw.Draw(label).text((_TEXT_PADDING, 1), text, (_get_contrasting_gray(color),) * 3, font)
    return label


def _get_contrasting_gray(color: NDArray[np.float32]) -> int:
    return 0 if color @ _LUMA_WEIGHTS > 0.5 else 255


def _find_outline_pixels(
    row_insets: NDArray[np.int64], column_insets: NDArray[np.int64], line_width: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the row and column indices of the pixels in a box's line and its border."""
    rows, columns = np.flatnonzero(row_insets >= -1), np.flatnonzero(column_insets >= -1)
    y, x = np.nonzero(
        (row_insets[rows, None] <= line_width) | (column_insets[columns] <= line_width)
    )
    return rows[y], columns[x]


def _compute_insets(low: float, high: float, size: int, line_width: int) -> NDArray[np.int64]:
    """Return each pixel's distance to the nearer end of `low..high`, negative outside it."""
    # An empty box on the frame's edge stays one line wide, inside the frame.
    start = min(round(low * size), size - line_width)
    stop = max(round(high * size), start + line_width)
    pixels = np.arange(size)
    return np.minimum(pixels - start, stop - 1 - pixels)
