"""The plugin without a GPU: tested through TensorRT's Python layer and ptxas."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from boxrt_kernels import ops
from boxrt_kernels.flash import FlashTile
from support.bundles import FULL_TENSORRT
from support.compare import relative_error

triton = pytest.importorskip("triton")

FRAMES, HEADS, SLOTS = 2, 5, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_plugin_driver(*arguments):
    path = os.pathsep.join([str(FULL_TENSORRT), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    command = [sys.executable, "-m", "support.drive_plugin", *map(str, arguments)]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("sm", "dtype", "tokens", "head_size"),
    [
        (80, "float16", 1024, 64),
        pytest.param(89, "float32", 45, 16, marks=pytest.mark.slow),
        (90, "float16", 180, 64),
        pytest.param(86, "float16", 16, 64, marks=pytest.mark.slow),
        pytest.param(120, "float16", 2880, 128, marks=pytest.mark.slow),
    ],
)
def test_kernel_assembles_and_matches_the_tensorrt_calling_convention(
    tmp_path, sm, dtype, tokens, head_size
):
    plugin = run_plugin_driver(sm, dtype, FRAMES, tokens, HEADS, head_size, SLOTS)
    ptx, launch, tile = plugin["ptx"], plugin["launch"], FlashTile(**plugin["tile"])
    assert plugin["out_shape"] == [FRAMES, tokens, HEADS * head_size]
    assert plugin["same_dtype"]

    # TensorRT passes the node's inputs, then the plugin's int32 scalars, then the outputs.
    (signature,) = re.findall(rf"\.entry {plugin['name']}\((.*?)\)", ptx, re.DOTALL)
    expected = ["u64"] * 2 + ["u32"] * plugin["scalars"] + ["u64"]
    assert re.findall(r"\.param \.(\w+)", signature) == expected
    assert plugin["parameters"] == ["tokens", "extra", "out"]

    assert launch["grid_x"] == FRAMES * HEADS * -(-tokens // tile.queries)
    assert f".reqntid {launch['block_x']}" in ptx
    assert [launch[axis] for axis in ("grid_y", "grid_z", "block_y", "block_z")] == [1] * 4
    assert 0 < launch["shared_mem"] <= 48 * 1024
    assert "cp.async.bulk" not in ptx
    assert ("mma" in ptx) == (dtype == "float16")
    assert re.search(r"(ld\.global|st\.global)\.v4", ptx)
    assert ".py" not in ptx
    assert ".version 8.7" in ptx

    (tmp_path / "kernel.ptx").write_text(ptx)
    (target,) = re.findall(r"\.target (\w+)", ptx)
    assert target.removesuffix("a") == f"sm_{sm}"
    ptxas = triton.knobs.nvidia.ptxas
    subprocess.run([ptxas.path, f"-arch={target}", "kernel.ptx"], cwd=tmp_path, check=True)

    def create_random_tensor(*shape):
        return torch.randn(1, 1, *shape, dtype=getattr(torch, dtype), device=DEVICE)

    qkv, boxes = (
        create_random_tensor(1, tokens, 3 * head_size),
        create_random_tensor(SLOTS, 2 * head_size),
    )
    actual = ops.box_attention.launch(tile, qkv, boxes, head_size)
    assert relative_error(actual, ops.box_attention.run_torch(qkv, boxes, head_size)) < 2e-3
