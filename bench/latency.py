"""Time boxrt against diffusers, eager and compiled, in one run.

On a GPU the model has ModelScope's size, and its real weights if they are already downloaded. With
no GPU it is a small one, and the figures say nothing about a GPU.
"""

import gc
import platform
import sys
import time
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import boxrt
from boxrt import Request, Runtime
from boxrt.backends.runtime_config import BUNDLE_BACKENDS, RuntimeConfig
from boxrt.families.unet3d.conditioning import ConditioningInputs
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.options import Options, Preset
from boxrt.sampling.runner import Denoiser, ModelRunner, StepParameters
from boxrt_kernels.language import HAS_TRITON
from implementations import (
    BOXRT,
    COMPILED,
    EAGER,
    FORMATS,
    BenchmarkConfig,
    GenerationSettings,
    RunnerFactory,
)
from measure import count_step_flops, measure_matmul_throughput, time_calls
from presets import PRESETS, count_unet_calls
from stage import (
    CPU_NOTICE,
    STARTED_EARLY,
    create_parser,
    get_size,
    load_model,
    wait_for_earlier_stages,
    write_json,
)

BASELINES = EAGER, COMPILED
STEP_RUNS, VIDEO_RUNS = 30, 3


@dataclass
class Result:
    name: str
    backend: str
    step_ms: float  # the median
    step_ms_p10: float
    step_ms_p90: float
    decode_ms: float  # one video, including the copy to host memory
    clip_s: float
    # boxrt with each preset; a baseline with the same number of U-Net calls.
    preset_s: dict[Preset, float]
    # Includes export, compilation, verification and capture. None if other stages overlap it.
    first_clip_s: float | None
    step_tflop: float
    tflop_per_s: float
    peak_gib: float | None
    repeats_exactly: bool
    difference_from_eager: float | None = None


class RecordingRunner:
    """Wraps a runner and records the inputs of a video's first step."""

    def __init__(self, runner: ModelRunner) -> None:
        self.name, self._runner = runner.name, runner

    def prepare(self, inputs: Mapping[str, Tensor], step_parameters: StepParameters) -> Denoiser:
        self.inputs, self.step_parameters = inputs, step_parameters
        denoise = self._runner.prepare(inputs, step_parameters)

        def record_and_denoise(latents: Tensor, step: int) -> Tensor:
            if step == 0:
                self.latents = latents
            return denoise(latents, step)

        return record_and_denoise

    def encode(self, frames: Tensor) -> Tensor:
        return self._runner.encode(frames)

    def decode(self, latents: Tensor) -> Tensor:
        return self._runner.decode(latents)


def run_benchmark(
    name: str,
    create_runner: RunnerFactory,
    source: SourceModel,
    runtime_config: RuntimeConfig,
    requests: Sequence[Request],
) -> tuple[Result, Tensor]:
    device, source = runtime_config.device, deepcopy(source)
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = name in BASELINES  # boxrt keeps the default
    if on_gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)

    start_time = time.perf_counter()
    recorder = RecordingRunner(create_runner(source))
    runtime = Runtime(source.preprocessor, recorder, runtime_config)
    generate = partial(runtime.generate_batch, requests, batch_size=len(requests))
    generate()
    first_video_seconds = None if STARTED_EARLY else time.perf_counter() - start_time
    wait_for_earlier_stages()
    video_seconds = np.median(time_calls(generate, device, VIDEO_RUNS))
    inputs, step_parameters, latents = recorder.inputs, recorder.step_parameters, recorder.latents
    steps, preset_seconds = len(step_parameters.timesteps), {}
    for preset in PRESETS:
        if (call_count := count_unet_calls(preset, steps)) < steps:
            overrides: Options = (
                {"num_inference_steps": call_count} if name in BASELINES else {"preset": preset}
            )
            preset_seconds[preset] = time_with_overrides(runtime, requests, overrides)
    with torch.inference_mode():
        step = partial(recorder.prepare(inputs, step_parameters), latents, 0)
        prediction = step()
        p10, median, p90 = np.percentile(time_calls(step, device, STEP_RUNS), (10, 50, 90))
        is_deterministic = all(torch.equal(step(), prediction) for _ in range(STEP_RUNS))
        decode = np.median(time_calls(partial(recorder.decode, latents[0]), device, VIDEO_RUNS))
        conditioning = source.conditioning_encoder(ConditioningInputs(**inputs))
    tflop = count_step_flops(source, recorder.name, latents, conditioning) / 1e12
    # The libraries that run bundles keep their weights where PyTorch does not count them.
    is_memory_tracked = on_gpu and recorder.name not in BUNDLE_BACKENDS.values()
    return Result(
        name=name,
        backend=recorder.name,
        step_ms=1000 * median,
        step_ms_p10=1000 * p10,
        step_ms_p90=1000 * p90,
        decode_ms=1000 * float(decode),
        clip_s=float(video_seconds),
        preset_s=preset_seconds,
        first_clip_s=first_video_seconds,
        step_tflop=tflop,
        tflop_per_s=tflop / median,
        peak_gib=torch.cuda.max_memory_allocated(device) / 2**30 if is_memory_tracked else None,
        repeats_exactly=is_deterministic,
    ), prediction.cpu()


def time_with_overrides(runtime: Runtime, requests: Sequence[Request], overrides: Options) -> float:
    modified = [Request(x.prompt, x.scene, **x.options | overrides) for x in requests]
    generate = partial(runtime.generate_batch, modified, batch_size=len(modified))
    return float(np.median(time_calls(generate, runtime.device, VIDEO_RUNS)))


def format_table(results: Sequence[Result]) -> str:
    """Ratios are relative to the fastest baseline; for presets, to its full-step video time."""
    baselines = [result for result in results if result.name in BASELINES]
    step, video_seconds = (
        min(baseline.step_ms for baseline in baselines),
        min(baseline.clip_s for baseline in baselines),
    )
    header = (
        "",
        "step ms",
        "ratio",
        "decode ms",
        "video s",
        "ratio",
        *(column for preset in results[0].preset_s for column in (f"{preset} s", "ratio")),
        "first video s",
        "TFLOP/s",
        "peak GiB",
        "vs eager",
        "repeats",
    )
    rows = [
        (
            result.name if result.name in BASELINES else f"{BOXRT} ({result.backend})",
            f"{result.step_ms:.1f}",
            f"{step / result.step_ms:.2f}x",
            f"{result.decode_ms:.1f}",
            f"{result.clip_s:.2f}",
            f"{video_seconds / result.clip_s:.2f}x",
            *(
                x
                for duration in result.preset_s.values()
                for x in (f"{duration:.2f}", f"{video_seconds / duration:.2f}x")
            ),
            "-" if result.first_clip_s is None else f"{result.first_clip_s:.1f}",
            f"{result.tflop_per_s:.3g}",
            "-" if result.peak_gib is None else f"{result.peak_gib:.1f}",
            f"{result.difference_from_eager:.1e}",
            "yes" if result.repeats_exactly else "NO",
        )
        for result in results
    ]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in (header, *rows))


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, help="defaults to the model's setting")
    parser.add_argument("--no-compile", action="store_true", help="omit the compiled baseline")
    parser.add_argument(
        "--formats",
        nargs="*",
        choices=FORMATS,
        default=FORMATS,
        help="the bundles to export and time; by default all, and none if left empty",
    )
    args = parser.parse_args(argv)

    runtime_config = RuntimeConfig.resolve(args.device)
    device, source = runtime_config.device, load_model(args.model, runtime_config)
    steps = args.steps or source.defaults.num_inference_steps
    size = GenerationSettings(**get_size(args, source), num_inference_steps=steps)
    boxes = [{0: (0.05, 0.6, 0.35, 0.9)}]
    requests = [Request("a red ball", boxes, seed=seed, **size) for seed in range(args.clips)]
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        print(CPU_NOTICE)
    packages = "torch", "diffusers", *(["triton"] if HAS_TRITON else [])
    metadata = {
        "hardware": hardware,
        "model": source.name,
        "dtype": str(runtime_config.dtype),
        "clips": args.clips,
        **size,
        "boxrt": boxrt.__version__,
        **{package: version(package) for package in packages},
    }
    print(", ".join(f"{key} {value}" for key, value in metadata.items()), flush=True)

    results: list[Result] = []
    predictions = {}
    with runtime_config.device_context(), TemporaryDirectory() as directory:
        config = BenchmarkConfig(runtime_config, size, args.clips, Path(directory))
        for name, create_runner in config.list_implementations(
            compiled=not args.no_compile, formats=args.formats
        ):
            try:
                result, predictions[name] = run_benchmark(
                    name, create_runner, source, runtime_config, requests
                )
            except Exception as error:  # it must not discard the other results
                if name in (EAGER, BOXRT):
                    raise
                print(f"{name} is skipped: {error}", flush=True)
                continue
            if not results:  # not earlier, when other stages may still be using the device
                flops_per_second = measure_matmul_throughput(device, runtime_config.dtype)
                metadata["matmul_tflop_per_s"] = round(flops_per_second / 1e12, 3)
                print(f"one large matmul: {flops_per_second / 1e12:.3g} TFLOP/s")
            results.append(result)
            if (eager := predictions.get(EAGER)) is not None:
                for each in results:
                    difference = (predictions[each.name] - eager).norm() / eager.norm()
                    each.difference_from_eager = float(difference)
            # Report incrementally, because exports are slow and the run may be interrupted.
            print(f"{name}: {result.step_ms:.1f} ms per step", flush=True)
            write_json(args.json, metadata | {"results": list(map(asdict, results))})
    print(format_table(results))
    if not (args.no_compile or COMPILED in predictions):
        sys.exit("The compiled baseline failed, so the ratios are against eager diffusers.")


if __name__ == "__main__":
    main()
