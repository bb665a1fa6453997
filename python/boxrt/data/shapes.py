"""Synthetic clips of moving shapes with exact boxes: the bundled model's training data."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from boxrt.data.clip import LabelledClip, LazyDataset, Split

COLORS = {
    "red": (235, 38, 38),
    "green": (38, 204, 51),
    "blue": (38, 76, 242),
    "yellow": (250, 217, 26),
    "purple": (191, 51, 217),
    "cyan": (26, 217, 230),
}
BACKGROUNDS = {"black": 26, "grey": 128, "white": 230}  # grey levels at the middle row
SHAPES = ("ball", "block", "triangle", "diamond")
FRAME_SIZE, NUM_FRAMES = 64, 16

type _Floats = NDArray[np.floating]  # tracks are sampled in float64 and rendered in float32

_BACKGROUND_GRADIENT = 25.5  # decrease in grey level from the top row to the bottom row
_COUNT_PROBABILITIES = (0.43, 0.30, 0.27)  # for one, two and three objects
_STATIC_PROBABILITY, _CURVED_PROBABILITY = 0.08, 0.6
_OFFSCREEN_PROBABILITY = 0.12  # approximate, that a training object starts or ends off screen
_SPLIT_SEEDS = {"train": 0, "test": 1}
_SPLIT_LENGTHS = {"train": 1_000_000, "test": 1_000}


@dataclass(frozen=True, eq=False)
class ShapeScene:
    """Objects on a plain background. Later objects occlude earlier ones."""

    shapes: tuple[str, ...]
    colors: tuple[str, ...]
    background: str
    boxes: _Floats  # [frames, objects, 4]: xyxy as fractions, which may be outside [0, 1]

    @classmethod
    def sample(cls, rng: np.random.Generator, *, allow_offscreen: bool) -> Self:
        """Sample one to three objects of distinct colours, whose paths may cross."""
        object_count = 1 + rng.choice(len(_COUNT_PROBABILITIES), p=_COUNT_PROBABILITIES)
        return cls(
            shapes=tuple(map(str, rng.choice(SHAPES, object_count))),
            colors=tuple(map(str, rng.choice(list(COLORS), object_count, replace=False))),
            background=str(rng.choice(list(BACKGROUNDS))),
            boxes=np.stack(
                [_sample_track(rng, allow_offscreen) for _ in range(object_count)], axis=1
            ),
        )

    @property
    def phrases(self) -> tuple[str, ...]:
        pairs = zip(self.colors, self.shapes, strict=True)
        return tuple(f"a {color} {shape}" for color, shape in pairs)

    @property
    def caption(self) -> str:
        return f"{' and '.join(self.phrases)} on a {self.background} background"

    def render(self, name: str = "shapes") -> LabelledClip:
        boxes = self.boxes.astype(np.float32)
        pixel_centres = (np.arange(FRAME_SIZE, dtype=np.float32) + 0.5) / FRAME_SIZE
        channels = np.empty((3, len(boxes), FRAME_SIZE, FRAME_SIZE), np.float32)
        gradient = _BACKGROUND_GRADIENT * (0.5 - pixel_centres[:, None])
        channels[:] = BACKGROUNDS[self.background] + gradient
        for index, (shape, color) in enumerate(zip(self.shapes, self.colors, strict=True)):
            coverage = _compute_coverage(shape, boxes[:, index], pixel_centres)
            for channel, level in zip(channels, COLORS[color], strict=True):
                channel += coverage * (level - channel)
        frames = np.stack(list(channels.round().astype(np.uint8)), axis=-1)
        return LabelledClip(name, frames, self.caption, self.phrases, boxes)


class ShapesDataset(LazyDataset):
    """Random scenes, rendered on access. In the test split no object leaves the frame."""

    def __init__(self, split: Split, length: int | None = None) -> None:
        self._split, self._length = split, _SPLIT_LENGTHS[split] if length is None else length

    def __len__(self) -> int:
        return self._length

    def _load_clip(self, index: int) -> LabelledClip:
        rng = np.random.default_rng([_SPLIT_SEEDS[self._split], index])
        scene = ShapeScene.sample(rng, allow_offscreen=self._split == "train")
        return scene.render(f"{self._split}-{index}")


def _sample_track(rng: np.random.Generator, allow_offscreen: bool) -> _Floats:
    """Return [NUM_FRAMES, 4] boxes that change size along a linear or parabolic path."""
    endpoint_count, axis_count = 2, 2
    half_size = rng.uniform(0.12, 0.22) * rng.uniform(0.7, 1.3, (endpoint_count, 1))
    half_size = half_size * rng.uniform(0.85, 1.15, (endpoint_count, axis_count))
    centre = rng.uniform(half_size, 1 - half_size)
    if allow_offscreen:
        offscreen_centre = np.where(rng.random(half_size.shape) < 0.5, -half_size, 1 + half_size)
        is_offscreen = rng.random(half_size.shape) < _OFFSCREEN_PROBABILITY / half_size.size
        centre = np.where(is_offscreen, offscreen_centre, centre)
    endpoints: _Floats = np.hstack([centre - half_size, centre + half_size])
    if rng.random() < _STATIC_PROBABILITY:
        return endpoints[:1].repeat(NUM_FRAMES, axis=0)
    linear_track: _Floats = np.linspace(endpoints[0], endpoints[1], NUM_FRAMES)
    time = np.linspace(0, 1, NUM_FRAMES)[:, None]
    curvature = rng.uniform(-0.4, 0.4, axis_count) * (rng.random() < _CURVED_PROBABILITY)
    offset: _Floats = curvature * 4 * time * (1 - time)
    if not allow_offscreen:
        offset = offset.clip(-linear_track[:, :2], 1 - linear_track[:, 2:])
    return linear_track + np.tile(offset, 2)


def _compute_coverage(shape: str, boxes: _Floats, pixel_centres: _Floats) -> _Floats:
    """Return the fraction of each pixel that `shape` covers, as [frames, height, width]."""
    x0, y0, x1, y1 = boxes.T[..., None, None]
    # u and v span [-1, 1] across the box. `distance` is 1 on the shape's edge, and less inside.
    u = (2 * pixel_centres - x0 - x1) / (x1 - x0)
    v = (2 * pixel_centres[:, None] - y0 - y1) / (y1 - y0)
    match shape:
        case "ball":
            distance = np.sqrt(u**2 + v**2)
        case "block":
            distance = np.maximum(abs(u), abs(v))
        case "triangle":
            distance = np.maximum(v, abs(u) + (1 - v) / 2)
        case "diamond":
            distance = abs(u) + abs(v)
        case _:
            raise ValueError(f"shape: got {shape!r}; choose from {', '.join(SHAPES)}")
    radius_in_pixels = (x1 - x0 + y1 - y0) * FRAME_SIZE / 4
    coverage: _Floats = ((1 - distance) * radius_in_pixels + 0.5).clip(0, 1)
    return coverage
