"""The partial moments that a producer attaches for the next norm."""

import pytest
import torch

from boxrt_kernels import ops
from boxrt_kernels.layers import Conv, Linear, NormLinear
from boxrt_kernels.matmul.tiles import MatmulTile
from boxrt_kernels.moments import ColumnMoments, RowMoments, get_attached_moments
from boxrt_kernels.op import LIBRARY
from support import operands as make
from support.compare import relative_error
from support.operands import DEVICE, moved

pytest.importorskip("triton")
pytestmark = pytest.mark.kernel

TILE = MatmulTile(64, 32, 16, 32, warps=4, stages=2)
BIASES = [make.plain, make.with_outliers, make.off_centre]


@pytest.mark.parametrize("variant", [TILE, LIBRARY], ids=["tile", "library"])
@pytest.mark.parametrize("draw", BIASES)
def test_layer_norm_merges_its_producers_chunks(variant, draw):
    operands = make.plain(1, 1, 5, 7, 32), Linear(make.weight(104, 32), draw(104))
    x = ops.linear.launch(variant, *moved(operands, torch.float16))
    assert isinstance(get_attached_moments(x), RowMoments)
    assert len(get_attached_moments(x).values) > 1

    layer = moved(make.norm_linear(104, 32), torch.float16)
    exact = ops.norm_linear.run_torch(*moved((x, layer), torch.float64))
    assert relative_error(ops.norm_linear.launch(TILE, x, layer), exact) < 1e-3


@pytest.mark.parametrize("over_frames", [False, True])
@pytest.mark.parametrize(("grid", "chunk"), [((8, 16), 64), ((6, 8), 16), ((5, 9), None)], ids=str)
@pytest.mark.parametrize("draw", BIASES)
def test_group_norm_merges_its_producers_chunks(draw, grid, chunk, over_frames):
    operands = make.plain(2, 2, *grid, 16), Conv(make.weight(40, 3, 1, 16), draw(40))
    x = ops.conv.launch(TILE, *moved(operands, torch.float16))
    assert (get_attached_moments(x) and get_attached_moments(x).chunk) == chunk
    assert chunk is None or ColumnMoments.from_tensor(x) is get_attached_moments(x)

    layers = moved((make.group_norm(40, 2, over_frames), make.linear(40, 16)), torch.float16)
    exact = ops.group_norm_linear.run_torch(*moved((x, *layers), torch.float64))
    assert relative_error(ops.group_norm_linear.launch(TILE, x, *layers), exact) < 1e-3


@pytest.mark.parametrize("variant", [TILE, LIBRARY], ids=["tile", "library"])
def test_matmul_too_large_for_fp16_is_normalised_before_it_is_stored(variant):
    x = (2e4 * torch.randn(1, 1, 4, 4, 64)).clamp(-6e4, 6e4).to(DEVICE, torch.float16)
    layer = moved(NormLinear(torch.randn(32, 64), torch.randn(32), 1e-5), torch.float16)
    assert not (x @ layer.weight.T).isfinite().all()
    exact = ops.norm_linear.run_torch(*moved((x, layer), torch.float64))
    assert relative_error(ops.norm_linear.launch(variant, x, layer), exact) < 1e-3


def test_constant_input_has_no_negative_variance():
    x = torch.full((1, 1, 4, 4, 48), 3000.7).to(DEVICE, torch.float16)
    layers = moved((make.group_norm(48, 4), make.linear(48, 16)), torch.float16)
    assert ops.group_norm_linear.launch(TILE, x, *layers).isfinite().all()
    assert (
        ops.norm_linear.launch(TILE, x, moved(make.norm_linear(48, 16), torch.float16))
        .isfinite()
        .all()
    )


def test_view_is_read_by_its_own_strides():
    wide, layer = moved((make.plain(1, 2, 3, 3, 160), make.norm_linear(32, 32)), torch.float16)
    view = wide[..., 32:64]
    exact = ops.norm_linear.run_torch(*moved((view, layer), torch.float64))
    assert relative_error(ops.norm_linear.launch(TILE, view, layer), exact) < 1e-3
