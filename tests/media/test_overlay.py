import numpy as np
import pytest
from numpy.testing import assert_array_equal

from boxrt.errors import InputError
from boxrt.request import Video
from boxrt.scene import Scene, Soft, schedule

BOX = (0.25, 0.25, 0.75, 0.5)
PIXEL_SYMBOLS = {(255, 0, 0): "R", (255, 255, 255): "w", (99, 99, 99): "."}


def make_gray_video(keys):
    boxes = schedule(Scene([keys]), 2, image_size=(16, 16))
    return Video(np.full((2, 16, 16, 3), 99, np.uint8), 4, 7, boxes, "adapter")


def format_pixels(row):
    return "".join(PIXEL_SYMBOLS[tuple(pixel)] for pixel in row.tolist())


def test_hard_box_is_solid_with_contrasting_border():
    frame = make_gray_video({0: BOX}).with_boxes(2).frames[0]
    assert format_pixels(frame[8]) == ".......wRRRRRRRRRRRRRRRRw......."
    assert format_pixels(frame[:, 16]) == ".......wRw....wRw..............."


def test_soft_box_is_dashed():
    frame = make_gray_video({0: Soft(*BOX)}).with_boxes(2).frames[0]
    assert format_pixels(frame[8]) == ".......wRRRR....RRRR...Rw......."


def test_box_outside_frame_is_drawn_on_edge():
    frame = make_gray_video({0: (1.5, 0, 2, 1), 1: BOX}).with_boxes().frames[0]
    assert format_pixels(frame[8]) == "..............wR"


def test_original_video_and_inactive_frames_are_unchanged():
    video = make_gray_video({0: BOX})
    annotated = video.with_boxes()
    assert (video.frames == 99).all()
    assert (annotated.frames[1] == 99).all()
    assert repr(annotated) == "Video(2 frames of 16x16, fps=4, seed=7, control='adapter')"


def test_video_without_boxes_is_only_upscaled():
    frames = np.arange(6, dtype=np.uint8).reshape(1, 1, 2, 3)
    assert_array_equal(Video(frames, 4, 0).with_boxes(2).frames[0, ..., 0], [[0, 0, 3, 3]] * 2)


@pytest.mark.parametrize("scale", [0, 1.5, 17])
def test_invalid_scale_is_rejected(scale):
    with pytest.raises(InputError, match=f"from 1 to 16, got {scale}"):
        make_gray_video({0: BOX}).with_boxes(scale)
