"""The soft-box scheduler, which interpolates keyframes to one box per frame."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxrt.errors import InputError
from boxrt.scene.scene import Boxes, Scene, as_scene
from boxrt.scene.track import Key, Soft, get_corners
from boxrt.scene.units import check_assumed_canvas, check_canvas
from boxrt.scene.values import Box, Color, Point, format_numbers, set_frozen_fields
from boxrt.validation import prefix_errors

type _Floats = NDArray[np.float64]
_DISTANCE_TOLERANCE = 1e-3  # pixels
_RETRACE_TOLERANCE = 0.04  # the accuracy of a hand-drawn path, as a fraction of the longer side
# Between two points whose arc length exceeds this multiple of their distance, the path has turned
# back. The legs of a corner of 30 degrees or more remain one pass.
_MAX_DETOUR_RATIO = 4


@dataclass(frozen=True, eq=False)
class BoxSchedule:
    """The model's box input for each frame and track, as read-only arrays."""

    boxes: NDArray[np.float32]  # [frames, tracks, 4]: xyxy in 0..1, and zeros where not active
    hard: NDArray[np.bool_]  # [frames, tracks]
    active: NDArray[np.bool_]  # [frames, tracks]: false where the object is unconstrained
    colors: NDArray[np.float32]  # [tracks, 3]

    def __post_init__(self) -> None:
        for field in fields(self):
            array = np.array(getattr(self, field.name))
            array.flags.writeable = False
            set_frozen_fields(self, **{field.name: array})


@dataclass(frozen=True, eq=False)
class InterpolatedBoxes:
    """A scene's boxes on each frame, before clamping and widening."""

    scene: Scene  # with resolved frame indices
    # [frames, tracks, 4]: xyxy in fractions of the video, possibly outside 0..1; NaN where the
    # object is unconstrained.
    boxes: _Floats
    is_keyframe: NDArray[np.bool_]  # [frames, tracks]
    hard: NDArray[np.bool_]

    def to_widened_schedule(self, seed: int = 0) -> BoxSchedule:
        """The schedule for Boximator: boxes between keyframes are widened by the margin."""
        clamped = self.boxes.clip(0, 1)
        margins = _compute_margins(self.scene, len(self.boxes), seed)
        widened = np.clip(clamped + margins * (-1, -1, 1, 1), 0, 1)
        boxes = np.where(self.is_keyframe[..., None], clamped, widened)
        return self._build_schedule(boxes, active=~np.isnan(boxes[..., 0]))

    def to_visible_schedule(self) -> BoxSchedule:
        """The schedule for other control methods: no margin, and empty boxes are inactive."""
        clamped = self.boxes.clip(0, 1)
        return self._build_schedule(clamped, active=_has_area(clamped))

    def _build_schedule(self, boxes: _Floats, active: NDArray[np.bool_]) -> BoxSchedule:
        colors = _assign_colors([track.color for track in self.scene.tracks])
        return BoxSchedule(
            boxes=np.where(active[..., None], boxes, 0).astype(np.float32),
            hard=self.hard & active,
            active=active,
            colors=np.array(colors, np.float32).reshape(-1, 3),
        )


def schedule(
    scene: Boxes,
    num_frames: int,
    *,
    image_size: tuple[int, int],
    crop: Box = (0, 0, 1, 1),
    seed: int = 0,
) -> BoxSchedule:
    """Keep each keyframe's box, and fill the frames between them with widened soft boxes.

    Args:
        scene: Its boxes and paths refer to the whole image.
        num_frames: The number of frames in the video.
        image_size: The (width, height) of the upright first frame, or else of the video.
        crop: The region of that image that the video shows, as xyxy fractions.
        seed: The random seed, used if the scene's margin is "random".
    """
    boxes = interpolate_boxes(as_scene(scene), num_frames, image_size=image_size, crop=crop)
    return boxes.to_widened_schedule(seed)


def interpolate_boxes(
    scene: Scene,
    num_frames: int,
    *,
    image_size: tuple[int, int],
    crop: Box,
    has_first_frame: bool = True,
) -> InterpolatedBoxes:
    """See `schedule`. Without a first frame, `image_size` is the size of the video."""
    if num_frames < 1:
        raise InputError(f"num_frames must be at least 1, got {num_frames}")
    scene = scene.resolve_frames(num_frames)
    is_scale_assumed = scene.units == "pixels" and scene.canvas is None and not has_first_frame
    extent = (scene.canvas or image_size) if scene.units == "pixels" else (1, 1)
    pixels_per_unit = np.divide(image_size, extent)
    retrace_tolerance = _RETRACE_TOLERANCE * max(image_size)
    shape = (num_frames, len(scene.tracks))
    boxes = np.zeros((*shape, 4))
    is_keyframe, hard = np.zeros(shape, np.bool_), np.zeros(shape, np.bool_)

    for index, track in enumerate(scene.tracks):
        with prefix_errors(f"tracks[{index}]"):
            check_canvas(track, *extent)
            keys = track.keys
            if track.path is None:
                track_boxes = _interpolate_keys(keys, num_frames)
            else:
                track_boxes = _interpolate_path(
                    track.path, keys, num_frames, pixels_per_unit, retrace_tolerance
                )
            if is_scale_assumed:
                check_assumed_canvas(track_boxes, *extent)
            image_boxes = track_boxes / np.tile(extent, 2)
            boxes[:, index] = _project_to_crop(image_boxes, crop)
            checked_frames = (
                [*keys, num_frames - 1] if track.path and len(keys) == 1 else list(keys)
            )
            _check_cropped_keys(checked_frames, image_boxes, boxes[:, index], crop)
        is_keyframe[list(keys), index] = True
        hard[list(keys), index] = [not isinstance(key, Soft | None) for key in keys.values()]
    return InterpolatedBoxes(scene, boxes, is_keyframe, hard)


def _interpolate_keys(keys: Mapping[int, Key], num_frames: int) -> _Floats:
    """Return unclamped boxes [frames, 4], with NaN where the object is unconstrained."""
    boxes = np.full((num_frames, 4), np.nan)
    for frame, key in keys.items():
        if key is not None:
            boxes[frame] = get_corners(key)
    for start, end in itertools.pairwise(keys):
        # Before a key of None there is no target, so the box stays constant.
        target = boxes[start if keys[end] is None else end]
        boxes[start:end] = np.linspace(boxes[start], target, end - start, endpoint=False)
    return boxes


def _interpolate_path(
    path: Sequence[Point],
    keys: Mapping[int, Key],
    num_frames: int,
    pixels_per_unit: _Floats,
    retrace_tolerance: float,
) -> _Floats:
    """Like `_interpolate_keys`, but the center follows `path` at constant speed between keys."""
    boxes = _interpolate_keys(keys, num_frames)
    frames = list(keys)
    centers = (boxes[frames, :2] + boxes[frames, 2:]) / 2
    has_end_key = len(keys) > 1
    start, end = frames[0], frames[-1] if has_end_key else num_frames - 1
    unkeyed_frames = np.setdiff1d(np.arange(start, end + 1), frames)
    if unkeyed_frames.size == 0:
        raise InputError(
            f"the path has no frame to move on, as frames {start} to {end} all have keys; "
            "start it earlier, remove keys, or increase num_frames"
        )

    points = np.vstack([centers[0], path, centers[-1]] if has_end_key else [centers[0], path])
    segment_lengths = np.linalg.norm(np.diff(points, axis=0) * pixels_per_unit, axis=1)
    distances = np.cumsum([0, *segment_lengths])
    key_distances = {start: 0.0}  # arc length at each keyframe
    for frame, center in zip(frames[1:-1], centers[1:-1], strict=True):
        expected_distance = distances[-1] * (frame - start) / (end - start)
        key_distances[frame] = _project_onto_path(
            points * pixels_per_unit,
            distances,
            center * pixels_per_unit,
            max(key_distances.values()),
            expected_distance,
            retrace_tolerance,
        )
    key_distances[end] = distances[-1]
    frame_distances = np.interp(
        np.arange(num_frames), list(key_distances), list(key_distances.values())
    )
    path_boxes = np.tile(_interpolate_columns(frame_distances, distances, points), 2)
    # Interpolating each key's offset from the path keeps the size linear and the motion continuous.
    offsets = _interpolate_columns(unkeyed_frames, frames, boxes[frames] - path_boxes[frames])
    boxes[unkeyed_frames] = path_boxes[unkeyed_frames] + offsets
    return boxes


def _project_onto_path(
    points: _Floats,
    distances: _Floats,
    target: _Floats,
    min_distance: float,
    expected_distance: float,
    retrace_tolerance: float,
) -> float:
    """Return the arc length, at least `min_distance`, of the path point nearest to `target`.

    Ties are resolved in favor of the arc length closest to `expected_distance`, and so is the
    choice among passes: the parts of the path that return to within `retrace_tolerance` of it.
    """
    segment_lengths = np.diff(distances)
    dot_products = ((target - points[:-1]) * np.diff(points, axis=0)).sum(axis=1)
    segment_offsets = np.clip(
        dot_products / np.where(segment_lengths > 0, segment_lengths, 1), 0, segment_lengths
    )
    candidates = np.maximum(distances[:-1] + segment_offsets, min_distance)
    positions = _interpolate_columns(candidates, distances, points)
    errors = np.linalg.norm(positions - target, axis=1)
    timing_errors = np.abs(candidates - expected_distance)

    def measure_gaps(index: int) -> _Floats:
        gaps: _Floats = np.linalg.norm(positions - positions[index], axis=1)
        return gaps

    def is_on_same_pass(index: int) -> NDArray[np.bool_]:
        arc_lengths: _Floats = np.abs(candidates - candidates[index])
        return arc_lengths <= _MAX_DETOUR_RATIO * measure_gaps(index)

    nearest = _find_min_index(timing_errors, errors <= errors.min() + _DISTANCE_TOLERANCE)
    is_option = (measure_gaps(nearest) <= retrace_tolerance) & ~is_on_same_pass(nearest)
    is_option[nearest] = True
    best_timed = _find_min_index(timing_errors, is_option)
    return float(candidates[_find_min_index(errors, is_option & is_on_same_pass(best_timed))])


def _find_min_index(values: _Floats, mask: NDArray[np.bool_]) -> int:
    return int(np.where(mask, values, np.inf).argmin())


def _interpolate_columns(positions: ArrayLike, knots: ArrayLike, rows: _Floats) -> _Floats:
    """Apply `np.interp` to each column of `rows`."""
    positions, knots = np.asarray(positions), np.asarray(knots)
    return np.column_stack([np.interp(positions, knots, column) for column in rows.T])


def _project_to_crop(boxes: _Floats, crop: Box) -> _Floats:
    """Convert boxes from fractions of the image to fractions of the video."""
    origin, size = crop[:2], np.subtract(crop[2:], crop[:2])
    projected: _Floats = (boxes - np.tile(origin, 2)) / np.tile(size, 2)
    if not _has_area(projected.clip(0, 1)).any():
        raise InputError(
            f"no box has any area inside the video, which shows {format_numbers(crop)} of the "
            "image in fractions; move a box there, or check the scene's units and canvas"
        )
    return projected


def _check_cropped_keys(
    checked_frames: Sequence[int], image_boxes: _Floats, video_boxes: _Floats, crop: Box
) -> None:
    """Reject a key that is inside the image but outside `crop`: the object would exit the video."""
    centers = (image_boxes[:, :2] + image_boxes[:, 2:]) / 2
    is_in_image = _has_area(image_boxes) & ((centers > 0) & (centers < 1)).all(axis=1)
    is_cropped = is_in_image & ~_has_area(video_boxes.clip(0, 1))
    for frame in checked_frames:
        # Keys on consecutive frames are usually tracker output, which may leave the crop.
        is_isolated = frame - 1 not in checked_frames and frame + 1 not in checked_frames
        if is_cropped[frame] and is_isolated:
            raise InputError(
                f"its box on frame {frame} is cropped away, as the video shows only "
                f"{format_numbers(crop)} of the image; move the boxes closer together, pad the "
                "image to the video's aspect ratio, or move this box out of the image to hide it"
            )


def _has_area(boxes: _Floats) -> NDArray[np.bool_]:
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def _compute_margins(scene: Scene, num_frames: int, seed: int) -> _Floats:
    """Return the padding of each box side, [frames, tracks, 4]."""
    # The track axis comes first, so adding a track does not change the other tracks' samples.
    shape = (len(scene.tracks), num_frames, 4)
    if scene.margin == "random":
        return np.random.default_rng(seed).beta(1, 8, shape).swapaxes(0, 1)
    return np.full(shape, scene.margin).swapaxes(0, 1)


_CUBE_CORNERS: list[Color] = [
    (1, 0, 0),
    (0, 1, 0),
    (0, 0, 1),
    (1, 1, 0),
    (1, 0, 1),
    (0, 1, 1),
    (1, 1, 1),
    (0, 0, 0),
]
_MIN_COLOR_DISTANCE = 0.5


def _make_color_grid(*levels: float) -> list[Color]:
    return list(itertools.product(levels, levels, levels))


# The corners of the RGB cube, then two finer grids: 125 colors, more than MAX_TRACKS.
_PALETTE = tuple(
    dict.fromkeys(
        _CUBE_CORNERS + _make_color_grid(0, 0.5, 1) + _make_color_grid(0, 0.25, 0.5, 0.75, 1)
    )
)


def _assign_colors(requested: Sequence[Color | None]) -> list[Color]:
    """Replace each `None` with the next palette color, skipping those near a requested one."""
    used = [color for color in requested if color is not None]

    def get_clamped_distance(candidate: Color) -> float:
        return min([_MIN_COLOR_DISTANCE, *(math.dist(candidate, color) for color in used)])

    # The sort is stable, so sufficiently distant colors keep the palette order.
    available = iter(sorted(_PALETTE, key=get_clamped_distance, reverse=True))
    return [next(available) if color is None else color for color in requested]
