"""Validate and benchmark this machine's GPU, and write the results to one JSON file.

Each stage runs in a separate process, so a crash or a timeout loses no other stage's results.
With no GPU, the same stages run at a tiny size.
"""

import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from boxrt.files import atomic_write, check_writable

STARTED_EARLY_VARIABLE = "BOXRT_STAGE_STARTED_EARLY"
ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = "torch", "triton", "diffusers", "transformers"
STORED_LINE_COUNT, PRINTED_LINE_COUNT = 200, 16


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: Sequence[str]  # for the Python interpreter
    # Started with the first stage, to compile. It calls `wait_for_earlier_stages` before timing.
    starts_early: bool = False
    writes_json: bool = True


def find_gpu_test_files() -> list[str]:
    """Other files need the extras to be collected, and the bundles' tests export for minutes."""
    paths = sorted({*ROOT.glob("tests/*/test_*.py")} - {*ROOT.glob("tests/export/*")})
    return [str(path) for path in paths if re.search(rb"mark\.(gpu|kernel)", path.read_bytes())]


def create_stages(*, on_gpu: bool, compile_baseline: bool) -> list[Stage]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if on_gpu:
        worker_count = min(6, max(1, (os.cpu_count() or 1) // 2))
        pytest += [f"-n{worker_count}", "--dist=loadgroup", "-m", "gpu or kernel"]
        pytest += find_gpu_test_files()
    else:
        pytest += ["tests/backends/test_cuda_graphs.py"]
    size = [] if on_gpu else ["--width=16", "--height=16", "--frames=2"]
    steps = [] if on_gpu else ["--steps=2"]
    baseline = [] if compile_baseline else ["--no-compile"]
    return [
        Stage("tests", pytest, writes_json=False),
        Stage("videos", ["bench/device_parity.py", *steps], starts_early=True),
        Stage("latency", ["bench/latency.py", *size, *steps, *baseline, "--formats"], True),
        Stage("op_times", ["bench/op_times.py", *size]),
        Stage("tuning", ["bench/tuned_step.py", *size], starts_early=True),
    ]


def describe_system() -> dict[str, Any]:
    commit = os.environ.get("BOXRT_COMMIT")  # for a copy without the repository
    if commit is None and (ROOT / ".git").exists():
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, cwd=ROOT, text=True).strip()
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu_count": os.cpu_count(),
        "commit": commit,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **{library: version(library) for library in LIBRARIES},
    }


@contextmanager
def start_stage(stage: Stage, directory: Path) -> Iterator[Callable[[float], dict[str, Any]]]:
    """Yield a function that unblocks the stage, waits up to a timeout and returns its result."""
    json_path, log_path = directory / f"{stage.name}.json", directory / f"{stage.name}.log"
    command = [sys.executable, "-u", *stage.arguments]
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            [*command, f"--json={json_path}"] if stage.writes_json else command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=ROOT,
            # An empty tile cache, so that the figures are those of a new installation.
            env=os.environ
            | {"BOXRT_CACHE": str(directory / stage.name)}
            | ({STARTED_EARLY_VARIABLE: "1"} if stage.starts_early else {}),
            process_group=0,
        )

    def kill_process_group() -> None:
        """Workers that outlived the stage would keep their GPU memory."""
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def finish_stage(timeout: float) -> dict[str, Any]:
        try:
            process.communicate(timeout=timeout)
            status = "passed" if process.returncode == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        cleanup.close()
        return {
            "status": status,
            "exit_code": process.returncode,
            "results": json.loads(json_path.read_text()) if json_path.exists() else None,
            "output": log_path.read_text(errors="replace").splitlines()[-STORED_LINE_COUNT:],
        }

    with ExitStack() as cleanup:
        cleanup.callback(kill_process_group)
        yield finish_stage


def run_stages(stages: Sequence[Stage], timeout: float) -> Iterator[tuple[str, dict[str, Any]]]:
    with TemporaryDirectory() as directory, ExitStack() as processes:

        def start(stage: Stage) -> Callable[[float], dict[str, Any]]:
            return processes.enter_context(start_stage(stage, Path(directory)))

        started = {stage.name: start(stage) for stage in stages if stage.starts_early}
        for stage in stages:
            start_time = time.monotonic()
            result = (started.get(stage.name) or start(stage))(timeout)
            yield stage.name, {"seconds": round(time.monotonic() - start_time, 1), **result}


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=check_writable, default="gpu-report.json")
    parser.add_argument("--timeout", type=float, default=420, help="for each stage, in seconds")
    parser.add_argument("--no-compile", action="store_true", help="omit the compiled baseline")
    args = parser.parse_args(argv)

    system = describe_system()
    print(", ".join(f"{name} {value}" for name, value in system.items() if value), flush=True)
    if system["gpu"] is None:
        print("No GPU: the stages run on the CPU at a tiny size, only to check this script.")
    stages = create_stages(on_gpu=system["gpu"] is not None, compile_baseline=not args.no_compile)
    results = {}
    for name, result in run_stages(stages, args.timeout):
        results[name] = result
        with atomic_write(args.json) as temporary_path:
            temporary_path.write_text(json.dumps(system | {"stages": results}, indent=2))
        print(f"\n{name}: {result['status']} in {result['seconds']:.0f} s")
        print(*(f"  {x}" for x in result["output"][-PRINTED_LINE_COUNT:]), sep="\n", flush=True)
    print(f"\nWrote {args.json}")
    if failed := [name for name, result in results.items() if result["status"] != "passed"]:
        sys.exit(f"These stages did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stages are killed too
    main()
