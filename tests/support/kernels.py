"""Runs a saved model's step with the kernels, in Triton's interpreter or on the GPU."""

import pytest
import torch

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.engine import lower
from boxrt.families.unet3d.engine.backend import EngineBackend
from boxrt.families.unet3d.reference import ReferenceBackend
from boxrt.families.unet3d.runner import UNetRunner
from boxrt.runtime.dummy_inputs import prepare_dummy_request, run_dummy_step
from boxrt_kernels.op import LIBRARY
from support.compare import relative_error
from support.operands import DEVICE, GPUS


def run_triton_kernel(op, *args, **kwargs):
    """Skip the library variant, which is often the default at small sizes."""
    variants = op.variants(GPUS[0], *args, **kwargs)
    return op.launch(next(v for v in variants if v != LIBRARY), *args, **kwargs)


@torch.no_grad()
def compute_kernel_error(model, method, adapter=None):
    pytest.importorskip("triton")
    runtime_config = RuntimeConfig.resolve(DEVICE, "float32", "torch")
    source = Checkpoint.find(model, adapter).load(runtime_config.dtype)
    request = prepare_dummy_request(
        source.preprocessor, method, width=16, height=16, num_frames=2, guidance_scale=1
    )
    engine = lower(source.unet, runtime_config.device, runtime_config.dtype)
    backends = (
        EngineBackend.eager("triton", engine, run_triton_kernel),
        ReferenceBackend(runtime_config.move_to_device(source.unet)),
    )
    runners = (UNetRunner(source, backend, runtime_config) for backend in backends)
    return relative_error(
        *(run_dummy_step(runner, [request], runtime_config) for runner in runners)
    )
