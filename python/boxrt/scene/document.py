"""The JSON schema of scene files. Version 1 is a stored format and must remain readable."""

import json
import re
import reprlib
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from boxrt.errors import InputError
from boxrt.scene.track import MAX_KEYS, MAX_PATH_POINTS, Key, Soft, Track, get_corners
from boxrt.scene.units import Units
from boxrt.scene.values import as_box, decode_prefix
from boxrt.validation import prefix_errors, translate_validation_errors

VERSION = 1
DEFAULT_MARGIN = 1 / 9  # The mean of Beta(1, 8), the distribution of margins in training.
MAX_FILE_BYTES = 32 * 2**20
MAX_TRACKS = 64
# These bound the cost of parsing, and exceed what a scene at all the other limits contains.
MAX_JSON_VALUES = 1_000_000
MAX_JSON_FIELDS = 300_000
MAX_FIELDS_PER_OBJECT = 32

_LINE_WIDTH = 100
_MAX_INTEGER_LENGTH = 20
# Matches the start of a CVAT XML file, or a table's row or header.
_TRACK_FILE_PATTERN = re.compile(
    r"""\s*(<\?xml|<annotations|[#" ]*(frame\w*|x_min|[\d.]+)["\s]*[,;\t ]["\s]*[-\w])""",
    re.IGNORECASE,
)


def _coerce_integral_float(value: object) -> object:
    """JSON has no integer type, so some programs write 3 as 3.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


_CASE_INSENSITIVE = BeforeValidator(_normalize_case)
_Integer = Annotated[int, BeforeValidator(_coerce_integral_float)]
_Numbers = Annotated[list[float], Field(max_length=4)]


class _StrictModel(BaseModel):
    """Validates field names and types only; `Track` and `Scene` validate the values."""

    model_config = ConfigDict(extra="forbid", strict=True)


class KeyEntry(_StrictModel):
    frame: _Integer
    xyxy: _Numbers | None
    soft: bool = False

    @classmethod
    def from_key(cls, frame: int, key: Key) -> Self:
        xyxy = None if key is None else list(get_corners(key))
        return cls(frame=frame, xyxy=xyxy, soft=isinstance(key, Soft))

    def to_key(self) -> Key:
        if self.xyxy is None:
            return None
        with prefix_errors(f"frame {self.frame}"):
            box = as_box(self.xyxy)
        return Soft(*box) if self.soft else box


class TrackEntry(_StrictModel):
    phrase: str | None = None
    color: _Numbers | None = None
    keys: list[KeyEntry] = Field(max_length=MAX_KEYS, fail_fast=True)
    path: list[_Numbers] | None = Field(default=None, max_length=MAX_PATH_POINTS, fail_fast=True)

    @classmethod
    def from_track(cls, track: Track) -> Self:
        return cls(
            phrase=track.phrase,
            color=None if track.color is None else list(track.color),
            keys=[KeyEntry.from_key(frame, key) for frame, key in track.keys.items()],
            path=None if track.path is None else [list(point) for point in track.path],
        )

    def to_track(self) -> Track:
        keys: dict[int, Key] = {}
        for entry in self.keys:
            if entry.frame in keys:
                raise InputError(f"frame {entry.frame} has two keys; remove one")
            keys[entry.frame] = entry.to_key()
        return Track(keys, self.path, self.phrase, self.color)


class SceneDocument(_StrictModel):
    version: _Integer = Field(ge=1)
    units: Annotated[Units, _CASE_INSENSITIVE] = "fractions"
    canvas: list[_Integer] | None = Field(default=None, max_length=2)
    margin: Annotated[float | Literal["random"], _CASE_INSENSITIVE] = DEFAULT_MARGIN
    tracks: list[TrackEntry] = Field(max_length=MAX_TRACKS, fail_fast=True)

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        _reject_track_file(text)
        fields = _parse_json(text)
        if not isinstance(fields, dict):
            raise InputError(
                'expected {"version": 1, "units": "fractions", "tracks": [...]}, '
                f"got {reprlib.repr(fields)}"
            )
        # Checked first, or a newer version's fields would be reported as unknown.
        version = fields.get("version")
        if isinstance(version, int | float) and version > VERSION:
            raise InputError(f"version {version} is newer than {VERSION}; upgrade boxrt to read it")
        with translate_validation_errors("not a valid scene"):
            return cls.model_validate(fields)

    def dump(self) -> str:
        fields = self.model_dump(exclude_defaults=True)
        # `units` is written even when it has the default value, for readability.
        return format_json({"version": self.version, "units": self.units, **fields}) + "\n"


def _reject_track_file(text: str | bytes) -> None:
    prefix = decode_prefix(text) if isinstance(text, bytes) else text
    if _TRACK_FILE_PATTERN.match(prefix[:200]):
        raise InputError(
            "this looks like a track file, not a scene; convert it with "
            "`boxrt import FILE --source-fps 30 -o scene.json`, "
            "or with Scene.from_mot or Scene.from_cvat"
        )


def _parse_json(text: str | bytes) -> object:
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"a scene file must be at most {MAX_FILE_BYTES // 2**20} MiB")
    if isinstance(text, bytes):
        try:
            text = text.decode(json.detect_encoding(text))
        except UnicodeDecodeError as error:
            raise InputError(f"not Unicode text ({error}); save it as UTF-8") from None
    # Counting punctuation allocates nothing: a value follows ",", "[" or "{", and a field has ":".
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES or text.count(":") > MAX_JSON_FIELDS:
        raise InputError(
            f"a scene file must have at most {MAX_JSON_VALUES:,} JSON values and "
            f"{MAX_JSON_FIELDS:,} fields; a scene takes at most {MAX_TRACKS} tracks, "
            f"each with {MAX_KEYS:,} keys and {MAX_PATH_POINTS:,} path points"
        )
    try:
        return json.loads(
            text.removeprefix("\ufeff"), object_pairs_hook=_parse_object, parse_int=_parse_integer
        )
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None


def _parse_integer(text: str) -> float:
    """`int` takes quadratic time, and no valid integer is long."""
    return int(text) if len(text) <= _MAX_INTEGER_LENGTH else float(text)


def _parse_object(pairs: list[tuple[str, JsonValue]]) -> dict[str, JsonValue]:
    """Limits the field count, because pydantic builds an error for every unknown field."""
    if len(pairs) > MAX_FIELDS_PER_OBJECT:
        raise InputError(
            f"not a valid scene: the object that starts with {reprlib.repr(pairs[0][0])} has "
            f"{len(pairs):,} fields, and the limit is {MAX_FIELDS_PER_OBJECT}"
        )
    return normalize_fields(pairs)


def normalize_fields(pairs: list[tuple[str, JsonValue]]) -> dict[str, JsonValue]:
    """An `object_pairs_hook` that lowercases field names and rejects duplicates."""
    pairs = [(name.strip().lower(), value) for name, value in pairs]
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(f"the field {reprlib.repr(name)} occurs twice in one object; remove one")
    return fields


def format_json(value: JsonValue, indent: str = "") -> str:
    """Like `json.dumps(indent=2)`, but keeps a value on one line if it fits `_LINE_WIDTH`."""
    line = json.dumps(value, ensure_ascii=False)
    if len(indent + line) <= _LINE_WIDTH or not isinstance(value, dict | list):
        return line
    inner_indent = indent + "  "
    if isinstance(value, dict):
        rows = [
            f'{inner_indent}"{name}": {format_json(item, inner_indent)}'
            for name, item in value.items()
        ]
    else:
        rows = [inner_indent + format_json(item, inner_indent) for item in value]
    return "\n".join([line[0], ",\n".join(rows), indent + line[-1]])
