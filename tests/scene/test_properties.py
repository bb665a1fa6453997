"""Property-based tests of the scheduler and the scene file format."""

from dataclasses import astuple

import numpy as np
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from boxrt.errors import InputError
from boxrt.scene import Scene, Soft, Track, schedule
from boxrt.scene.scheduler import interpolate_boxes

FRAME_COUNT = 12
deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=60)

coordinates = st.floats(-2, 3)
points = st.tuples(coordinates, coordinates)
boxes = st.builds(lambda a, b: (*map(min, a, b), *map(max, a, b)), points, points)
visible_boxes = st.tuples(*[st.floats(-1, 0.4)] * 2, *[st.floats(0.6, 2)] * 2)
crops = st.tuples(*[st.floats(0, 0.3)] * 2, *[st.floats(0.7, 1)] * 2)
margins = st.floats(0, 1) | st.just("random")


@st.composite
def tracks(draw):
    path = draw(st.none() | st.lists(points, min_size=1, max_size=4))
    keys = boxes | boxes.map(lambda box: Soft(*box))
    frames = st.integers(2, 6) | st.integers(-5, -1)
    later_keys = draw(st.dictionaries(frames, keys if path else keys | st.none(), max_size=4))
    phrase = draw(st.none() | st.text(max_size=9).filter(str.strip))
    return Track({0: draw(visible_boxes), **later_keys}, path, phrase)


scenes = st.builds(Scene, st.lists(tracks(), max_size=3), margin=margins)


def assert_keyframe_boxes_are_exact(scene, result):
    for index, track in enumerate(scene.tracks):
        for frame, key in track.keys.items():
            assert result.active[frame, index] == (key is not None)
            assert result.hard[frame, index] == isinstance(key, tuple)
            if key is not None:
                box = astuple(key) if isinstance(key, Soft) else key
                assert (result.boxes[frame, index] == np.float32(np.clip(box, 0, 1))).all()


def assert_boxes_are_ordered_and_inside_the_frame(boxes):
    low, high = boxes[..., :2], boxes[..., 2:]
    assert ((low >= 0) & (low <= high) & (high <= 1)).all()


@deterministic
@given(scenes)
def test_scene_invariants(scene):
    """One test checks them all, because generating a scene costs more than checking it."""
    result = schedule(scene, FRAME_COUNT, image_size=(384, 216))
    assert_keyframe_boxes_are_exact(scene, result)
    assert_boxes_are_ordered_and_inside_the_frame(result.boxes)
    assert Scene.from_json(scene.to_json().encode()) == scene


@deterministic
@given(visible_boxes, boxes, margins)
def test_soft_box_contains_interpolated_box(first, last, margin):
    scene = Scene([{0: first, -1: last}], margin=margin)
    soft = schedule(scene, FRAME_COUNT, image_size=(64, 64)).boxes[:, 0]
    time = np.arange(FRAME_COUNT)[:, None] / (FRAME_COUNT - 1)
    expected = np.clip((1 - time) * first + time * last, 0, 1)
    assert ((soft - expected) * (-1, -1, 1, 1) >= -1e-7).all()


@deterministic
@given(scenes, crops)
def test_soft_box_contains_projected_box_for_any_path_and_crop(scene, crop):
    try:
        result = schedule(scene, FRAME_COUNT, image_size=(384, 216), crop=crop)
    except InputError:  # The crop removes a key.
        reject()
    uncropped = interpolate_boxes(scene, FRAME_COUNT, image_size=(384, 216), crop=(0, 0, 1, 1))
    left, top, right, bottom = crop
    expected = np.clip(
        (uncropped.boxes - (left, top) * 2) / ((right - left, bottom - top) * 2), 0, 1
    )
    padding = (result.boxes - expected) * (-1, -1, 1, 1)
    assert (result.active == ~np.isnan(expected[..., 0])).all()
    assert (padding[result.active] >= -1e-7).all()
    assert (abs(padding[result.active & uncropped.is_keyframe]) <= 1e-7).all()


@deterministic
@given(visible_boxes, st.dictionaries(st.integers(1, FRAME_COUNT - 1), boxes, max_size=4), margins)
def test_soft_boxes_contain_piecewise_linear_interpolation(first, later_keys, margin):
    keys = {0: first, **dict(sorted(later_keys.items()))}
    frames = np.arange(max(keys) + 1)
    soft = schedule(Scene([keys], margin=margin), FRAME_COUNT, image_size=(64, 64)).boxes[frames, 0]
    sides = [np.interp(frames, list(keys), side) for side in zip(*keys.values(), strict=True)]
    assert ((soft - np.clip(sides, 0, 1).T) * (-1, -1, 1, 1) >= -1e-7).all()
