"""Measure how well each control method moves the objects of `shapes` into their boxes."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np

from boxrt import Request, Runtime, Video, score_video
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.options import Options
from shape_scenes import ShapeScene

SEED = 42  # these scenes were not used for tuning


@dataclass(frozen=True)
class Row:
    control: str | None  # None for no boxes
    first_frame: bool
    phrases: bool = True
    best_of: int = 1

    @property
    def name(self) -> str:
        parts = {
            self.control or "no control": True,
            "first frame": self.first_frame,
            "no phrases": not self.phrases,
            f"best of {self.best_of}": self.best_of > 1,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


ROWS = [
    Row("auto", True),
    Row("auto", True, best_of=4),
    Row("auto", False),
    Row("auto", False, phrases=False),
    Row("adapter", True),
    Row("adapter", False),
    Row("drag", True),
    Row("phrase", False),
    Row(None, False),
]


def load_shapes(device: str | None, *, with_module: bool) -> Runtime:
    runtime_config, checkpoint = RuntimeConfig.resolve(device), Checkpoint.find("shapes")
    source = (checkpoint if with_module else replace(checkpoint, control=None)).load(
        runtime_config.dtype
    )
    return Runtime(source.preprocessor, source.create_runner(runtime_config), runtime_config)


def generate_videos(
    runtime: Runtime, row: Row, scenes: Sequence[ShapeScene], **options: Unpack[Options]
) -> list[Video]:
    return runtime.generate_batch(
        Request(
            scene.prompt,
            [x if row.phrases else x.keys for x in scene.boxes] if row.control else None,
            scene.render_first_frame() if row.first_frame else None,
            **options | {"seed": seed, "control": row.control, "best_of": row.best_of},
        )
        for seed, scene in enumerate(scenes)
    )


def compute_last_frame_iou(row: Row, scene: ShapeScene, video: Video) -> float:
    """The mean over the scene's objects."""
    return (scene if row.first_frame else scene.match_colors(video)).compute_last_frame_iou(video)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=60, help="the number of scenes per column")
    parser.add_argument("--steps", type=int, help="defaults to the model's setting")
    parser.add_argument("--rows", nargs="+", choices=[row.name for row in ROWS])
    parser.add_argument("--device")
    args = parser.parse_args(argv)

    rng = np.random.default_rng(SEED)
    single_object = [ShapeScene.create_random(rng, 1) for _ in range(args.scenes)]
    multiple_objects = [
        ShapeScene.create_random(rng, 2 + index % 2) for index in range(args.scenes)
    ]
    runtimes = {flag: load_shapes(args.device, with_module=flag) for flag in (False, True)}
    print(f"{runtimes[False]}; last-frame IoU and its standard error")
    print(f"{'':32}{'one object':16}two or three")
    ious: list[float] = []
    scores: list[tuple[float, float]] = []  # over all frames, and on the last
    for row in (row for row in ROWS if row.name in (args.rows or [row.name])):
        print(f"{row.name:32}", end="")
        for scenes in single_object, multiple_objects:
            runtime = runtimes[row.control in ("auto", "adapter")]
            videos = generate_videos(runtime, row, scenes, num_inference_steps=args.steps)
            column = [compute_last_frame_iou(row, *x) for x in zip(scenes, videos, strict=True)]
            standard_error = np.std(column, ddof=1) / len(column) ** 0.5
            print(f"{np.mean(column):.3f} ± {standard_error:.3f}   ", end="", flush=True)
            if row.control and row.best_of == 1:  # best_of selects by the score
                ious += column
                scores += [(x.mean_iou, x.frame_iou[-1].mean()) for x in map(score_video, videos)]
        print()
    if ious:
        overall, last = np.corrcoef(ious, np.transpose(scores))[0, 1:]
        print(
            f"Correlation with score_video over {len(ious)} videos: "
            f"{overall:.2f} for mean_iou, and {last:.2f} for its last frame"
        )


if __name__ == "__main__":
    main()
