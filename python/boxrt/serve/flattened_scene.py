"""Rebuilds a scene that the `openai` client has flattened into form fields.

The client sends all values of one path together, as in `scene[tracks][][keys][][frame]`, and omits
nulls. One track with two keys therefore gives the same fields as two tracks with one key each. A
scene is rebuilt only if no other valid scene gives its fields.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import batched
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from boxrt.errors import InputError
from boxrt.validation import translate_validation_errors

SEND_JSON_TEXT = 'send a scene as JSON text, as in extra_body={"scene": json.dumps(scene)}'

_TRACK, _KEY = "scene[tracks][]", "scene[tracks][][keys][]"
_NUMBER, _TEXT = TypeAdapter(float), TypeAdapter(str)
_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    "scene[version]": _NUMBER,
    "scene[units]": _TEXT,
    "scene[margin]": TypeAdapter(Annotated[float | str, Field(union_mode="left_to_right")]),
    "scene[canvas][]": _NUMBER,
    f"{_TRACK}[phrase]": _TEXT,
    f"{_TRACK}[color][]": _NUMBER,
    f"{_TRACK}[path][][]": _NUMBER,
    f"{_KEY}[frame]": _NUMBER,
    f"{_KEY}[xyxy][]": _NUMBER,
    f"{_KEY}[soft]": TypeAdapter(bool),
}


def unflatten_scene(items: Iterable[tuple[str, str | bytes]]) -> str:
    """Return the scene's JSON text."""
    columns = _parse_columns(items)
    frames, phrases = columns[f"{_KEY}[frame]"], columns[f"{_TRACK}[phrase]"]
    boxes = _split_rows(columns[f"{_KEY}[xyxy][]"], 4)
    colors = _split_rows(columns[f"{_TRACK}[color][]"], 3)
    path = _split_rows(columns[f"{_TRACK}[path][][]"], 2)
    # A track has at most one key per frame, one phrase and one color.
    has_one_key_per_track = len(set(frames)) <= 1 or len(frames) in (len(phrases), len(colors))
    if not has_one_key_per_track:
        raise _create_ambiguity_error("where each track ends")

    keys = _zip_columns(len(frames), frame=frames, xyxy=boxes, soft=columns[f"{_KEY}[soft]"])
    tracks = _zip_columns(
        len(frames),
        keys=[[{"xyxy": None} | key] for key in keys],
        phrase=phrases,
        color=colors,
        path=[path] if path else [],
    )
    [scene] = _zip_columns(
        1,
        version=columns["scene[version]"],
        units=columns["scene[units]"],
        margin=columns["scene[margin]"],
        canvas=[canvas] if (canvas := columns["scene[canvas][]"]) else [],
        tracks=[tracks],
    )
    return json.dumps(scene)


def _parse_columns(items: Iterable[tuple[str, str | bytes]]) -> defaultdict[str, list[Any]]:
    columns: defaultdict[str, list[Any]] = defaultdict(list)
    for name, value in items:
        if name not in _ADAPTERS:
            raise InputError(f"{name[:60]!r} is not a field; {SEND_JSON_TEXT}")
        with translate_validation_errors(name):
            columns[name].append(_ADAPTERS[name].validate_python(value))
    return columns


def _split_rows(values: list[float], row_length: int) -> list[tuple[float, ...]]:
    """A short last row is left for the scene's own validation to report."""
    return list(batched(values, row_length, strict=False))


def _zip_columns(row_count: int, **columns: list[Any]) -> list[dict[str, Any]]:
    columns = {name: values for name, values in columns.items() if values}
    for name, values in columns.items():
        if len(values) != row_count:
            raise _create_ambiguity_error(f"which object each {name} belongs to")
    return [{name: values[row] for name, values in columns.items()} for row in range(row_count)]


def _create_ambiguity_error(lost_information: str) -> InputError:
    return InputError(
        f"scene: the client flattened it into fields that do not show {lost_information}; "
        + SEND_JSON_TEXT
    )
