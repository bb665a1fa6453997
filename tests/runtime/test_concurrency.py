"""One runtime with concurrent callers."""

import asyncio
import gc
import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch

import boxrt
from boxrt import Cancelled, GenerationError, InputError, Request
from boxrt.runtime import loading
from fidelity import compute_psnr

BOX = [{0: (0.1, 0.1, 0.4, 0.4), -1: (0.5, 0.5, 0.9, 0.9)}]
TIMEOUT_SECONDS = 60
OVERFLOWING_LATENTS = torch.full((1, 8, 2, 2, 2), 3e38)


def create_request(seed=1, **options):
    defaults = {"num_inference_steps": 3, "num_frames": 2, "width": 16, "height": 16}
    return Request("a red ball", BOX, seed=seed, control="adapter", **defaults | options)


def generate_frames(runtime, *arguments, **options):
    return runtime.generate_batch([create_request(*arguments, **options)])[0].frames


@contextmanager
def block_worker(runtime):
    """Block the worker, so that requests submitted inside are queued together."""
    started, released = Event(), Event()
    blocking_request = create_request(
        num_inference_steps=1, on_step=lambda *_: (started.set(), released.wait(TIMEOUT_SECONDS))
    )
    runtime.submit(blocking_request)
    assert started.wait(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        released.set()


@pytest.fixture
def batch_sizes(shapes, monkeypatch):
    """Records the size of each batch."""
    sizes, prepare = [], shapes._runner.prepare

    def record_prepare(inputs, step_parameters):
        sizes.append(len(inputs["prompt_ids"]))
        return prepare(inputs, step_parameters)

    monkeypatch.setattr(shapes._runner, "prepare", record_prepare)
    return sizes


@pytest.fixture
def step_counts(shapes, monkeypatch):
    """Records the number of U-Net calls in each batch."""
    counts, prepare = [], shapes._runner.prepare

    def record_prepare(inputs, step_parameters):
        denoise = prepare(inputs, step_parameters)
        counts.append(0)
        return lambda *step: counts.append(counts.pop() + 1) or denoise(*step)

    monkeypatch.setattr(shapes._runner, "prepare", record_prepare)
    return counts


def test_compatible_queued_requests_are_batched_in_fifo_order(shapes, batch_sizes):
    overrides = [{"num_inference_steps": 2}, {}, {}, {"num_inference_steps": 2}, {}, {}, {}]
    with block_worker(shapes):
        futures = [
            shapes.submit(create_request(seed, **options)) for seed, options in enumerate(overrides)
        ]
    videos = [future.result(TIMEOUT_SECONDS) for future in futures]
    assert batch_sizes == [1, 2, 4, 1]
    for seed, (video, options) in enumerate(zip(videos, overrides, strict=True)):
        assert compute_psnr(video.frames, generate_frames(shapes, seed, **options)) > 60


def test_blocking_calls_from_several_threads_share_a_batch(shapes, batch_sizes):
    with ThreadPoolExecutor(3) as pool:
        with block_worker(shapes):
            calls = [pool.submit(generate_frames, shapes, seed) for seed in range(3)]
            while len(shapes._batcher._queue) < 3:
                assert not wait(calls, 0.01).done
        assert len({call.result().tobytes() for call in calls}) == 3
    assert batch_sizes == [1, 3]


def test_batch_size_limit_of_each_request_is_respected(shapes, batch_sizes):
    with block_worker(shapes):
        futures = [shapes.submit(create_request(), batch_size=size) for size in (4, 1, 2, 4)]
    wait(futures, TIMEOUT_SECONDS)
    assert batch_sizes == [1, 2, 1, 1]


def test_cancel_callback_error_and_overflow_do_not_affect_the_batch(shapes, batch_sizes):
    cancel = Event()
    with block_worker(shapes):
        cancelled, failing, overflowing, valid = map(
            shapes.submit,
            [
                create_request(cancel=cancel, on_step=lambda *_: cancel.set()),
                create_request(on_step=lambda *_: 1 / 0),
                create_request(latents=OVERFLOWING_LATENTS),
                create_request(7),
            ],
        )
    frames = valid.result(TIMEOUT_SECONDS).frames
    assert batch_sizes == [1, 4]
    assert compute_psnr(frames, generate_frames(shapes, 7)) > 60
    assert str(cancelled.exception()) == "cancelled after 1 of 3 steps"
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert isinstance(overflowing.exception(), GenerationError)


def test_out_of_memory_splits_the_batch_without_repeating_progress(shapes, monkeypatch):
    lcm = {"sampler": "lcm"}  # samples noise at every step
    expected = [generate_frames(shapes, seed, **lcm) for seed in range(3)]
    prepare, steps = shapes._runner.prepare, []

    def prepare_with_memory_limit(inputs, step_parameters):
        denoise = prepare(inputs, step_parameters)

        def step(latents, index):
            if index == 2 and len(latents) > 1:
                raise torch.OutOfMemoryError
            return denoise(latents, index)

        return step

    monkeypatch.setattr(shapes._runner, "prepare", prepare_with_memory_limit)
    requests = [create_request(0, on_step=lambda completed, _: steps.append(completed), **lcm)]
    videos = shapes.generate_batch([*requests, create_request(1, **lcm), create_request(2, **lcm)])
    assert all(map(np.array_equal, (video.frames for video in videos), expected))
    assert steps == [1, 2, 3]


def test_stored_error_references_no_tensor(shapes, monkeypatch):
    references = []

    def fail(inputs, step_parameters):
        activations = torch.zeros(1)
        references.append(weakref.ref(activations))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(shapes._runner, "prepare", fail)
    error = shapes.submit(create_request()).exception(TIMEOUT_SECONDS)
    assert isinstance(error, GenerationError)
    assert references[0]() is None


def test_cancelling_a_future_stops_generation_within_one_step(shapes, step_counts):
    with block_worker(shapes):
        future = shapes.submit(
            create_request(num_inference_steps=50, on_step=lambda *_: future.cancel())
        )
    assert wait([future], TIMEOUT_SECONDS).done
    generate_frames(shapes)
    assert future.cancelled()
    assert step_counts == [1, 1, 3]


def test_queued_request_is_cancelled_before_the_running_batch_ends(shapes):
    cancel, done_flags = Event(), []

    def on_step(completed, total):
        cancel.set()
        done_flags.append(queued.done())

    with block_worker(shapes):
        running = shapes.submit(create_request(on_step=on_step))
        queued = shapes.submit(create_request(num_frames=3, cancel=cancel))
    running.result(TIMEOUT_SECONDS)
    assert done_flags == [False, True, True]
    assert isinstance(queued.exception(), Cancelled)


def test_blocking_call_runs_its_callback_on_the_calling_thread(shapes, step_counts):
    threads = []

    def interrupt(completed, total):
        threads.append(threading.current_thread())
        raise KeyboardInterrupt

    before = generate_frames(shapes)
    with pytest.raises(KeyboardInterrupt):
        generate_frames(shapes, num_inference_steps=500, on_step=interrupt)
    assert threads == [threading.current_thread()]
    assert np.array_equal(generate_frames(shapes), before)
    assert step_counts[1] < 100


def test_blocking_call_on_the_worker_thread_raises_instead_of_deadlocking(shapes):
    future = shapes.submit(create_request(on_step=lambda *_: generate_frames(shapes)))
    with pytest.raises(InputError, match="cannot wait for its own runtime"):
        future.result(TIMEOUT_SECONDS)


def test_worker_uses_the_callers_torch_thread_count(shapes):
    before, thread_counts = torch.get_num_threads(), []
    # One step, because more threads than cores make each step take seconds.
    probe_request = create_request(
        num_inference_steps=1, on_step=lambda *_: thread_counts.append(torch.get_num_threads())
    )
    for count in before, before + 1, before:
        torch.set_num_threads(count)
        shapes.submit(probe_request).result(TIMEOUT_SECONDS)
    assert thread_counts == [before, before + 1, before]


def test_future_is_awaitable_with_asyncio(shapes):
    async def await_frames():
        return (await asyncio.wrap_future(shapes.submit(create_request()))).frames

    assert np.array_equal(asyncio.run(await_frames()), generate_frames(shapes))


def test_dropped_runtime_completes_its_requests_and_stops_its_worker():
    runtime = boxrt.load("shapes", device="cpu")
    future, runner_reference = runtime.submit(create_request()), weakref.ref(runtime._runner)
    thread = runtime._batcher._thread
    del runtime
    assert future.result(TIMEOUT_SECONDS).frames.shape == (2, 16, 16, 3)
    thread.join(TIMEOUT_SECONDS)
    gc.collect()
    assert (thread.is_alive(), runner_reference()) == (False, None)


def test_fresh_process_loads_concurrently_matches_a_used_runtime_and_exits_cleanly(shapes):
    earlier = generate_frames(shapes)
    copy, cancel = earlier.copy(), Event()
    with pytest.raises(Cancelled):
        generate_frames(shapes, 2, cancel=cancel, on_step=lambda *_: cancel.set())
    with pytest.raises(GenerationError):
        generate_frames(shapes, latents=OVERFLOWING_LATENTS)
    video = shapes.generate("a ball", **create_request().options)
    assert not np.array_equal(generate_frames(shapes, 2), copy)
    assert np.array_equal(earlier, copy)

    command = [sys.executable, Path(__file__).with_name("run_host_program.py")]
    fresh = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (fresh.returncode, fresh.stderr) == (0, "")
    assert fresh.stdout.splitlines() == [
        hashlib.sha256(video.frames.tobytes()).hexdigest(),
        "exit_during_generation 0",
        f"terminate_after_generation {-signal.SIGTERM}",
        "model released",
        "exit handler started",
        "2 frames",
        "workers: 0",
        "exit_while_a_worker_releases_its_model 0",
    ]


@pytest.mark.filterwarnings("ignore:.*is multi-threaded")
def test_forked_child_runs_only_its_own_requests(shapes, tmp_path):
    def log_step(*_):
        with (tmp_path / "log").open("a") as log:
            print(os.getpid(), file=log)

    def run_child():
        signal.alarm(TIMEOUT_SECONDS)
        with loading._cache_lock.get():
            np.save(tmp_path / "frames", generate_frames(shapes))
        with pytest.raises(GenerationError, match="before the fork"):
            queued.result()

    with block_worker(shapes):
        queued = shapes.submit(create_request(on_step=log_step))
        with shapes._preprocessor_lock.get(), loading._cache_lock.get():
            child = multiprocessing.get_context("fork").Process(target=run_child)
            child.start()
    child.join()
    assert child.exitcode == 0
    assert np.array_equal(np.load(tmp_path / "frames.npy"), queued.result(TIMEOUT_SECONDS).frames)
    assert (tmp_path / "log").read_text().split() == [str(os.getpid())] * 3


@pytest.mark.parametrize("batch_size", [1, 4])
def test_failed_requests_do_not_discard_the_other_videos(shapes, batch_size):
    cancel = Event()
    requests = [
        create_request(0),
        create_request(on_step=lambda *_: 1 / 0),
        create_request(latents=OVERFLOWING_LATENTS),
        create_request(cancel=cancel, on_step=lambda *_: cancel.set()),
        create_request(4),
    ]
    with pytest.raises(ZeroDivisionError, match=r"requests\[2\] raised GenerationError") as raised:
        shapes.generate_batch(requests, batch_size=batch_size)
    videos = raised.value.videos
    assert videos[1:4] == [None] * 3
    for seed in 0, 4:
        assert compute_psnr(videos[seed].frames, generate_frames(shapes, seed)) > 60


def test_interrupt_keeps_the_finished_videos(shapes):
    def interrupt(*_):
        raise KeyboardInterrupt

    requests = [create_request(7), create_request(on_step=interrupt, num_inference_steps=500)]
    with pytest.raises(KeyboardInterrupt) as raised:
        shapes.generate_batch(requests)
    assert [video and video.seed for video in raised.value.videos] == [7, None]


def test_warm_up_covers_each_control_method_and_batch_size(shapes, batch_sizes, monkeypatch):
    shapes.warm_up(width=16, height=16, num_frames=1)
    assert batch_sizes == [1]
    monkeypatch.setattr(shapes, "backend", "triton")
    shapes.warm_up(width=16, height=16, num_frames=1, batch_size=2)
    assert batch_sizes[1:] == [2, 1] * 3
