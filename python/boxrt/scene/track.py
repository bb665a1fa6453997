"""The `Track` class: one object's keyframes, path, phrase and id color."""

import copy
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from numpy.typing import NDArray

from boxrt.errors import InputError
from boxrt.scene.values import (
    Box,
    Color,
    Number,
    Numbers,
    Point,
    as_box,
    as_color,
    as_point,
    as_sequence,
    set_frozen_fields,
)
from boxrt.validation import prefix_errors

MAX_KEYS = 1_000
MAX_PATH_POINTS = 2_000
MAX_PHRASE_LENGTH = 1_000


@dataclass(frozen=True, init=False)
class Soft:
    """A soft box: a region that contains the object. A plain tuple is an exact bounding box."""

    x0: float
    y0: float
    x1: float
    y1: float

    def __init__(self, x0: Number, y0: Number, x1: Number, y1: Number) -> None:
        with prefix_errors("Soft"):
            x0, y0, x1, y1 = as_box((x0, y0, x1, y1))
        set_frozen_fields(self, x0=x0, y0=y0, x1=x1, y1=y1)


Key = Box | Soft | None
# `Any`, because Mapping is invariant in its key type and frames may be NumPy integers.
type KeysLike = Mapping[Any, Numbers | Soft | None]


def get_corners(key: Box | Soft) -> Box:
    return (key.x0, key.y0, key.x1, key.y1) if isinstance(key, Soft) else key


class Keyframes(Mapping[int, Key]):
    """A validated, immutable and hashable mapping from frame index to key."""

    def __init__(self, keys: KeysLike) -> None:
        if not isinstance(keys, Mapping):
            raise InputError(
                "keys must be a dict from frame to box, such as {0: (0.1, 0.1, 0.4, 0.4)}, "
                f"got {reprlib.repr(keys)}"
            )
        if len(keys) > MAX_KEYS:
            raise InputError(f"a track takes at most {MAX_KEYS:,} keys, got {len(keys):,}")
        if all(key is None for key in keys.values()):
            raise InputError(f"a track needs a box on some frame, got {reprlib.repr(keys)}")
        self._keys = {_as_frame(frame): _as_key(frame, key) for frame, key in keys.items()}

    def __getitem__(self, frame: int) -> Key:
        return self._keys[frame]

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(self._keys)


@dataclass(frozen=True, init=False)
class Track:
    """The motion of one object.

    Args:
        keys: Maps a frame index to `(x0, y0, x1, y1)`, a `Soft` box, or `None`, which leaves the
            object unconstrained until the next key. Negative indices count from the end.
        path: `(x, y)` points that the box center passes through after its first key.
        phrase: A description of the object, such as "a dog".
        color: The object's id, as RGB in 0..1. It does not affect the object's appearance.
    """

    keys: Mapping[int, Key]
    path: tuple[Point, ...] | None
    phrase: str | None
    color: Color | None

    def __init__(
        self,
        keys: KeysLike,
        path: Sequence[Numbers] | NDArray[Any] | None = None,
        phrase: str | None = None,
        color: Numbers | None = None,
    ) -> None:
        set_frozen_fields(self, keys=Keyframes(keys))
        with prefix_errors("path"):
            set_frozen_fields(self, path=None if path is None else _as_path(path))
        with prefix_errors("phrase"):
            set_frozen_fields(self, phrase=None if phrase is None else _as_phrase(phrase))
        with prefix_errors("color"):
            set_frozen_fields(self, color=None if color is None else as_color(color))
        if path is not None and None in self.keys.values():
            raise InputError(
                "a track with a path cannot have a key of None; use a box key to end the path early"
            )

    def resolve_frames(self, num_frames: int) -> Self:
        """Convert negative frame indices to absolute ones, and sort the keys by frame."""
        resolved: dict[int, Key] = {}
        for frame, key in self.keys.items():
            if not -num_frames <= frame < num_frames:
                raise InputError(
                    f"frame {frame} is outside the video's frames 0 to {num_frames - 1}; "
                    "use -1 for the last frame, or increase num_frames"
                )
            frame_index = frame % num_frames
            if resolved.setdefault(frame_index, key) != key:
                raise InputError(
                    f"frames {frame_index} and {frame_index - num_frames} are one frame when "
                    f"num_frames is {num_frames}, but their keys differ; "
                    "remove one, or increase num_frames"
                )
        track = copy.copy(self)  # `replace` would validate the path again.
        set_frozen_fields(track, keys=Keyframes(dict(sorted(resolved.items()))))
        return track


def _as_frame(frame: object) -> int:
    if isinstance(frame, bool) or not isinstance(frame, Integral):
        raise InputError(
            f"a key's frame must be an integer (-1 is the last), got {reprlib.repr(frame)}"
        )
    return int(frame)


def _as_key(frame: int, key: object) -> Key:
    with prefix_errors(f"frame {frame}"):
        return key if key is None or isinstance(key, Soft) else as_box(key)


def _as_path(path: object) -> tuple[Point, ...]:
    expected = f"1 to {MAX_PATH_POINTS:,} (x, y) points"
    return tuple(
        map(as_point, as_sequence(path, expected, min_length=1, max_length=MAX_PATH_POINTS))
    )


def _as_phrase(phrase: object) -> str:
    if not isinstance(phrase, str) or not phrase.strip() or len(phrase) > MAX_PHRASE_LENGTH:
        raise InputError(
            f"expected a non-blank string of at most {MAX_PHRASE_LENGTH:,} characters, "
            f"got {reprlib.repr(phrase)}"
        )
    if re.search("[\ud800-\udfff]", phrase):
        raise InputError(f"{reprlib.repr(phrase)} contains a surrogate code point; remove it")
    return phrase
