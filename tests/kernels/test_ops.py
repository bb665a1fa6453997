"""Each kernel against PyTorch in fp64: in Triton's interpreter, or on the GPU if there is one."""

import pytest
import torch

from boxrt_kernels import ops
from boxrt_kernels.op import LIBRARY
from boxrt_kernels.tuning.call import Call
from boxrt_kernels.tuning.verify import launch_and_verify
from support import operands
from support.compare import relative_error
from support.op_cases import CASES
from support.operands import GPUS, moved

pytest.importorskip("triton")
pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("disable_tf32")]

BOUNDS = {torch.float32: 5e-5, torch.float16: 1e-3}


def prepare(case, draw, dtype):
    op, *args = CASES[case](draw)
    args = moved(tuple(args), dtype)
    return Call(op, args, {}), op.run_torch(*moved(args, torch.float64))


def assert_matches(call, variant, exact):
    out = launch_and_verify(call, variant, exact.to(call.run_torch().dtype))
    assert relative_error(out, exact) < BOUNDS[out.dtype], variant


def test_every_op_has_a_case():
    assert {case(operands.plain)[0].name for case in CASES.values()} == set(ops.__all__)


@pytest.mark.parametrize("case", CASES)
def test_every_variant_matches_torch(case):
    call, exact = prepare(case, operands.plain, torch.float16)
    for variant in {variant for gpu in GPUS for variant in call.variants(gpu)}:
        assert_matches(call, variant, exact)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("draw", [operands.with_outliers, operands.off_centre])
@pytest.mark.parametrize("case", CASES)
def test_extreme_inputs_lose_no_precision(case, draw, dtype):
    call, exact = prepare(case, draw, dtype)
    one_of_each_kind = {type(variant): variant for variant in call.variants(GPUS[0])}
    for variant in one_of_each_kind.values():
        assert_matches(call, variant, exact)


@pytest.mark.parametrize("case", CASES)
def test_library_is_always_a_candidate(case):
    call, _ = prepare(case, operands.plain, torch.float16)
    assert all(LIBRARY in call.variants(gpu) for gpu in GPUS)
