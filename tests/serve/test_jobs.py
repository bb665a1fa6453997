"""The job lifecycle: queueing, cancellation, failure, expiry and draining."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import httpx2 as httpx
import pytest
import torch

from load import get_metric
from support.clients import (
    FAST_OPTIONS,
    SLOW_OPTIONS,
    TIMEOUT_SECONDS,
    create_client,
    get_error_message,
    submit_job,
    wait_for_job,
    wait_for_status,
    wait_until,
)

# `boxrt serve`, except that encoding a GIF creates a file and then never returns.
SERVE_WITH_BLOCKED_ENCODER = """
from threading import Event
from boxrt.cli import main
from boxrt.request import Video

def save_or_block(video, path, save=Video.save):
    if path.suffix == ".gif":
        path.touch()
        Event().wait()
    return save(video, path)

Video.save = save_or_block
main()
"""


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture
def gate(shapes, monkeypatch):
    """An event that blocks every batch until it is set."""
    gate, prepare = Event(), shapes._runner.prepare
    monkeypatch.setattr(
        shapes._runner, "prepare", lambda *x: gate.wait(TIMEOUT_SECONDS) and prepare(*x)
    )
    yield gate
    gate.set()


def test_full_queue_returns_retry_after_and_cancel_frees_a_slot(start_server):
    with create_client(start_server(max_jobs=2).url) as client:
        running = submit_job(client, SLOW_OPTIONS)
        wait_for_status(client, running, "in_progress")
        queued = submit_job(client)
        rejected = client.post("/v1/videos", data=FAST_OPTIONS)
        assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
        assert client.get(f"/v1/videos/{queued}/content").status_code == 409
        assert [get_metric(client, f"boxrt_jobs_{x}") for x in ("queued", "in_progress")] == [1, 1]

        assert client.delete(f"/v1/videos/{running}").json()["deleted"]
        assert client.get(f"/v1/videos/{running}").status_code == 404
        assert wait_for_job(client, submit_job(client))["status"] == "completed"
        assert wait_for_job(client, queued)["status"] == "completed"
        counts = {"completed": 2, "cancelled": 1, "queue_full": 1, "failed": 0}
        assert {x: get_metric(client, "boxrt_jobs_total", outcome=x) for x in counts} == counts
        assert get_metric(client, "boxrt_job_seconds_count") == 2


def test_client_disconnect_cancels_its_synchronous_job(client, shapes, gate, monkeypatch):
    futures, submit = [], shapes.submit

    def record_future(*arguments, **keywords):
        futures.append(future := submit(*arguments, **keywords))
        return future

    monkeypatch.setattr(shapes, "submit", record_future)
    with pytest.raises(httpx.ReadTimeout):
        client.post("/v1/videos/sync", data=FAST_OPTIONS, timeout=0.5)
    wait_until(lambda: get_metric(client, "boxrt_jobs_total", outcome="cancelled"))
    wait_until(lambda: futures[0].cancelled())
    gate.set()
    assert wait_for_job(client, submit_job(client))["status"] == "completed"


@pytest.mark.parametrize(
    ("error", "code", "message", "health"),
    [
        (torch.OutOfMemoryError(), "generation_failed", "ran out of memory", 200),
        (KeyError("/a/private/path"), "server_error", "the server's log has the cause", 200),
        (torch.AcceleratorError(), "server_error", "the server's log has the cause", 503),
    ],
)
def test_failure_affects_only_its_own_job(
    client, shapes, monkeypatch, error, code, message, health
):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(shapes._runner, "prepare", fail)
        job = wait_for_job(client, submit_job(client))
        synchronous = client.post("/v1/videos/sync", data=FAST_OPTIONS)
    assert (job["status"], job["error"]["code"]) == ("failed", code)
    assert message in job["error"]["message"]
    assert (synchronous.status_code, message in synchronous.text) == (500, True)
    assert client.get("/health").status_code == health
    assert wait_for_job(client, submit_job(client))["status"] == "completed"


def test_stalled_model_fails_jobs_and_health_checks_until_it_recovers(start_server, gate):
    with create_client(start_server(stall_seconds=1).url) as client:
        assert (
            "no step in 1 seconds" in wait_for_job(client, submit_job(client))["error"]["message"]
        )
        assert client.get("/health").status_code == 503
        gate.set()
        wait_until(lambda: wait_for_job(client, submit_job(client))["status"] == "completed")
        assert client.get("/health").status_code == 200


def test_expired_result_is_deleted(start_server, temporary_directory):
    with create_client(start_server(keep_seconds=1).url) as client:
        job = wait_for_job(client, submit_job(client))
        assert len(list(temporary_directory.glob("*/*"))) == 1
        wait_until(lambda: client.get(f"/v1/videos/{job['id']}/content").status_code == 404)
    assert list(temporary_directory.glob("*/*")) == []


def test_deleted_results_directory_is_replaced(client, temporary_directory):
    job = wait_for_job(client, submit_job(client))
    [directory] = temporary_directory.glob("boxrt-results-*")
    shutil.rmtree(directory)
    assert client.post("/v1/videos/sync", data=FAST_OPTIONS).status_code == 200
    assert "removed" in get_error_message(client.get(f"/v1/videos/{job['id']}/content"), 404)
    assert client.get("/v1/videos").json()["data"] == []


def test_probes_fail_while_results_cannot_be_stored(client, temporary_directory):
    temporary_directory.rmdir()
    for path in "/health", "/ready":
        assert "results cannot be stored" in get_error_message(client.get(path), 503)
    temporary_directory.mkdir()
    assert client.get("/health").status_code == 200


def test_health_fails_on_a_disk_that_accepts_only_empty_files(client, monkeypatch):
    with Path("/dev/full").open("wb") as file:
        monkeypatch.setattr("boxrt.serve.results.TemporaryFile", lambda **_: file)
        assert "No space left on device" in get_error_message(client.get("/health"), 503)


def test_drain_times_out_on_a_result_that_is_never_downloaded(start_server, gate):
    server = start_server(drain_seconds=0.2)
    with create_client(server.url) as client, ThreadPoolExecutor() as pool:
        job_id, drained = submit_job(client), pool.submit(server.drain)
        wait_until(lambda: client.get("/ready").status_code == 503)
        assert not drained.done()
        gate.set()
        drained.result(TIMEOUT_SECONDS)
        assert client.get(f"/v1/videos/{job_id}").json()["status"] == "completed"


def test_sigterm_drains_accepted_jobs_but_not_abandoned_work(tmp_path):
    flags = "--model", "shapes", "--port", "0", "--warm", "32x32x2", "--drain-seconds", "600"
    command = [sys.executable, "-c", SERVE_WITH_BLOCKED_ENCODER, "serve", *flags]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with create_client(url) as client:
                assert [client.get(path).status_code for path in ("/health", "/ready")] == [
                    200,
                    503,
                ]
                assert client.post("/v1/videos", data=FAST_OPTIONS).headers["retry-after"]
                wait_until(lambda: client.get("/ready").status_code == 200)

                blocked_id = submit_job(client, FAST_OPTIONS | {"output_format": "gif"})
                wait_until(lambda: list(tmp_path.glob("*/video.gif")))
                client.delete(f"/v1/videos/{blocked_id}").raise_for_status()

                job_ids = [
                    submit_job(client, FAST_OPTIONS | {"num_inference_steps": 20}) for _ in range(3)
                ]
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: client.get("/ready").status_code == 503)
                process.send_signal(signal.SIGTERM)
                assert "shutting down" in client.post("/v1/videos", data=FAST_OPTIONS).text
                for job_id in job_ids:
                    assert wait_for_job(client, job_id)["status"] == "completed"
                    assert client.get(f"/v1/videos/{job_id}/content").status_code == 200
            assert process.wait(TIMEOUT_SECONDS) == 0
            assert "Traceback" not in process.stderr.read()
            assert list(tmp_path.glob("boxrt-*")) == []
        finally:
            process.kill()
