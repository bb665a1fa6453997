"""The contact sheet: sample clips from each row, with their ground truth boxes overlaid."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from boxrt.evaluation.case import EvaluationCase
from boxrt.media.encoders import Frames
from boxrt.media.overlay import draw_boxes
from boxrt.scene import schedule

_FRAME_HEIGHT, _GAP, _TEXT_HEIGHT = 128, 10, 18  # pixels


class PreviewSample(NamedTuple):
    case: EvaluationCase
    frames: Frames


def draw_contact_sheet(columns: Mapping[str, Sequence[PreviewSample]]) -> Image.Image:
    """Draw a column per title and a row per clip. A cell shows the first and last frames."""
    cells = [[_draw_cell(*sample) for sample in column] for column in columns.values()]
    column_width, row_height = cells[0][0].width + _GAP, _FRAME_HEIGHT + _TEXT_HEIGHT + _GAP
    top = _GAP + _TEXT_HEIGHT
    size = _GAP + column_width * len(cells), top + row_height * len(cells[0])
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for column_index, title in enumerate(columns):
        left = _GAP + column_width * column_index
        draw.text((left, _GAP), title, "black", font_size=14)
        for row_index, cell in enumerate(cells[column_index]):
            sheet.paste(cell, (left, top + row_height * row_index))
    for row_index, (case, _) in enumerate(next(iter(columns.values()))):
        label = " ".join(f"{case.clip.name}: {case.clip.caption}".split())
        label_top = top + row_height * row_index + _FRAME_HEIGHT + 2
        draw.text((_GAP, label_top), label, "dimgrey", font_size=12)
    return sheet


def _draw_cell(case: EvaluationCase, frames: Frames) -> Image.Image:
    _, height, width, _ = frames.shape
    size = round(width * _FRAME_HEIGHT / height), _FRAME_HEIGHT
    end_frames = np.array([Image.fromarray(frames[index]).resize(size) for index in (0, -1)])
    draw_boxes(end_frames, schedule(case.build_scene(), len(end_frames), image_size=size))
    first, last = end_frames
    separator = np.full((_FRAME_HEIGHT, 2, 3), 255, np.uint8)
    return Image.fromarray(np.hstack([first, separator, last]))
