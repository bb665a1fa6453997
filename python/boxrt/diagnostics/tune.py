"""Searches for the fastest kernel variants for one model and size on this GPU."""

from functools import partial
from typing import Unpack

import torch

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.base import FamilyModel
from boxrt.options import Options
from boxrt.runtime.dummy_inputs import list_step_variants, prepare_dummy_request, run_dummy_step
from boxrt.runtime.runtime import translate_errors
from boxrt.sampling.runner import ModelRunner
from boxrt_kernels.launch import compile_only
from boxrt_kernels.tuning import Tuner, TuningResult


def tune(
    source: FamilyModel,
    runtime_config: RuntimeConfig,
    tuner: Tuner,
    batch_size: int,
    **size: Unpack[Options],
) -> None:
    """Run real steps with the tuner as the op runner, so that it sees generation's shapes."""
    preprocessor = source.preprocessor

    def run_steps(runner: ModelRunner) -> None:
        for method in reversed(list_step_variants(preprocessor.descriptor)):
            for tuning in tuner.results.values():
                tuning.calls = 0  # the summary covers only the last step: the preferred method's
            request = prepare_dummy_request(preprocessor, method, **size)
            run_dummy_step(runner, [request] * batch_size, runtime_config)

    latents = prepare_dummy_request(preprocessor, None, **size).noise
    workload = source.create_tuning_workload(runtime_config, latents, run_steps)
    with torch.inference_mode(), runtime_config.device_context(), translate_errors(runtime_config):
        compile_only(partial(workload, tuner.launch_all_variants))
        workload(tuner)


def format_result(tuning: TuningResult) -> str:
    lines = [
        tuning.signature,
        f"  {tuning.microseconds[tuning.best_variant]:.1f} us with {tuning.best_variant}",
    ]
    lines += [f"  rejected {variant}: {reason}" for variant, reason in tuning.rejected.items()]
    return "\n".join(lines)


def format_summary(tuner: Tuner) -> str:
    results = tuner.results.values()
    best = sum(tuning.calls * tuning.microseconds[tuning.best_variant] for tuning in results)
    changed = sum(tuning.best_variant != tuning.default for tuning in results)
    return (
        f"Tuned {len(results)} shapes on {tuner.gpu.name}; {changed} beat their default. "
        f"A step's ops now add up to {best / 1000:.2f} ms. Stored in {tuner.cache.directory}"
    )
