import numpy as np
import pytest

from boxrt.data import open_data
from boxrt.data.shapes import BACKGROUNDS, COLORS, SHAPES, ShapeScene, ShapesDataset

AREA_FRACTIONS = {"ball": np.pi / 4, "block": 1, "triangle": 1 / 2, "diamond": 1 / 2}


@pytest.mark.parametrize("shape", SHAPES)
def test_shape_spans_its_box_with_its_color(shape):
    clip = ShapeScene((shape,), ("red",), "grey", np.array([[[8, 16, 48, 48]]]) / 64).render()
    red_mask = np.linalg.norm(clip.frames[0] - np.array(COLORS["red"]), axis=-1) < 85
    ys, xs = np.nonzero(red_mask)
    assert [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] == pytest.approx([8, 16, 48, 48], abs=1)
    assert red_mask.sum() == pytest.approx(AREA_FRACTIONS[shape] * 40 * 32, rel=0.03)
    assert clip.frames[0, 32, 0].tolist() == [BACKGROUNDS["grey"]] * 3


def test_later_objects_occlude_earlier_ones_and_all_are_captioned():
    boxes = np.tile([0.2, 0.2, 0.8, 0.8], (1, 2, 1))
    clip = ShapeScene(("ball", "block"), ("red", "blue"), "white", boxes).render()
    assert tuple(clip.frames[0, 32, 32]) == COLORS["blue"]
    assert clip.phrases == ("a red ball", "a blue block")
    assert clip.caption == "a red ball and a blue block on a white background"


def test_clip_depends_only_on_split_and_index():
    clip = open_data("shapes", "train")[5]
    assert clip.frames.shape == (16, 64, 64, 3)
    assert np.array_equal(clip.frames, ShapesDataset("train", 6)[-1].frames)
    assert not np.array_equal(clip.boxes, open_data("shapes", "test")[5].boxes)
    assert [clip.name for clip in ShapesDataset("test", 3)] == ["test-0", "test-1", "test-2"]


def test_paths_curve_in_both_splits_and_go_offscreen_only_in_train():
    for split, has_offscreen_boxes in ("train", True), ("test", False):
        clips = ShapesDataset(split, 60)
        tracks = np.concatenate([clip.boxes for clip in clips], axis=1)
        assert (abs(tracks - 0.5).max() > 0.5 + 1e-6) == has_offscreen_boxes
        assert abs(tracks - np.linspace(tracks[0], tracks[-1], 16)).max() > 0.2
        assert {len(clip.phrases) for clip in clips} == {1, 2, 3}
