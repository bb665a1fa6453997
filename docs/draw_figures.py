"""Regenerates the figures in this directory from the examples: python docs/draw_figures.py"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import boxrt

DOCS = Path(__file__).parent
PROMPTS = {
    "crossing": "a red ball and a blue block on a white background",
    "end_box": "a red ball on a white background",
    "growing": "a blue block on a grey background",
    "path": "a green ball on a black background",
    "two_objects": "a red ball and a blue block on a white background",
    "entering": "a purple diamond on a white background",
}
FRAME_INDICES = [0, 2, 4, 6, 8, 10, 12, 15]


def main() -> None:
    runtime = boxrt.load("shapes")

    def generate_example(name: str, control: str = "auto") -> boxrt.Video:
        scene = DOCS.parent / "examples" / f"{name}.json"
        return runtime.generate(PROMPTS[name], scene, seed=0, control=control)

    def tile_frames(video: boxrt.Video, indices: list[int]) -> NDArray[np.uint8]:
        return np.hstack(list(video.with_boxes(2).frames[indices]))

    videos = {name: generate_example(name) for name in PROMPTS}
    rows = [tile_frames(video, FRAME_INDICES) for video in videos.values()]
    Image.fromarray(np.vstack(rows)).save(DOCS / "examples.png", optimize=True)
    strip = [
        videos[name].with_boxes(3).frames for name in ("crossing", "growing", "path", "entering")
    ]
    first = videos["crossing"]
    boxrt.Video(np.concatenate(strip, axis=2), first.fps, first.seed).save(DOCS / "demo.gif")

    rows = [
        np.hstack(
            [
                tile_frames(x, [0, 5, 10, 15])
                for x in (generate_example(name, "adapter"), videos[name])
            ]
        )
        for name in ("crossing", "two_objects", "end_box")
    ]
    Image.fromarray(np.vstack(rows)).save(DOCS / "control_methods.png", optimize=True)


if __name__ == "__main__":
    main()
