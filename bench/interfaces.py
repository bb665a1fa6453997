"""Time each feature of `shapes` through Python, the server and the command line."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2 as httpx
import numpy as np
import peft
import torch
from torch import Tensor

import boxrt
from boxrt import Request, Runtime, Scene
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.sampling.runner import Denoiser, ModelRunner, StepParameters
from load import run_server
from measure import time_calls
from shape_scenes import ShapeScene

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Case:
    name: str
    options: dict[str, Any]
    image_side: int | None = None


CASES = [
    Case("default", {}),
    Case("adapter", {"control": "adapter"}),
    Case("phrase", {"control": "phrase"}),
    Case("drag", {"control": "drag"}, image_side=64),
    Case("12 MP first frame", {}, image_side=3464),
    Case("adapter, draft", {"control": "adapter", "preset": "draft"}),
    Case("best of 4", {"best_of": 4}, image_side=64),
    Case(
        "drag at 136x72x24", {"control": "drag", "width": 136, "height": 72, "num_frames": 24}, 512
    ),
]


class TimedRunner:
    """Wraps a runner and accumulates the time spent in the U-Net and the VAE."""

    def __init__(self, runner: ModelRunner, device: torch.device) -> None:
        self.name, self._runner, self._device = runner.name, runner, device
        self.seconds = 0.0

    def prepare(self, inputs: Mapping[str, Tensor], step_parameters: StepParameters) -> Denoiser:
        return partial(self._time_call, self._runner.prepare(inputs, step_parameters))

    def encode(self, frames: Tensor) -> Tensor:
        return self._time_call(self._runner.encode, frames)

    def decode(self, latents: Tensor) -> Tensor:
        return self._time_call(self._runner.decode, latents)

    def _time_call(self, function: Callable[..., Tensor], *arguments: object) -> Tensor:
        results: list[Tensor] = []
        self.seconds += time_calls(lambda: results.append(function(*arguments)), self._device, 1)[0]
        return results[0]


class InterfaceBenchmark:
    def __init__(self, directory: Path, steps: int, runs: int) -> None:
        self._directory, self._steps, self._runs = directory, steps, runs
        runtime_config = RuntimeConfig.resolve()
        source = Checkpoint.find("shapes").load(runtime_config.dtype)
        self._timed_runner = TimedRunner(
            source.create_runner(runtime_config), runtime_config.device
        )
        self.runtime = Runtime(source.preprocessor, self._timed_runner, runtime_config)
        self._shape_scene = ShapeScene.create_random(np.random.default_rng(1), 2)
        self._scene = Scene(self._shape_scene.boxes).save(directory / "scene.json")

    def time_interfaces(self, case: Case, client: httpx.Client) -> str:
        prompt = self._shape_scene.prompt
        options: Any = case.options | {"num_inference_steps": self._steps}
        files, image = {"scene": self._scene}, None
        if case.image_side:
            files["first-frame"] = image = self._directory / "image.jpg"
            self._shape_scene.render_first_frame().resize((case.image_side,) * 2).save(image)

        generate = partial(self.runtime.generate, prompt, self._scene, image, **options)
        generate()
        self._timed_runner.seconds = 0
        python_seconds = time_calls(generate, _CPU, self._runs)
        overhead_fraction = 1 - self._timed_runner.seconds / sum(python_seconds)

        fields = {name: x for name, x in options.items() if name not in ("width", "height")}
        fields |= {"size": f"{options.get('width', 64)}x{options.get('height', 64)}"}
        uploads = {"scene": self._scene.read_bytes()}
        uploads |= {"input_reference": image.read_bytes()} if image else {}
        post = partial(
            client.post, "/v1/videos/sync", data=fields | {"prompt": prompt}, files=uploads
        )
        server_seconds = self._time_median(lambda: post().raise_for_status())

        flags = [f"--{name.replace('_', '-')}={x}" for name, x in (options | files).items()]
        flags += ["--model=shapes", f"--output={self._directory / 'video.mp4'}"]
        [cli_seconds] = time_calls(
            partial(_run_python, "-m", "boxrt", "generate", prompt, *flags), _CPU, 1
        )
        return (
            f"{np.median(python_seconds):8.2f}{overhead_fraction:9.1%}"
            f"{server_seconds:8.2f}{cli_seconds:9.2f}"
        )

    def time_other_operations(self) -> Iterator[tuple[str, float]]:
        yield "import boxrt", self._time_median(partial(_run_python, "-c", "import boxrt"))
        yield "boxrt --help", self._time_median(partial(_run_python, "-m", "boxrt", "--help"))
        yield "load", self._time_median(partial(boxrt.load, "shapes"))
        unet, lora = Checkpoint.find("shapes").load(torch.float32).unet, self._directory / "lora"
        layers = peft.LoraConfig(target_modules=r".*\.attn[12]\.to_[qkv]")
        peft.get_peft_model(unet, layers).save_pretrained(lora)
        yield "load with a LoRA", self._time_median(partial(boxrt.load, "shapes", lora=lora))

        video = self.runtime.generate(self._shape_scene.prompt, self._scene).with_boxes(4)
        for suffix in "mp4", "gif", "webp":
            save = partial(video.save, self._directory / f"video.{suffix}")
            yield f"save 16x256x256 as {suffix}", self._time_median(save)
        for batch_size, frames in (1, 16), (1, 160), (10, 16):
            request = Request("a ball", self._scene, num_frames=frames, num_inference_steps=2)
            batch = partial(
                self.runtime.generate_batch, [request] * batch_size, batch_size=batch_size
            )
            yield f"2 steps of {batch_size} x {frames} frames", self._time_median(batch)

    def _time_median(self, function: Callable[[], object]) -> float:
        return float(np.median(time_calls(function, _CPU, self._runs)))


def _run_python(*arguments: str) -> None:
    # As on most systems, where an installed package is compiled once.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--runs", type=int, default=3, help="runs per case; the CLI runs once")
    args = parser.parse_args(argv)

    with TemporaryDirectory() as directory, run_server("--model", "shapes") as url:
        bench = InterfaceBenchmark(Path(directory), args.steps, args.runs)
        print(
            f"{bench.runtime}; seconds, and the fraction of Python's time outside the U-Net and VAE"
        )
        print(f"{'':28}  Python  outside  server  command")
        with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
            for case in CASES:
                print(f"{case.name:28}{bench.time_interfaces(case, client)}", flush=True)
        for name, duration in bench.time_other_operations():
            print(f"{name:28}{duration:8.2f}", flush=True)


if __name__ == "__main__":
    main()
