"""Typical inputs for `shapes`: two keyframes per object, and a first frame drawn in Pillow."""

from dataclasses import dataclass, replace
from itertools import permutations
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from boxrt import Track, Video
from boxrt.data.shapes import BACKGROUNDS, COLORS, FRAME_SIZE, SHAPES
from boxrt.perception.boxes import compute_iou
from boxrt.perception.color_detector import find_color_box

type Box = NDArray[np.floating]


@dataclass(frozen=True)
class ShapeObject:
    shape: str
    color: str
    background: str
    start: Box
    end: Box

    @classmethod
    def create_random(cls, rng: np.random.Generator) -> Self:
        half_size = (
            rng.uniform(0.12, 0.22)
            * rng.uniform(0.7, 1.3, (2, 1))
            * rng.uniform(0.85, 1.15, (2, 2))
        )
        center = rng.uniform(half_size, 1 - half_size)
        shape, color, background = (
            str(rng.choice(list(names))) for names in (SHAPES, COLORS, BACKGROUNDS)
        )
        return cls(shape, color, background, *np.hstack([center - half_size, center + half_size]))

    @property
    def phrase(self) -> str:
        return f"a {self.color} {self.shape}"

    @property
    def prompt(self) -> str:
        return ShapeScene((self,)).prompt

    @property
    def boxes(self) -> list[Track]:
        return [Track({0: self.start, -1: self.end}, phrase=self.phrase)]

    def render_first_frame(self) -> Image.Image:
        return ShapeScene((self,)).render_first_frame()

    def draw(self, image: Image.Image, box: Box) -> None:
        x0, y0, x1, y1 = box * image.width
        x, y = (x0 + x1) / 2, (y0 + y1) / 2
        outlines = {
            "block": [(x0, y0), (x1, y0), (x1, y1), (x0, y1)],
            "triangle": [(x, y0), (x1, y1), (x0, y1)],
            "diamond": [(x, y0), (x1, y), (x, y1), (x0, y)],
        }
        if self.shape == "ball":
            ImageDraw.Draw(image).ellipse((x0, y0, x1, y1), COLORS[self.color])
        else:
            ImageDraw.Draw(image).polygon(outlines[self.shape], COLORS[self.color])

    def compute_last_frame_iou(self, video: Video) -> float:
        return float(compute_iou(find_color_box(self.color, video.frames[-1]), self.end))


@dataclass(frozen=True)
class ShapeScene:
    """Objects of distinct colors on the first object's background. They may overlap and cross."""

    objects: tuple[ShapeObject, ...]

    @classmethod
    def create_random(cls, rng: np.random.Generator, count: int) -> Self:
        colors = map(str, rng.choice(list(COLORS), count, replace=False))
        return cls(tuple(replace(ShapeObject.create_random(rng), color=color) for color in colors))

    @property
    def prompt(self) -> str:
        phrases = " and ".join(shape_object.phrase for shape_object in self.objects)
        return f"{phrases} on a {self.objects[0].background} background"

    @property
    def boxes(self) -> list[Track]:
        return [track for shape_object in self.objects for track in shape_object.boxes]

    def render_first_frame(self) -> Image.Image:
        image = Image.new(
            "RGB", (4 * FRAME_SIZE,) * 2, (BACKGROUNDS[self.objects[0].background],) * 3
        )
        for shape_object in self.objects:
            shape_object.draw(image, shape_object.start)
        return image.reduce(4)

    def match_colors(self, video: Video) -> Self:
        """Give each box the colour that best fills it on frame 0, since a prompt does not say."""
        found = {x.color: find_color_box(x.color, video.frames[0]) for x in self.objects}
        starts = [shape_object.start for shape_object in self.objects]
        colors = max(
            permutations(found),
            key=lambda order: float(compute_iou([found[color] for color in order], starts).sum()),
        )
        pairs = zip(self.objects, colors, strict=True)
        return type(self)(
            tuple(replace(shape_object, color=color) for shape_object, color in pairs)
        )

    def compute_last_frame_iou(self, video: Video) -> float:
        return float(
            np.mean([shape_object.compute_last_frame_iou(video) for shape_object in self.objects])
        )
