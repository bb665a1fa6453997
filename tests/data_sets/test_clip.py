import numpy as np
import pytest

from boxrt import InputError
from boxrt.data import LabelledClip
from boxrt.data.clip import crop_clip


@pytest.fixture
def wide_clip():
    """A 128x64 clip with a descending white square, a static box at the left, and a NaN box."""
    frames, boxes = np.zeros((6, 64, 128, 3), np.uint8), np.full((6, 3, 4), np.nan, np.float32)
    for index in range(6):
        frames[index, 8 * index : 8 * index + 16, 56:72] = 255
        boxes[index, :2] = [56 / 128, index / 8, 72 / 128, index / 8 + 0.25], [0, 0, 0.125, 0.5]
    return LabelledClip("wide", frames, "a caption", ("a", "b", "c"), boxes)


def test_centre_crop_keeps_boxes_outside_the_region(wide_clip):
    clip = crop_clip(wide_clip, 64, 64, 2)
    assert np.array_equal(clip.frames, wide_clip.frames[:2, :, 32:96])
    np.testing.assert_allclose(clip.boxes[0, :2], [[0.375, 0, 0.625, 0.25], [-0.5, 0, -0.25, 0.5]])
    assert np.isnan(clip.boxes[:, 2]).all()


def test_random_crop_keeps_boxes_aligned_with_objects(wide_clip):
    corners = set()
    for seed in range(20):
        clip = crop_clip(wide_clip, 32, 32, 3, np.random.default_rng(seed))
        corners.add(tuple(clip.boxes[0, 0, :2]))
        for frame, boxes in zip(clip.frames, clip.boxes, strict=True):
            ys, xs = np.nonzero(frame[..., 0] > 127)
            actual = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            assert actual == pytest.approx(boxes[0].clip(0, 1) * 32, abs=0.6)
    assert len({x for x, _ in corners}) == 20
    assert len({y for _, y in corners}) == 4  # every window of three frames


def test_short_clip_error_names_the_clip(wide_clip):
    with pytest.raises(InputError, match="'wide' has 6 frames, but num_frames is 7"):
        crop_clip(wide_clip, 64, 64, 7)
