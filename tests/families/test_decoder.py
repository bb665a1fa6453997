"""The lowered VAE decoder against diffusers'."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKL

from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.engine.decoder import lower_decoder
from boxrt.families.unet3d.factory import create_triton_decoder
from boxrt.families.unet3d.reference import ReferenceBackend
from boxrt.families.unet3d.runner import UNetRunner
from boxrt_kernels.op import run_torch_op
from random_model import random_model, randomize
from support.compare import relative_error
from support.operands import DEVICE, GPUS

pytestmark = pytest.mark.filterwarnings("error::boxrt_kernels.tuning.KernelWarning")


def create_small_vae(**config):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    vae = AutoencoderKL(**blocks | config, block_out_channels=(32, 40), norm_num_groups=2)
    randomize(vae)
    return vae


@pytest.mark.parametrize("config", [{}, {"mid_block_add_attention": False, "layers_per_block": 2}])
def test_torch_ops_match_diffusers(config):
    vae, latents = create_small_vae(**config), torch.randn(3, 4, 5, 3)
    decoder = lower_decoder(vae, latents.device, torch.float32)
    assert relative_error(decoder(run_torch_op, latents), vae.decode(latents).sample) < 1e-5


@pytest.mark.parametrize("config", [{"act_fn": "gelu"}, {"use_post_quant_conv": False}])
def test_unsupported_layout_is_not_lowered(config):
    assert lower_decoder(create_small_vae(**config), DEVICE, torch.float32) is None


@pytest.mark.parametrize("is_lowered", [False, True])
def test_only_the_active_decoder_moves_to_the_device(is_lowered):
    source, moved_parameters = Checkpoint.find("shapes").load(torch.float32), set()
    runtime_config = SimpleNamespace(
        move_to_device=lambda network: moved_parameters.update(network.parameters())
    )
    UNetRunner(source, ReferenceBackend(source.unet), runtime_config, print if is_lowered else None)
    unmoved_parameters = set(source.vae.parameters()) - moved_parameters
    assert unmoved_parameters == (set(source.vae.decoder.parameters()) if is_lowered else set())


def test_triton_kernels_match_diffusers(disable_tf32):
    pytest.importorskip("triton")
    vae, latents = create_small_vae(), torch.randn(2, 4, 3, 2)
    decode = create_triton_decoder(lower_decoder(vae, DEVICE, torch.float32), GPUS[0])
    assert relative_error(decode(latents.to(DEVICE)), vae.decode(latents).sample) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(8, 4, 32, 32), (2, 4, 40, 72)], ids=str)
def test_fp16_error_at_modelscope_size_is_at_most_twice_eager_error(size, disable_tf32):
    with torch.device("cuda"):
        vae, latents = random_model("modelscope").vae, torch.randn(size)
    expected, half = vae.decode(latents).sample, deepcopy(vae).half()
    decode = create_triton_decoder(lower_decoder(vae, DEVICE, torch.float16), GPUS[0])
    eager_error = relative_error(half.decode(latents.half()).sample, expected)
    assert relative_error(decode(latents.half()), expected) <= 2 * eager_error
