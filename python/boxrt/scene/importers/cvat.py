"""Importer for "CVAT for video 1.1": one `<track>` per object, with one shape per frame."""

import io
import math
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from boxrt.errors import InputError
from boxrt.files import StrPath
from boxrt.scene.importers.builder import TrackBuilder
from boxrt.scene.importers.recording import Booleans, Integers, Recording, SourceTrack
from boxrt.scene.importers.source import (
    MAX_ROWS,
    check_count,
    open_track_file,
    parse_integer,
    parse_number,
)
from boxrt.scene.values import Box, as_size
from boxrt.validation import prefix_errors

type _Fields = dict[str, str]
_BOOLEAN_VALUES = {"0": False, "1": True, "false": False, "true": True}
_DRAW_TRACKS = "draw each object in Track mode, or merge its shapes into a track"


class _VideoMetadata(NamedTuple):
    size: tuple[int, int] | None = None
    start: int = 0
    step: int = 1  # the number of source frames per annotated frame
    task_id: str | None = None  # set only in a project export
    offset: int = 0  # added to the task's frame numbers in a project export

    def owns_track(self, track: Element) -> bool:
        return self.task_id in (None, track.get("task_id"))


def read_cvat(path: StrPath, *, task: str | int | None = None) -> Recording:
    """Read the export of a task, a job or a project. `task` names one of a project's tasks."""
    with open_track_file(path) as data:
        check_count(data.count(b"<"), 2 * MAX_ROWS, "tags")
        video, builder = _VideoMetadata(), TrackBuilder()
        ids: set[int] = set()
        for element in _iter_top_level_elements(data):
            if element.tag == "meta":
                video = _select_video(element, task)
            elif element.tag == "image":
                raise InputError(
                    'this is "CVAT for images", which has no tracks, and the boxes must be tracks; '
                    f'{_DRAW_TRACKS}, and export as "CVAT for video 1.1"'
                )
            # A track is empty if all its frames were deleted.
            elif element.tag == "track" and len(element) and video.owns_track(element):
                with prefix_errors("track"):
                    id = _parse_integer(element.attrib, "id")
                if id in ids:
                    builder.add_error(id, None, f"two tracks have the id {id}; change one")
                ids.add(id)
                for shape in element:
                    _add_shape(builder, shape, id, element.get("label", ""))
        if not ids:
            raise InputError('found no <track>; draw some, and export as "CVAT for video 1.1"')
        tracks = builder.build_tracks(_is_always_continuous, video.offset)
        return Recording(_invalidate_shapes(tracks, video.step), video.size, video.start)


def _is_always_continuous(frames: Integers) -> Booleans:
    """CVAT interpolates between any two rows, and marks a disappearance with `outside`."""
    return np.ones(len(frames) - 1, np.bool_)


def _is_shape(track: SourceTrack, frame_step: int) -> bool:
    """A shape has one visible row, followed by an `outside` row unless the video ends there."""
    is_one_frame = track.frames[-1] - track.frames[0] <= frame_step
    return bool(is_one_frame) and track.is_visible.tolist() in ([True], [True, False])


def _invalidate_shapes(tracks: Sequence[SourceTrack], frame_step: int) -> tuple[SourceTrack, ...]:
    """CVAT exports each shape as a track of one frame, which would split an object into many."""
    shapes = {track.id: track for track in tracks if _is_shape(track, frame_step)}
    frames_by_label = defaultdict(set)
    for shape in shapes.values():
        frames_by_label[shape.label].add(shape.frames[0])
    # Shapes with the same label are distinct objects only if they are all on one frame.
    ids = {id for id, shape in shapes.items() if len(frames_by_label[shape.label]) > 1}
    message = f"the boxes were drawn as shapes, so each lasts one frame; {_DRAW_TRACKS}"
    if len(ids) == len(tracks):
        raise InputError(message)
    return tuple(
        track.invalidate(f"track {track.id}: {message}") if track.id in ids else track
        for track in tracks
    )


def _iter_top_level_elements(data: bytes) -> Iterator[Element]:
    """Yield the root's children with lowercase names, one at a time to bound memory use."""
    depth = 0
    try:
        for event, element in iterparse(io.BytesIO(data.lstrip(b" \t\r\n")), ("start", "end")):
            if event == "start":
                depth += 1
                element.tag = element.tag.rpartition("}")[2].lower()
                element.attrib = {name.lower(): text.strip() for name, text in element.items()}
            elif (depth := depth - 1) == 1:
                yield element
                element.clear()
    except DefusedXmlException:
        raise InputError("it declares XML entities, which CVAT never does; remove them") from None
    except (ParseError, LookupError, ValueError) as error:  # The last two: invalid encoding.
        raise InputError(f"not valid XML: {error}") from None


def _select_video(meta: Element, requested_task: str | int | None) -> _VideoMetadata:
    tasks = meta.findall("project/tasks/task")
    if not tasks:
        if requested_task is not None:
            raise InputError(
                f"task {requested_task!r} is for a project, which this is not; remove it"
            )
        fields = _read_settings(meta)
        return _VideoMetadata(_read_size(meta), _read_start_frame(fields), _read_frame_step(fields))
    settings = [_read_settings(task) for task in tasks]
    names = [(fields.get("id"), fields.get("name")) for fields in settings]
    matches = [
        index
        for index, pair in enumerate(names)
        if requested_task is None or str(requested_task) in pair
    ]
    if len(matches) != 1:
        choices = ", ".join(f"{id} ({name})" for id, name in names)
        raise InputError(f"set task to the id or name of one of this project's videos: {choices}")
    [index] = matches
    task_settings = settings[index]
    # A project numbers the frames of each subset consecutively across its tasks.
    preceding_tasks = [
        task for task in settings[:index] if task.get("subset") == task_settings.get("subset")
    ]
    return _VideoMetadata(
        _read_size(tasks[index]),
        _read_start_frame(task_settings),
        _read_frame_step(task_settings),
        task_settings.get("id"),
        sum(map(_count_frames, preceding_tasks)),
    )


def _read_start_frame(task: _Fields) -> int:
    return _parse_integer(task, "start_frame") if task.get("start_frame") else 0


def _read_frame_step(task: _Fields) -> int:
    return parse_integer(task.get("frame_filter", "").removeprefix("step=") or "1", "step")


def _count_frames(task: _Fields) -> int:
    return _read_start_frame(task) + _read_frame_step(task) * _parse_integer(task, "size")


def _read_settings(video: Element) -> _Fields:
    children = [*video, *video.iterfind("task/*"), *video.iterfind("job/*")]
    return {child.tag: (child.text or "").strip() for child in children}


def _read_size(video: Element) -> tuple[int, int] | None:
    size = video.find(".//original_size")
    if size is None:
        return None
    with prefix_errors("original_size"):
        return as_size(_parse_numbers(_read_settings(size), "width", "height"))


def _add_shape(builder: TrackBuilder, shape: Element, id: int, label: str) -> None:
    frame = None
    try:
        frame = _parse_integer(shape.attrib, "frame")
        box = _compute_bounding_box(shape.tag, shape.attrib)
        is_visible = not _is_outside(shape.attrib)
    except InputError as error:
        location = f"track {id}" if frame is None else f"track {id}: frame {frame}"
        builder.add_error(id, frame, f"{location}: {error}", label)
    else:
        builder.add_box(id, frame, box, label, is_visible=is_visible)


def _compute_bounding_box(shape: str, fields: _Fields) -> Box:
    """Return the axis-aligned bounding box of a shape."""
    if shape == "box":
        x0, y0, x1, y1 = _parse_numbers(fields, "xtl", "ytl", "xbr", "ybr")
        if x1 < x0 or y1 < y0:
            raise InputError("xbr is less than xtl, or ybr than ytl; swap them")
        if "rotation" not in fields:
            return x0, y0, x1, y1
        cos, sin = _parse_rotation(fields)
        width, height = (x1 - x0) * cos + (y1 - y0) * sin, (x1 - x0) * sin + (y1 - y0) * cos
        return _make_centered_box((x0 + x1) / 2, (y0 + y1) / 2, width / 2, height / 2)
    if shape == "ellipse":
        (x, y, rx, ry), (cos, sin) = (
            _parse_numbers(fields, "cx", "cy", "rx", "ry"),
            _parse_rotation(fields),
        )
        return _make_centered_box(
            x, y, math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
        )
    if shape == "mask":
        left, top, width, height = _parse_numbers(fields, "left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape == "polygon":
        pairs = (point.partition(",") for point in fields.get("points", "").split(";"))
        xs, ys = zip(
            *(_parse_numbers({"x": x, "y": y}, "x", "y") for x, _, y in pairs), strict=True
        )
        return min(xs), min(ys), max(xs), max(ys)
    raise InputError(
        f"a <{shape}> does not outline an object; draw it as a box, polygon, ellipse or mask"
    )


def _parse_rotation(fields: _Fields) -> tuple[float, float]:
    """Return the absolute cosine and sine of the rotation angle."""
    angle = math.radians(*_parse_numbers({"rotation": "0", **fields}, "rotation"))
    return abs(math.cos(angle)), abs(math.sin(angle))


def _make_centered_box(x: float, y: float, half_width: float, half_height: float) -> Box:
    return x - half_width, y - half_height, x + half_width, y + half_height


def _is_outside(fields: _Fields) -> bool:
    text = fields.get("outside", "0")
    if text.lower() not in _BOOLEAN_VALUES:
        raise InputError(f"outside must be 0 or 1, got {reprlib.repr(text)}")
    return _BOOLEAN_VALUES[text.lower()]


def _parse_numbers(fields: _Fields, *names: str) -> list[float]:
    return [parse_number(_get_field(fields, name), name) for name in names]


def _parse_integer(fields: _Fields, name: str) -> int:
    return parse_integer(_get_field(fields, name), name)


def _get_field(fields: _Fields, name: str) -> str:
    if name not in fields:
        raise InputError(f"{name} is missing")
    return fields[name]
