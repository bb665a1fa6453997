"""Measure each preset's loss of fidelity on `shapes`, compared with using fewer steps."""

import argparse
import time
from collections.abc import Sequence

import numpy as np

from boxrt import Request, Video
from boxrt.options import Options, Preset
from boxrt.sampling.presets import compute_stride
from control import load_shapes
from fidelity import compute_psnr
from shape_scenes import ShapeScene

SEED = 43  # these scenes were not used for tuning
PRESETS: tuple[Preset, ...] = "fast", "draft"


def count_unet_calls(preset: Preset, steps: int) -> int:
    return len(range(0, steps, compute_stride(preset, steps)))


def create_rows(steps: int) -> dict[str, Options]:
    table: dict[str, Options] = {f"exact, {steps} steps": {"num_inference_steps": steps}}
    for preset in PRESETS:
        call_count = count_unet_calls(preset, steps)
        table[f"{preset}, {call_count} runs"] = {"num_inference_steps": steps, "preset": preset}
        for sampler in ("ddim", "dpmsolver++"):
            table[f"{sampler}, {call_count} steps"] = {
                "num_inference_steps": call_count,
                "sampler": sampler,
            }
    return table


def compute_psnr_in_boxes(video: Video, exact: Video, scene: ShapeScene) -> float:
    """Exclude the plain background, which would inflate the PSNR of any video."""
    frames, height, width, _ = exact.frames.shape
    inside = np.zeros((frames, height, width), np.bool_)
    for shape_object in scene.objects:
        boxes = np.linspace(shape_object.start, shape_object.end, frames) * (
            width,
            height,
            width,
            height,
        )
        for frame, (x0, y0, x1, y1) in zip(inside, boxes.round().astype(int), strict=True):
            frame[y0:y1, x0:x1] = True
    return compute_psnr(video.frames[inside], exact.frames[inside])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=36, help="with one to three objects in turn")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device")
    args = parser.parse_args(argv)

    rng, runtime = np.random.default_rng(SEED), load_shapes(args.device, with_module=True)
    scenes = [ShapeScene.create_random(rng, 1 + index % 3) for index in range(args.scenes)]
    print(f"{runtime}\n{'':24}{'s/video':>10}{'mean dB':>10}{'min dB':>10}{'IoU':>10}")
    runtime.generate_batch([Request("", num_inference_steps=1)] * 4)  # warm-up
    exact: list[Video] = []
    for name, options in create_rows(args.steps).items():
        requests = [
            Request(scene.prompt, scene.boxes, **options | {"seed": seed, "control": "adapter"})
            for seed, scene in enumerate(scenes)
        ]
        started = time.perf_counter()
        videos = runtime.generate_batch(requests)
        seconds, exact = (time.perf_counter() - started) / len(videos), exact or videos
        psnr_db = list(map(compute_psnr_in_boxes, videos, exact, scenes))
        iou = np.mean(list(map(ShapeScene.compute_last_frame_iou, scenes, videos)))
        fidelity = f"{np.mean(psnr_db):10.1f}{min(psnr_db):10.1f}{iou:10.3f}"
        print(f"{name:24}{seconds:10.3f}{fidelity}", flush=True)


if __name__ == "__main__":
    main()
