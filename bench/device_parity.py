"""Generate a `shapes` video with each control method, and compare it with the CPU's in float32."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import get_args

import numpy as np

import boxrt
from boxrt.files import check_writable
from boxrt.options import ControlMethod
from fidelity import compute_psnr
from shape_scenes import ShapeObject
from stage import write_json

MIN_PSNR = 35


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, help="defaults to the model's setting")
    parser.add_argument("--json", type=check_writable, help="also write the results to this file")
    args = parser.parse_args(argv)

    scene = ShapeObject.create_random(np.random.default_rng(0))
    inputs = scene.prompt, scene.boxes, scene.render_first_frame()
    print(runtime := boxrt.load("shapes", device=args.device))
    reference = boxrt.load("shapes", device="cpu", backend="reference")
    results = {}
    for control in get_args(ControlMethod):
        actual, expected = (
            each.generate(*inputs, control=control, seed=0, num_inference_steps=args.steps)
            for each in (runtime, reference)
        )
        # Identical videos have an infinite PSNR, which JSON cannot represent.
        psnr_db = min(compute_psnr(actual.frames, expected.frames), 99.0)
        iou, cpu_iou = scene.compute_last_frame_iou(actual), scene.compute_last_frame_iou(expected)
        results[control] = {"psnr": psnr_db, "iou": iou, "cpu_iou": cpu_iou}
        print(f"{control:8}{psnr_db:5.1f} dB; last-frame IoU {iou:.2f}, on the CPU {cpu_iou:.2f}")
        write_json(args.json, results)
    if failed := [control for control, result in results.items() if result["psnr"] < MIN_PSNR]:
        sys.exit(f"PSNR is below {MIN_PSNR} dB with: {', '.join(failed)}")


if __name__ == "__main__":
    main()
