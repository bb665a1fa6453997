import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import gpu_report
from gpu_report import Stage, run_stages

pytestmark = pytest.mark.xdist_group("subprocess")

STAGE_NAMES = ["tests", "videos", "latency", "op_times", "tuning"]
WRITE_RESULT = "import sys, pathlib; pathlib.Path(sys.argv[1].partition('=')[2]).write_text('[1]')"


@pytest.mark.parametrize(
    ("flags", "backends"),
    [
        (["--no-compile"], ["reference", "torch"]),
        pytest.param([], ["compiled", "reference", "torch"], marks=pytest.mark.slow),
    ],
)
def test_every_stage_runs_at_a_tiny_size_without_a_gpu(tmp_path, flags, backends):
    pytest.importorskip("triton")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "BOXRT_COMMIT": "abc1234"}
    command = [sys.executable, gpu_report.__file__, *flags]
    process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, ""), process.stdout
    assert "No GPU" in process.stdout.splitlines()[1]

    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert (report["gpu"], report["commit"]) == (None, "abc1234")
    assert list(report["stages"]) == STAGE_NAMES
    results = {name: stage["results"] for name, stage in report["stages"].items()}
    assert list(results["videos"]) == ["adapter", "phrase", "drag"]
    assert [row["backend"] for row in results["latency"]["results"]] == backends
    assert sum(row["calls"] for row in results["op_times"]["ops"]) > 100
    assert results["tuning"]["step_ms"].keys() == {"default", "tuned"}


def test_crash_or_timeout_keeps_results_and_kills_workers():
    start_worker = (
        "import subprocess; p = subprocess.Popen(['sleep', '60']); print(p.pid); p.wait()"
    )
    stages = [
        Stage("crash", ["-c", f"{WRITE_RESULT}; import os; os.abort()"]),
        Stage("hang", ["-c", start_worker]),
        Stage("last", ["-c", WRITE_RESULT]),
    ]
    results = dict(run_stages(stages, timeout=3))
    assert [(result["status"], result["results"]) for result in results.values()] == [
        ("failed", [1]),
        ("timed out", None),
        ("passed", [1]),
    ]
    (worker_pid,) = map(int, results["hang"]["output"])
    running = [p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"]
    assert worker_pid not in running


def test_early_stage_starts_concurrently_and_waits_for_earlier_stages(tmp_path):
    started, finished = tmp_path / "started", tmp_path / "finished"
    first = f"while not os.path.exists('{started}'): pass\ntime.sleep(0.5); os.mkdir('{finished}')"
    early = f"os.mkdir('{started}'); sys.stdin.read(); assert os.path.exists('{finished}')"
    stages = [
        Stage("first", ["-c", f"import os, time\n{first}"]),
        Stage("early", ["-c", f"import os, sys\n{early}"], starts_early=True),
    ]
    assert [result["status"] for _, result in run_stages(stages, timeout=30)] == ["passed"] * 2


def test_report_selects_the_kernel_and_cuda_graph_tests():
    names = {Path(path).name for path in gpu_report.find_gpu_test_files()}
    assert {"test_ops.py", "test_cuda_graphs.py", "test_control.py"} <= names
    assert "test_api.py" not in names
