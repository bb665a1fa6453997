from dataclasses import replace

import grimp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from boxrt import InputError, Soft, Video
from boxrt.data.shapes import ShapeScene
from boxrt.perception.boxes import BoxPrompt, compute_iou
from boxrt.perception.color_tracker import track_colors
from boxrt.perception.scoring import score_video
from scoring.rendered_videos import (
    ORANGE,
    PINK,
    SIZE,
    make_video,
    render_frames,
    use_unusual_torch_defaults,
)

LEFT, RIGHT = (4, 4, 20, 20), (60, 4, 76, 20)
LOWER_LEFT, LOWER_RIGHT = (4, 22, 20, 38), (60, 22, 76, 38)
OUTSIDE = (-24, 4, -8, 20)


def test_exact_motion_scores_one_despite_the_soft_box_margin():
    score = score_video(make_video([{0: LEFT, -1: RIGHT}], (ORANGE, LEFT, RIGHT)))
    assert_allclose(score.boxes[:, 0] * SIZE, np.linspace(LEFT, RIGHT, 5))
    assert repr(score) == "VideoScore(iou=(1.0,), tracker='color')"


def test_iou_is_averaged_over_frames_and_then_over_objects():
    tracks = [{0: LEFT, -1: RIGHT}, {0: LOWER_LEFT, 2: LOWER_LEFT}]
    score = score_video(make_video(tracks, (ORANGE, LEFT, LEFT), (PINK, LOWER_LEFT, LOWER_LEFT)))
    assert_allclose(score.frame_iou.T, [[1, 2 / 30, 0, 0, 0], [1, 1, 1, np.nan, np.nan]])
    assert score.iou == pytest.approx((16 / 75, 1))
    assert score.mean_iou == pytest.approx((16 / 75 + 1) / 2)


def test_tracked_boxes_depend_only_on_the_first_box():
    scores = [
        score_video(make_video([{0: LEFT, -1: end}], (ORANGE, LEFT, RIGHT)))
        for end in (RIGHT, LOWER_LEFT)
    ]
    assert_array_equal(scores[0].boxes, scores[1].boxes)


def test_swapped_objects_score_zero_on_the_last_frame():
    tracks = [{0: LEFT, -1: RIGHT}, {0: LOWER_LEFT, -1: LOWER_RIGHT}]
    video = make_video(tracks, (ORANGE, LEFT, LOWER_RIGHT), (PINK, LOWER_LEFT, RIGHT))
    assert_allclose(score_video(video).frame_iou[[0, -1]], [[1, 1], [0, 0]])


def test_object_is_found_again_after_full_occlusion():
    tracks = [{0: LEFT, -1: RIGHT}, {0: RIGHT, -1: LEFT}]
    score = score_video(make_video(tracks, (ORANGE, LEFT, RIGHT), (PINK, RIGHT, LEFT)))
    assert_allclose(score.frame_iou.T, [[1, 1, 0, 1, 1], [1] * 5])


def test_overlapping_first_boxes_are_separated():
    inner = (12, 8, 26, 18)
    tracks = [{0: LEFT, -1: LOWER_LEFT}, {0: inner, -1: RIGHT}]
    video = make_video(tracks, (ORANGE, LEFT, LOWER_LEFT), (PINK, inner, RIGHT))
    assert_allclose(score_video(video).frame_iou[-1], [1, 1])


@pytest.mark.parametrize("first_frame", [0, 2])
def test_objects_of_one_color_are_separated_by_position(first_frame):
    tracks = [{0: LEFT, -1: LOWER_LEFT}, {first_frame: RIGHT, -1: RIGHT}]
    video = make_video(tracks, (ORANGE, LEFT, LOWER_LEFT), (ORANGE, RIGHT, RIGHT))
    assert_allclose(score_video(video).frame_iou[-1], [1, 1])


@pytest.mark.parametrize("objects", [[], [(ORANGE, RIGHT, LEFT)]])
def test_object_that_is_absent_from_its_first_box_scores_zero(objects):
    score = score_video(make_video([{0: LEFT, -1: LEFT}], *objects))
    assert score.iou == (0,)
    assert np.isnan(score.boxes).all()


@pytest.mark.parametrize("box", [(0.6, 0.6, 0.9, 0.9), (0, 0.8, 1, 1), (0.5, 0, 0.52, 0.02)])
@pytest.mark.parametrize("background", ["black", "grey", "white"])
def test_background_gradient_is_not_tracked_as_its_box(background, box):
    scene = ShapeScene(("ball",), ("red",), background, np.array([[(0.1, 0.1, 0.4, 0.4)]]))
    tracked = track_colors(scene.render().frames, [BoxPrompt(0, np.array(box))])
    assert compute_iou(tracked, box).max() < 0.2


@pytest.mark.parametrize("shape", ["ball", "block", "triangle", "diamond"])
def test_antialiased_shape_is_tracked_to_within_two_pixels(shape):
    boxes = np.linspace([(0.1, 0.1, 0.4, 0.4)], [(0.53, 0.47, 0.92, 0.95)], 4)
    frames = ShapeScene((shape,), ("blue",), "grey", boxes).render().frames
    tracked = track_colors(frames, [BoxPrompt(0, boxes[0, 0])])
    assert_allclose(tracked[0], boxes[:, 0], atol=2 / frames.shape[1])


def test_speckles_do_not_extend_a_box():
    video = make_video([{0: LEFT, -1: LEFT}], (ORANGE, LEFT, LEFT))
    video.frames[1:, 30:32, 70:72] = ORANGE
    assert score_video(video).iou == (1,)


def test_entering_object_is_tracked_from_its_first_visible_box():
    score = score_video(make_video([{0: OUTSIDE, -1: RIGHT}], (ORANGE, OUTSIDE, RIGHT)))
    assert_allclose(score.frame_iou[:, 0], [np.nan, 1, 1, 1, 1])


@pytest.mark.parametrize(("end", "expected"), [(OUTSIDE, np.nan), (RIGHT, 0)])
def test_box_outside_the_frame_is_scored_only_if_the_object_stays(end, expected):
    score = score_video(make_video([{0: RIGHT, -1: OUTSIDE}], (ORANGE, RIGHT, end)))
    assert_allclose(score.frame_iou[-1], expected)


def test_unconstrained_frames_are_tracked_but_not_scored():
    score = score_video(make_video([{0: LEFT, 1: None, -1: RIGHT}], (ORANGE, LEFT, RIGHT)))
    assert_allclose(score.frame_iou[:, 0], [1, np.nan, np.nan, np.nan, 1])
    assert not np.isnan(score.boxes).any()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({0: LEFT, -1: Soft(0, 0, 80, 40)}, [1] * 5),
        ({0: Soft(0, 0, 40, 40), -1: LEFT}, [1] * 5),
        ({0: LEFT, -1: Soft(12, 0, 80, 40)}, [1, 7 / 8, 6 / 8, 5 / 8, 4 / 8]),
        ({0: Soft(0, 0, 40, 40), 2: (4, 4, 36, 20), 4: None}, [1, 1, 0.5, 0.5, np.nan]),
    ],
)
def test_soft_boxes_are_scored_by_containment(keys, expected):
    assert_allclose(score_video(make_video([keys], (ORANGE, LEFT, LEFT))).frame_iou[:, 0], expected)


def test_tracker_argument_overrides_the_videos_tracker():
    video = make_video([{0: LEFT}], (ORANGE, LEFT, LEFT), tracker="owner/name")
    assert score_video(video, tracker="color").iou == (1,)


def test_invalid_arguments_are_rejected():
    video = make_video([{0: LEFT}])
    with pytest.raises(InputError, match="video: got a ndarray"):
        score_video(video.frames)
    for without_boxes in Video(render_frames(), 4, 0), make_video([]):
        with pytest.raises(InputError, match="no requested boxes"):
            score_video(without_boxes)
    with pytest.raises(InputError, match="tracker: got ''"):
        score_video(video, tracker="")
    with pytest.raises(InputError, match="device: got 'gpu'"):
        score_video(video, tracker="owner/name", device="gpu")
    with pytest.raises(InputError, match="scheduled for 5 frames, but there are 2"):
        replace(video, frames=video.frames[:2], boxes=None)


def test_result_is_independent_of_torch_defaults():
    video = make_video([{0: LEFT, -1: RIGHT}], (ORANGE, LEFT, RIGHT))
    with use_unusual_torch_defaults():
        assert score_video(video).iou == (1,)


def test_color_tracker_imports_neither_transformers_nor_scipy():
    graph = grimp.build_graph("boxrt", include_external_packages=True, cache_dir=None)
    imported = graph.find_upstream_modules("boxrt.perception.color_tracker")
    assert not imported & {"transformers", "scipy", "boxrt.data.shapes"}
    assert "scipy" not in graph.find_upstream_modules("boxrt.perception.scoring")
