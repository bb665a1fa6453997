import json

import pytest
import torch

import control
import interfaces
import latency
import op_times
import presets
from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.hub.registry import BUNDLED
from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.tuning import KernelRunner
from boxrt_kernels.tuning.call import Call
from measure import count_step_flops
from random_model import random_model

TINY_FLAGS = ["--device", "cpu", "--width", "16", "--height", "16", "--frames", "2", "--steps", "2"]


@pytest.mark.parametrize(
    ("flags", "backends"),
    [
        (["--no-compile", "--formats", "tensorrt"], ["reference", "torch"]),
        pytest.param(
            [], ["compiled", "reference", "torch", "onnxruntime", "native"], marks=pytest.mark.slow
        ),
    ],
)
def test_all_implementations_compute_the_same_step(tmp_path, capsys, flags, backends):
    latency.main([*TINY_FLAGS, *flags, "--json", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["backend"] for result in results] == backends
    others = [result for result in results if result["backend"] != "reference"]
    assert all(0 < result["difference_from_eager"] < 1e-4 for result in others)
    stdout = capsys.readouterr().out
    assert "No GPU" in stdout
    assert "boxrt tensorrt is skipped: it needs an NVIDIA GPU" in stdout
    assert f"{results[-1]['step_ms']:.1f}" in stdout


@pytest.mark.slow
def test_interfaces_benchmark_times_every_case(capsys):
    interfaces.main(["--steps", "2", "--runs", "1"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row[:28].strip() for row in rows if "%" in row] == [x.name for x in interfaces.CASES]


@pytest.fixture
def two_frame_shapes(model_directory, monkeypatch):
    """For benchmarks that have no flag for the size."""
    path = model_directory / "boxrt.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_frames": 2}))
    monkeypatch.setitem(BUNDLED, "shapes", model_directory)


def test_control_table_has_every_row(two_frame_shapes, capsys):
    control.main(["--device", "cpu", "--scenes", "2", "--steps", "2"])
    *rows, correlations = capsys.readouterr().out.splitlines()[2:]
    assert correlations.startswith("Correlation with score_video over 28 videos")
    assert [(row[:32].strip(), row.count("±")) for row in rows] == [
        (row.name, 2) for row in control.ROWS
    ]


def test_presets_table_compares_equal_unet_call_counts(two_frame_shapes, capsys):
    presets.main(["--device", "cpu", "--scenes", "1", "--steps", "12"])
    rows = [row.split() for row in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows[:2]] == [["exact,", "12"], ["fast,", "6"]]
    assert [row[4] == "inf" for row in rows] == [True] + [False] * (len(rows) - 1)
    assert {row[1] for row in rows[1:]} == {"6"}


def test_op_times_sum_to_the_step_total(monkeypatch):
    """The kernels and the timer are stubbed, so only the accounting is tested."""
    pytest.importorskip("triton")
    monkeypatch.setattr(Call, "launch", lambda call, variant: call.run_torch())
    limits = op_times.HardwareLimits(flops_per_second=1e6, bytes_per_second=float("inf"))
    profiler = op_times.OpProfiler(
        KernelRunner(GpuInfo("test", 90)), limits, timer=lambda function: 1000
    )
    source, size = random_model("small"), {"width": 32, "height": 32, "num_frames": 2}
    op_times.time_step(source, RuntimeConfig.resolve("cpu"), profiler, 1, size)
    _, total, *rows = (line.split() for line in op_times.format_table(profiler, by_shape=False))
    assert float(total[1]) == int(total[0]) == sum(int(row[0]) for row in rows)

    conditioning = Conditioning(torch.empty(2, 77, 64), torch.empty(2, 2, 8, 1024))
    flops = count_step_flops(source, "triton", torch.empty(1, 4, 2, 4, 4), conditioning)
    assert float(total[3]) == pytest.approx(flops / 1000, rel=0.05)


@pytest.mark.gpu
def test_op_times_are_bounded_by_the_hardware_limit(capsys, require_gpu_memory):
    require_gpu_memory(16)
    op_times.main([])
    _, boxrt_ms, _, limit, name = capsys.readouterr().out.splitlines()[2].split()
    assert name == "all"
    assert float(boxrt_ms) > 0.8 * float(limit) > 0


def test_engine_needs_fewer_flops_than_diffusers():
    with torch.device("meta"):
        source = random_model("modelscope")
        conditioning = Conditioning(torch.empty(2, 77, 1024), torch.empty(2, 16, 8, 1024))
    latents = torch.empty(1, 4, 16, 32, 32)
    tflop = [
        count_step_flops(source, name, latents, conditioning) / 1e12
        for name in ("reference", "triton")
    ]
    assert tflop == pytest.approx([10.47, 9.65], abs=0.02)
