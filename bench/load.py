"""Load-test `boxrt serve` on loopback with valid and faulty clients, batched and unbatched."""

import argparse
import io
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import httpx2 as httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import boxrt
from boxrt import Runtime, Scene
from boxrt.options import DEFAULT_BATCH_SIZE, Options
from load_client import LoadClient, RequestCase
from shape_scenes import ShapeScene

SCENARIO_FRACTIONS: dict[Callable[[LoadClient], float | None], float] = {
    LoadClient.poll_job: 0.52,
    LoadClient.request_sync: 0.08,
    LoadClient.drop_download: 0.04,
    LoadClient.cancel_job: 0.08,
    LoadClient.send_invalid_request: 0.10,
    LoadClient.drop_upload: 0.04,
    LoadClient.drop_sync_request: 0.04,
    LoadClient.stall_upload: 0.02,
    LoadClient.send_truncated_form: 0.02,
    LoadClient.send_oversized_frame: 0.02,
    LoadClient.send_oversized_scene: 0.02,
    LoadClient.send_oversized_body: 0.02,
}
MIN_PSNR, MAX_MEMORY_GROWTH, MAX_HEALTH_SECONDS = 40, 0.03, 1
UPLOAD_TIMEOUT_SECONDS = 5  # shorter than the default, because a stalled client sends nothing else
_HEALTH_POLL_SECONDS = 0.1
_STARTUP_TIMEOUT, _RESPONSE_TIMEOUT = 600, 120


@dataclass(frozen=True)
class LoadResult:
    seconds: float
    psnr_db: list[float]  # of each video that a client received
    rejection_count: int
    failed_jobs: float
    resident_mib: list[float]  # after each request
    max_health_seconds: float

    @property
    def memory_by_quarter(self) -> list[float]:
        return [float(np.median(part)) for part in np.array_split(self.resident_mib, 4)]

    @property
    def errors(self) -> list[str]:
        _, after_warmup, _, last = self.memory_by_quarter
        checks = {
            "a job failed": self.failed_jobs > 0,
            "a video differs from its unbatched reference": min(self.psnr_db) < MIN_PSNR,
            "memory grows": last > after_warmup * (1 + MAX_MEMORY_GROWTH),
        }
        return [error for error, failed in checks.items() if failed]


def create_request_cases(
    runtime: Runtime, count: int, side: int, frames: int, steps: int
) -> list[RequestCase]:
    """Every second case has a first frame; every fourth is longer, so it batches separately."""
    rng, cases = np.random.default_rng(0), []
    for seed in range(count):
        scene = ShapeScene.create_random(rng, 1 + seed % 3)
        scene.render_first_frame().save(image := io.BytesIO(), "PNG")
        files = {"scene": Scene(scene.boxes).to_json().encode()}
        files |= {"input_reference": image.getvalue()} if seed % 2 else {}
        options: Options = {
            "seed": seed,
            "num_frames": frames + (seed % 4 == 0),
            "num_inference_steps": steps,
            "guidance_scale": 2 + seed % 3,
        }
        sized_options: Options = {**options, "width": side, "height": side}
        expected = runtime.generate(
            scene.prompt, scene.boxes, files.get("input_reference"), **sized_options
        )
        fields = {"prompt": scene.prompt, "size": f"{side}x{side}", "output_format": "webp"}
        cases.append(RequestCase(fields | options, files, expected.frames))
    return cases


def run_load_test(
    url: str, cases: Sequence[RequestCase], requests: int, clients: int
) -> LoadResult:
    """Raise if an accepted job is lost or a response is unexpected."""
    scenarios = [
        scenario
        for scenario, fraction in SCENARIO_FRACTIONS.items()
        for _ in range(round(fraction * requests))
    ]
    order = np.random.default_rng(0).permutation(len(scenarios)).tolist()
    resident: list[float] = []

    def run_scenario(index: int) -> tuple[float | None, int]:
        load_client = LoadClient(client, cases[index % len(cases)], index)
        psnr_db = scenarios[index](load_client)
        resident.append(get_metric(client, "process_resident_memory_bytes") / 2**20)
        return psnr_db, load_client.rejection_count

    with httpx.Client(base_url=url, timeout=_RESPONSE_TIMEOUT, trust_env=False) as client:
        start_time = time.perf_counter()
        with monitor_health(client) as health_seconds, ThreadPoolExecutor(clients) as pool:
            psnr_db, rejection_counts = zip(*pool.map(run_scenario, order), strict=True)
        seconds = time.perf_counter() - start_time
        # A final request waits for abandoned jobs, after which none may be unfinished.
        LoadClient(client, cases[0], 0).request_sync()
        assert not any(get_metric(client, f"boxrt_jobs_{x}") for x in ("queued", "in_progress"))
        failed = get_metric(client, "boxrt_jobs_total", outcome="failed")
    psnr_values = [x for x in psnr_db if x is not None]
    return LoadResult(
        seconds, psnr_values, sum(rejection_counts), failed, resident, max(health_seconds)
    )


@contextmanager
def monitor_health(client: httpx.Client) -> Iterator[list[float]]:
    """Yield a list that receives the duration of each `/health` request made during the block."""
    durations: list[float] = []
    stop = Event()

    def poll_health() -> None:
        while not (durations and stop.wait(_HEALTH_POLL_SECONDS)):
            durations.append(client.get("/health").raise_for_status().elapsed.total_seconds())

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll_health)
        try:
            yield durations
        finally:
            stop.set()
    polling.result()


def get_metric(client: httpx.Client, name: str, **labels: str) -> float:
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return next(x.value for x in samples if (x.name, x.labels) == (name, labels))


@contextmanager
def run_server(*flags: str) -> Iterator[str]:
    """Start `boxrt serve` and yield its URL once it is ready."""
    command = [sys.executable, "-m", "boxrt", "serve", "--port", "0", *flags]
    with TemporaryDirectory() as directory, (log := Path(directory, "log")).open("w") as output:
        process, deadline = subprocess.Popen(command, stderr=output), time.time() + _STARTUP_TIMEOUT
        try:
            while not (ready := re.search(r"Ready.*(http://\S+)\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                assert time.time() < deadline, log.read_text()
                time.sleep(0.1)
            yield ready[1]
        finally:
            process.terminate()
            process.wait()
        assert "Traceback" not in log.read_text(), log.read_text()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--clips", type=int, default=48, help="the number of distinct requests")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, DEFAULT_BATCH_SIZE])
    args = parser.parse_args(argv)

    runtime = boxrt.load("shapes", dtype="float32")
    cases = create_request_cases(runtime, args.clips, args.side, args.frames, args.steps)
    print(f"{runtime}; {args.requests} requests from {args.clients} clients")
    print("batch videos videos/s    min dB  429s  max /health s  resident MiB, by quarter")
    flags = ["--model", "shapes", "--dtype", "float32", "--drain-seconds", "0"]
    flags += "--max-jobs", str(max(1, args.clients * 3 // 4))  # so that some get a 429
    flags += "--upload-timeout-seconds", str(UPLOAD_TIMEOUT_SECONDS)
    errors = []
    for batch_size in args.batch_sizes:
        with run_server(*flags, "--batch-size", str(batch_size)) as url:
            result = run_load_test(url, cases, args.requests, args.clients)
        video_count, memory = len(result.psnr_db), (f"{x:.0f}" for x in result.memory_by_quarter)
        print(
            f"{batch_size:5}  {video_count:5}  {video_count / result.seconds:7.2f}  "
            f"{min(result.psnr_db):8.1f}  {result.rejection_count:4}  "
            f"{result.max_health_seconds:13.2f}  {', '.join(memory)}",
            flush=True,
        )
        errors += result.errors
        if result.max_health_seconds >= MAX_HEALTH_SECONDS:
            errors.append(f"/health took {result.max_health_seconds:.2f} s")
    sys.exit("; ".join(errors) or None)


if __name__ == "__main__":
    main()
