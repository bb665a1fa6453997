"""Time a step with the default tiles, run the search of `boxrt tune`, and time the step again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from boxrt.backends.cuda_graphs import CudaCapture
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.diagnostics.tune import tune
from boxrt.families.unet3d.engine import lower
from boxrt.families.unet3d.factory import create_triton_backend
from boxrt.families.unet3d.runner import UNetRunner
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.runtime.dummy_inputs import create_dummy_step, prepare_dummy_request
from boxrt.runtime.prepared_request import PreparedRequest, collate_inputs
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.tuning import Tuner, TuningResult
from boxrt_kernels.tuning.search import REPEATS
from measure import time_calls, time_op
from stage import (
    create_parser,
    get_size,
    load_model,
    use_kernels,
    wait_for_earlier_stages,
    write_json,
)

STEP_RUNS = 30


@contextmanager
def use_empty_tile_cache() -> Iterator[None]:
    """The user's own tuning results are neither read nor changed."""
    with TemporaryDirectory() as directory, mock.patch.dict(os.environ, BOXRT_CACHE=directory):
        yield


def time_step(
    source: SourceModel,
    runtime_config: RuntimeConfig,
    gpu: GpuInfo,
    batch: Sequence[PreparedRequest],
) -> float:
    """Return the median in milliseconds, with the tiles stored in `$BOXRT_CACHE`."""
    device = runtime_config.device
    engine = lower(source.unet, device, runtime_config.dtype)
    backend = create_triton_backend(
        engine, gpu, CudaCapture() if gpu.sm else lambda function: function
    )
    runner = UNetRunner(source, backend, runtime_config)
    denoise = runner.prepare(collate_inputs(batch), create_dummy_step(batch[0]))
    step = partial(denoise, torch.stack([request.noise for request in batch]).to(device), 0)
    step()
    return 1000 * median(time_calls(step, device, STEP_RUNS if gpu.sm else 1))


def serialize_tuning(tuning: TuningResult) -> dict[str, object]:
    return {
        "signature": tuning.signature,
        "calls": tuning.calls,
        "default": repr(tuning.default),
        "microseconds": {repr(tile): round(time, 1) for tile, time in tuning.microseconds.items()},
        "rejected": {repr(tile): reason for tile, reason in tuning.rejected.items()},
    }


def main(argv: Sequence[str] | None = None) -> None:
    args = create_parser(__doc__).parse_args(argv)
    runtime_config = RuntimeConfig.resolve(args.device)
    source = load_model(args.model, runtime_config)
    size = get_size(args, source)
    batch = [prepare_dummy_request(source.preprocessor, "adapter", **size)] * args.clips

    def time_variant(function: Callable[[], object]) -> float:
        wait_for_earlier_stages()  # every variant has been compiled by now
        return time_op(function, runtime_config.device)

    with use_kernels(runtime_config) as gpu:
        with use_empty_tile_cache():
            tuner = Tuner(gpu, timer=time_variant, repeats=REPEATS if gpu.sm else 1)
            tune(source, runtime_config, tuner, args.clips, **size)
            step_ms = {"tuned": time_step(source, runtime_config, gpu, batch)}
        results = list(tuner.results.values())
        report = {"step_ms": step_ms, "ops": list(map(serialize_tuning, results))}
        write_json(args.json, report)
        with use_empty_tile_cache():
            step_ms["default"] = time_step(source, runtime_config, gpu, batch)
        write_json(args.json, report)
    changed_count = sum(tuning.best_variant != tuning.default for tuning in results)
    rejected_count = sum(len(tuning.rejected) for tuning in results)
    print(f"A step takes {step_ms['default']:.2f} ms by default, and {step_ms['tuned']:.2f} tuned.")
    print(f"{changed_count} of {len(results)} shapes changed; {rejected_count} variants failed.")


if __name__ == "__main__":
    main()
