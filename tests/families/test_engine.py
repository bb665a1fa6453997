"""The engine's forward pass against diffusers' U-Net with box layers."""

from collections import Counter

import pytest
import torch

from boxrt import BackendError
from boxrt.families.unet3d.boximator import ControlConfig
from boxrt_kernels.op import run_torch_op
from boxrt_kernels.tuning import KernelRunner
from support.compare import relative_error
from support.kernels import run_triton_kernel
from support.operands import DEVICE, GPUS
from support.unets import CONTROL, FOUR_LEVELS, TWO_LEVELS, StepCase

pytestmark = pytest.mark.filterwarnings("error::boxrt_kernels.tuning.KernelWarning")


@pytest.mark.parametrize(
    "size", [(4, 8, 8), (1, 40, 72), (2, 27, 48), (17, 5, 9), (24, 3, 1)], ids=str
)
def test_any_size_matches_in_fp32(size):
    step = StepCase.create_random(FOUR_LEVELS, size)
    assert relative_error(step.run_engine(), step.run_reference()) < 1e-4


@pytest.mark.parametrize(
    ("config", "inputs"),
    [
        ({}, {"batch_size": 3}),
        ({}, {"batch_size": 2, "branches": 1}),
        ({}, {"control": None}),
        ({}, {"control": ControlConfig(slots=130, token_dim=8, hidden_dim=8)}),
        ({"layers_per_block": 2}, {}),
        ({"block_out_channels": (40, 120), "attention_head_dim": 40}, {}),
        ({"block_out_channels": (128, 128), "attention_head_dim": 128}, {}),
        (
            {
                "down_block_types": ("DownBlock3D", "CrossAttnDownBlock3D"),
                "up_block_types": ("CrossAttnUpBlock3D", "UpBlock3D"),
            },
            {"batch_size": 2},
        ),
    ],
)
def test_any_layout_matches_in_fp32(config, inputs):
    step = StepCase.create_random(TWO_LEVELS | config, (3, 5, 6), **inputs)
    assert relative_error(step.run_engine(), step.run_reference()) < 1e-4


@pytest.mark.parametrize("control", [CONTROL, None], ids=["with box layers", "without"])
def test_regions_match_masks_in_diffusers_attention(control):
    plain = StepCase.create_random(FOUR_LEVELS, (3, 9, 6), batch_size=2, control=control)
    step = plain.with_regions()
    for index in range(3):
        expected = step.run_reference(index)
        assert relative_error(step.run_engine(step=index), expected) < 1e-4
        assert relative_error(plain.run_reference(index), expected) > 1e-2


def test_disabled_box_layers_run_no_ops():
    def record_op_names(control, index):
        names = []

        def record(op, *args, **kwargs):
            names.append(op.name)
            return run_torch_op(op, *args, **kwargs)

        StepCase.create_random(TWO_LEVELS, (2, 4, 4), control=control).run_engine(record, index)
        return names

    assert record_op_names(CONTROL, 2) == record_op_names(None, 2) != record_op_names(CONTROL, 1)


def test_every_weight_affects_the_reference_output():
    """A layer with no effect on the output would hide a bug in its lowering."""
    step = StepCase.create_random(TWO_LEVELS, (3, 4, 4))
    step.unet.requires_grad_(True)
    step.run_reference().square().sum().backward()
    assert [
        name for name, p in step.unet.named_parameters() if p.grad is None or not p.grad.any()
    ] == []


def test_fp16_error_is_at_most_twice_eager_error():
    step = StepCase.create_random(FOUR_LEVELS, (4, 9, 8))
    expected, half = step.run_reference(), step.to(dtype=torch.float16)
    eager_error = relative_error(half.run_reference(), expected)
    assert relative_error(half.run_engine(), expected) <= 2 * eager_error


def test_triton_step_matches_reference_in_fp32(disable_tf32):
    pytest.importorskip("triton")
    step = StepCase.create_random(TWO_LEVELS, (2, 3, 4))
    actual = step.to(DEVICE).run_engine(KernelRunner(GPUS[0]))
    assert relative_error(actual, step.run_reference()) < 1e-4


def test_triton_step_error_in_fp16_is_at_most_twice_eager_error():
    pytest.importorskip("triton")
    step = StepCase.create_random(TWO_LEVELS, (2, 4, 4))
    expected, half = step.run_reference(), step.to(DEVICE, torch.float16)

    eager_error = relative_error(half.run_reference(), expected)
    assert relative_error(half.run_engine(run_triton_kernel), expected) <= 2 * eager_error


def test_guidance_branches_share_ops_before_the_first_box_layer():
    calls = []

    def record(op, x, *args, **kwargs):
        batch_size = len(x[0] if isinstance(x, tuple) else x)
        calls.append((op.name, batch_size, op.name == "box_attention" and args[0] is not None))
        return run_torch_op(op, x, *args, **kwargs)

    StepCase.create_random(TWO_LEVELS, (2, 4, 4)).run_engine(record)
    first = calls.index(("box_attention", 2, True))
    assert {batch_size for _, batch_size, _ in calls[:first]} == {1}
    assert {batch_size for _, batch_size, _ in calls[first:]} == {2}
    assert Counter(name for name, _, _ in calls[:first])["norm_conv"] == 6


def test_unsupported_network_is_rejected():
    step = StepCase.create_random(TWO_LEVELS | {"act_fn": "gelu"}, (1, 2, 2))
    with pytest.raises(BackendError, match=r"reference backend.*act_fn='silu', not 'gelu'"):
        step.lower_unet()


@pytest.mark.slow
def test_modelscope_size_matches_in_fp32():
    step = StepCase.create_random({}, (16, 32, 32), control=ControlConfig(), token_count=77)
    base = [p for name, p in step.unet.named_parameters() if ".fuser." not in name]
    assert (len(base), sum(p.numel() for p in base)) == (1480, 1_411_233_860)
    error = relative_error(step.run_engine(), step.run_reference())
    print(f"relative error {error:.1e}")
    assert error < 1e-4
