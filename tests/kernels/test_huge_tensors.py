"""Offsets past 2^31 elements. Only the last sample's memory is ever touched on the CPU."""

import pytest
import torch

from boxrt_kernels import ops
from boxrt_kernels.op import LIBRARY
from boxrt_kernels.ops.temporal_attention import TwoPassVariant
from support import operands as make
from support.compare import relative_error
from support.operands import DEVICE, GPUS, moved

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = [pytest.mark.kernel, pytest.mark.xdist_group("gpu_memory")]

WIDTH = 64
SAMPLE_SHAPE = (1, 8, 16)  # frames, height, width: whole tiles of every height
BATCH_SIZE = 2**31 // (8 * 16 * WIDTH) + 1


class PerSample:
    """An argument with one entry per sample."""

    def __init__(self, *shape):
        self.last = torch.randn(1, *shape).to(DEVICE, torch.float16)

    def whole(self):
        tensor = self.last.new_empty(BATCH_SIZE, *self.last.shape[1:])
        tensor[-1:] = self.last
        return tensor


def tokens(width=WIDTH):
    return PerSample(*SAMPLE_SHAPE, width)


CASES = {
    "linear": lambda: (ops.linear, tokens(), make.linear(WIDTH, WIDTH), tokens()),
    "norm_geglu": lambda: (ops.norm_geglu, tokens(), make.norm_linear(WIDTH, 2 * WIDTH)),
    "norm_conv": lambda: (
        ops.norm_conv,
        tokens(),
        make.group_norm(2 * WIDTH, 2),
        make.conv(2 * WIDTH, WIDTH),
        tokens(),
        tokens(),
    ),
    "conv along time": lambda: (ops.conv, tokens(), make.conv(WIDTH, WIDTH, (3, 1))),
    "upsample_conv": lambda: (ops.upsample_conv, tokens(), make.conv(WIDTH, 32), (16, 32)),
    "box_attention": lambda: (
        ops.box_attention,
        tokens(3 * WIDTH),
        PerSample(1, 64, 2 * WIDTH),
        64,
    ),
    "temporal_attention": lambda: (
        ops.temporal_attention,
        tokens(),
        make.norm_linear(WIDTH, 3 * WIDTH),
        64,
    ),
}


@pytest.fixture(autouse=True)
def run_only_last_sample(monkeypatch, require_gpu_memory):
    """Every kernel's grid runs sample by sample, so the interpreter can skip to the last one."""
    if DEVICE.type == "cuda":
        require_gpu_memory(32)
        return
    builder, run = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

    def run_last(executor, *args, **kwargs):
        (programs,) = executor.grid
        assert programs % BATCH_SIZE == 0
        skipped = programs - programs // BATCH_SIZE
        executor.grid = (programs // BATCH_SIZE,)
        monkeypatch.setattr(
            builder,
            "set_grid_idx",
            lambda x, y, z: setattr(builder, "grid_idx", (skipped + x, y, z)),
        )
        run(executor, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_last)


@pytest.mark.parametrize("case", CASES)
def test_last_sample_matches_torch(case):
    op, *args = CASES[case]()
    args = moved(tuple(args), torch.float16)
    expected = op.run_torch(*(arg.last if isinstance(arg, PerSample) else arg for arg in args))
    whole = [arg.whole() if isinstance(arg, PerSample) else arg for arg in args]
    assert whole[0].numel() > 2**31
    for gpu in GPUS:
        kernels = [v for v in op.variants(gpu, *whole) if v != LIBRARY]
        for variant in {kernels[0], *[v for v in kernels if isinstance(v, TwoPassVariant)][:1]}:
            assert relative_error(op.launch(variant, *whole)[-1:], expected) < 2e-3
