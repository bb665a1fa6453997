import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from boxrt.errors import InputError
from boxrt.scene import Scene, Soft, Track, schedule
from boxrt.scene.scheduler import interpolate_boxes

LEFT, RIGHT = (0.0, 0.4, 0.2, 0.6), (0.8, 0.4, 1.0, 0.6)


def schedule_track(track, frame_count, *, margin=0, size=(100, 100), **options):
    return schedule(Scene([track], margin=margin), frame_count, image_size=size, **options)


def assert_boxes(result, expected):
    assert_allclose(result.boxes[:, 0], expected, atol=1e-7)


def assert_centers(result, expected):
    assert_allclose((result.boxes[:, 0, :2] + result.boxes[:, 0, 2:]) / 2, expected, atol=1e-7)


def make_box(x, y, half_size=0.1):
    return x - half_size, y - half_size, x + half_size, y + half_size


def test_frames_between_keys_are_widened_and_soft():
    result = schedule_track({0: LEFT, -1: RIGHT}, 3, margin=0.1)
    assert_boxes(result, [LEFT, (0.3, 0.3, 0.7, 0.7), RIGHT])
    assert result.hard[:, 0].tolist() == [True, False, True]


def test_default_margin_is_a_ninth():
    result = schedule(Scene([{0: make_box(0.5, 0.5, 0.5 / 3), 2: None}]), 3, image_size=(9, 9))
    assert_allclose(result.boxes[1, 0] * 9, [2, 2, 7, 7], atol=1e-6)


def test_soft_key_is_not_widened():
    result = schedule_track({0: Soft(*LEFT)}, 1, margin=0.1)
    assert_boxes(result, [LEFT])
    assert (result.active.item(), result.hard.item()) == (True, False)


def test_track_is_unconstrained_outside_its_keys():
    result = schedule_track({-2: RIGHT, 1: LEFT}, 5)
    assert result.active[:, 0].tolist() == [False, True, True, True, False]
    assert not result.boxes[[0, 4]].any()


def test_box_is_constant_until_none_key():
    result = schedule_track({0: LEFT, 2: None, 4: RIGHT}, 5, margin=0.1)
    assert result.active[:, 0].tolist() == [True, True, False, False, True]
    assert result.hard[:, 0].tolist() == [True, False, False, False, True]
    assert_allclose(result.boxes[1, 0], (0, 0.3, 0.3, 0.7))


def test_entering_box_is_interpolated_then_clamped_then_widened():
    result = schedule_track({0: (-0.8, 0.4, -0.6, 0.6), 4: (0.4, 0.4, 0.6, 0.6)}, 5, margin=0.1)
    assert_allclose(
        result.boxes[:, 0, ::2], [(0, 0), (0, 0.1), (0, 0.1), (0, 0.4), (0.4, 0.6)], atol=1e-7
    )


def test_equal_keys_may_resolve_to_same_frame():
    assert_boxes(schedule_track({0: LEFT, -1: LEFT}, 1), [LEFT])


def test_path_is_followed_at_constant_speed_to_last_frame():
    corner = Track({1: make_box(0.2, 0.2)}, path=[(0.2, 0.2), (0.8, 0.2), (0.8, 0.2), (0.8, 0.4)])
    result = schedule_track(corner, 6)
    assert_centers(result, [(0, 0), (0.2, 0.2), (0.4, 0.2), (0.6, 0.2), (0.8, 0.2), (0.8, 0.4)])
    assert result.active[:, 0].tolist() == [False] + [True] * 5
    assert result.hard[:, 0].tolist() == [False, True] + [False] * 4


def test_path_connects_keys_with_linear_box_size():
    result = schedule_track(
        Track({0: make_box(0.2, 0.2), 2: make_box(0.6, 0.6, 0.3)}, path=[(0.6, 0.2)]), 4
    )
    assert_boxes(result, [(0.1, 0.1, 0.3, 0.3), (0.4, 0, 0.8, 0.4), (0.3, 0.3, 0.9, 0.9), [0] * 4])


def test_intermediate_key_offsets_path():
    keys = {0: make_box(0.1, 0.5), 2: make_box(0.5, 0.7), 4: make_box(0.9, 0.5)}
    result = schedule_track(Track(keys, path=[(0.5, 0.5)]), 5)
    assert_centers(result, [(0.1, 0.5), (0.3, 0.6), (0.5, 0.7), (0.7, 0.6), (0.9, 0.5)])


def test_key_on_path_changes_speed_but_not_trajectory():
    keys = {0: make_box(0.1, 0.1), 1: make_box(0.9, 0.1), 5: make_box(0.9, 0.9)}
    result = schedule_track(Track(keys, path=[(0.9, 0.1)]), 6)
    assert_centers(result, [(0.1, 0.1), *((0.9, y) for y in (0.1, 0.3, 0.5, 0.7, 0.9))])


def test_key_on_overlapping_path_uses_pass_nearest_in_time():
    keys = {0: make_box(0.1, 0.5), 3: make_box(0.5, 0.5), 4: make_box(0.1, 0.5)}
    result = schedule_track(Track(keys, path=[(0.9, 0.5)]), 5)
    assert_centers(result, [(x, 0.5) for x in (0.1, 0.5, 0.9, 0.5, 0.1)])


def compute_center_xs(track, size):
    return schedule_track(track, 16, size=size).boxes[:, 0, ::2].mean(axis=1)


def test_key_nearer_to_return_pass_uses_pass_that_fits_its_frame():
    keys = {0: make_box(0.2, 0.5), 4: make_box(0.5, 0.499), -1: make_box(0.2, 0.499)}
    assert compute_center_xs(Track(keys, [(0.8, 0.5)]), (256, 256)).argmax() == 8


@pytest.mark.parametrize("side", [64, 512])
@pytest.mark.parametrize("point_count", [1, 7])
@pytest.mark.parametrize(("frame", "x"), [(1, 0.25), (4, 0.5), (6, 0.74), (9, 0.74), (12, 0.5)])
def test_pixel_of_jitter_does_not_change_pass(side, point_count, frame, x):
    xs = 0.8 - abs(np.linspace(-0.6, 0.6, point_count + 2))

    def make_track(y_offsets):
        start, *path, end, key = zip([*xs, x], 0.5 + y_offsets, strict=True)
        return Track({0: make_box(*start), frame: make_box(*key), -1: make_box(*end)}, path)

    expected = compute_center_xs(make_track(np.zeros(len(xs) + 1)), (side, side))
    for y_offsets in np.random.default_rng(0).uniform(-1, 1, (6, len(xs) + 1)) / side:
        actual = compute_center_xs(make_track(y_offsets), (side, side))
        assert_allclose(actual, expected, atol=1 / side)


@pytest.mark.parametrize(
    ("start", "corners", "key", "end"),
    [
        ((0.2, 0.45), [(0.8, 0.45), (0.8, 0.55)], (0.5, 0.55), (0.2, 0.55)),
        ((0.2, 0.3), [(0.8, 0.5)], (0.77, 0.51), (0.2, 0.7)),
    ],
    ids=["hairpin", "sharp corner"],
)
def test_key_on_distinct_leg_is_not_moved_to_another(start, corners, key, end):
    track = Track({0: make_box(*start), 1: make_box(*key), 3: make_box(*end)}, corners)
    assert_centers(schedule_track(track, 4), [start, key, np.mean([key, end], axis=0), end])


def test_negative_frame_indices_are_resolved():
    scene = Scene([Track({-1: RIGHT, -16: LEFT}, [(0.5, 0.1)], "a dog")])
    interpolated = interpolate_boxes(scene, 16, image_size=(64, 64), crop=(0, 0, 1, 1))
    assert interpolated.scene == scene.resolve_frames(16)
    assert interpolated.scene == Scene([Track({0: LEFT, 15: RIGHT}, [(0.5, 0.1)], "a dog")])
    assert list(scene.tracks[0].keys) == [-1, -16]


def interpolate_without_first_frame(scene):
    options = {"image_size": (256, 256), "crop": (0, 0, 1, 1), "has_first_frame": False}
    return interpolate_boxes(scene, 4, **options).boxes[-1, 0] * 256


@pytest.mark.parametrize(
    "track",
    [
        {0: (10, 200, 210, 400), -1: (400, 100, 600, 300)},
        {0: (10, 10, 50, 50), -1: Soft(10, 256, 50, 300)},
        Track({0: (10, 10, 50, 50)}, [(400, 100)]),
    ],
)
def test_pixels_outside_video_require_canvas_or_first_frame(track):
    scene = Scene([track], "pixels")
    with pytest.raises(InputError, match=r"frame 3: .* outside the 256x256 video.* canvas"):
        interpolate_without_first_frame(scene)
    assert max(interpolate_without_first_frame(Scene([track], "pixels", (256, 256)))[:2]) >= 256
    assert schedule(scene, 4, image_size=(256, 256)).active.all()


@pytest.mark.parametrize("box", [(-90, 10, -50, 50), (256, 10, 256, 50), (200, 10, 300, 50)])
def test_pixels_that_suggest_no_larger_canvas_are_accepted(box):
    scene = Scene([{0: (10, 10, 50, 50), -1: box}], "pixels")
    assert_allclose(interpolate_without_first_frame(scene), box)


def test_speed_is_constant_in_pixels():
    result = schedule_track(
        Track({0: make_box(0.2, 0.2)}, path=[(0.4, 0.2), (0.4, 0.6)]), 3, size=(200, 100)
    )
    assert_centers(result, [(0.2, 0.2), (0.4, 0.2), (0.4, 0.6)])


def test_zero_length_path_keeps_box_constant():
    box = (0.25, 0.25, 0.75, 0.75)
    assert_boxes(schedule_track(Track({0: box}, path=[(0.5, 0.5)] * 2), 3), [box] * 3)


@pytest.mark.parametrize(
    "scene",
    [
        Scene([Track({0: (0.25, 0, 0.5, 0.5)}, [(0.625, 0.75)])]),
        Scene([Track({0: (100, 0, 200, 100)}, [(250, 150)])], "pixels"),
        Scene([Track({0: (10, 0, 20, 10)}, [(25, 15)])], "pixels", canvas=(40, 20)),
    ],
)
def test_boxes_and_paths_are_mapped_into_the_crop_and_then_widened(scene):
    result = schedule(scene, 2, image_size=(400, 200), crop=(0.25, 0, 0.75, 1))
    assert_boxes(result, [(0, 0, 0.5, 0.5), (7 / 18, 7 / 18, 1, 1)])


def test_random_margins_are_seeded_and_beta_distributed():
    def sample_margins(seed, track_count=1):
        point = {0: make_box(0.5, 0.5, 1e-6), -1: None}
        scene = Scene([point] * track_count, margin="random")
        return abs(schedule(scene, 2000, image_size=(9, 9), seed=seed).boxes[1:-1, 0] - 0.5)

    assert_array_equal(sample_margins(1), sample_margins(1, track_count=2))
    assert not np.array_equal(sample_margins(1), sample_margins(2))
    assert_allclose(np.median(sample_margins(1), axis=0), 1 - 0.5 ** (1 / 8), atol=0.01)
    assert abs(np.corrcoef(sample_margins(1).T) - np.eye(4)).max() < 0.1


def schedule_colors(*requested):
    scene = Scene([Track({0: LEFT}, color=color) for color in requested])
    return schedule(scene, 1, image_size=(9, 9)).colors.tolist()


def test_default_ids_are_fixed_and_distinct():
    assert schedule_colors(None, None, None) == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert len(np.unique(schedule_colors(*[None] * 64), axis=0)) == 64


def test_default_ids_avoid_requested_colors():
    assert schedule_colors(None, (0.875, 0, 0), None) == [[0, 1, 0], [0.875, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("track_count", [0, 2])
def test_arrays_are_read_only_and_typed(track_count):
    result = schedule(Scene([{0: LEFT}] * track_count), 5, image_size=(9, 9))
    assert {name: (a.dtype.name, a.shape) for name, a in vars(result).items()} == {
        "boxes": ("float32", (5, track_count, 4)),
        "hard": ("bool", (5, track_count)),
        "active": ("bool", (5, track_count)),
        "colors": ("float32", (track_count, 3)),
    }
    assert not any(array.flags.writeable for array in vars(result).values())


@pytest.mark.parametrize(
    ("track", "frame_count", "message"),
    [
        ({0: LEFT}, 0, "num_frames must be at least 1, got 0"),
        ({16: LEFT}, 16, "tracks[0]: frame 16 is outside the video's frames 0 to 15"),
        ({-17: LEFT}, 16, "frame -17 is outside"),
        ({15: LEFT, -1: RIGHT}, 16, "frames 15 and -1 are one frame when num_frames is 16"),
        ({0: LEFT, -1: RIGHT}, 1, "frames 0 and -1 are one frame when num_frames is 1"),
        (Track({-1: LEFT}, [(1, 1)]), 16, "the path has no frame to move on"),
        (Track({0: LEFT, 1: RIGHT}, [(1, 1)]), 16, "frames 0 to 1 all have keys"),
        ({0: (1, 0, 2, 1), -1: (1, 0, 1, 1)}, 16, "no box has any area inside the video"),
    ],
)
def test_unschedulable_track_is_rejected(track, frame_count, message):
    with pytest.raises(InputError, match=re.escape(message)):
        schedule_track(track, frame_count)


def test_track_outside_crop_is_rejected():
    with pytest.raises(InputError, match=re.escape("shows (0.25, 0, 0.75, 1) of the image")):
        schedule_track({0: LEFT}, 4, crop=(0.25, 0, 0.75, 1))


@pytest.mark.parametrize(
    "track",
    [
        {0: make_box(0.5, 0.5), -1: RIGHT},
        {0: make_box(0.5, 0.5), -1: Soft(*RIGHT)},
        {0: make_box(0.5, 0.5), -1: (0.8, 0.4, 1.01, 0.6)},
        Track({0: make_box(0.5, 0.5)}, [(0.9, 0.5)]),
    ],
)
def test_end_box_outside_crop_is_rejected(track):
    with pytest.raises(InputError, match="box on frame 3 is cropped away"):
        schedule_track(track, 4, crop=(0.25, 0, 0.75, 1))


@pytest.mark.parametrize(
    "later_keys",
    [
        {-1: (1.1, 0.4, 1.3, 0.6)},
        {-1: (1, 0.4, 1, 0.6)},
        {1: make_box(0.7, 0.5), 2: RIGHT, 3: RIGHT},
    ],
    ids=["outside the image", "a line on its border", "frame by frame"],
)
def test_intentional_exit_from_cropped_video_is_accepted(later_keys):
    result = schedule_track({0: make_box(0.5, 0.5), **later_keys}, 4, crop=(0.25, 0, 0.75, 1))
    assert_allclose(result.boxes[-1, 0], (1, 0.4, 1, 0.6))


def test_pixels_far_outside_image_are_rejected():
    scene = Scene([{0: (100, 100, 1300, 1800)}], "pixels")
    with pytest.raises(InputError, match="outside the 256x256 image; set the scene's canvas"):
        schedule(scene, 4, image_size=(256, 256))
