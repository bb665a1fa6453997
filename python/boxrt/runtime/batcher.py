"""A runtime's worker thread, which runs the queued requests in batches."""

import atexit
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import cache
from threading import Condition, Thread, current_thread, main_thread

from boxrt.runtime.future import GenerationFuture, clear_traceback_frames
from boxrt.runtime.process_local import ProcessLocal
from boxrt.runtime.request_queue import RequestQueue

# Completes a batch's futures. It calls its second argument between steps.
type RunBatch = Callable[[Sequence[GenerationFuture], Callable[[], None]], None]

# An `Event` has no callback, so queued requests are polled for cancellation, this many per step.
_MAX_POLLS_PER_STEP = 128

# A worker that drops the last reference to its runtime cannot join itself, and goes on freeing
# tensors. It must still be joined before the interpreter finalizes, or the process can abort.
_workers: ProcessLocal[dict[Thread, Batcher]] = ProcessLocal(dict)


class Batcher:
    """Runs the oldest request next, batched with the requests that are compatible with it.

    There is no batching delay: a batch is formed from the requests already queued.
    """

    def __init__(self) -> None:
        self._condition = Condition()
        self._queue = RequestQueue()
        # The callback is stored per future, so that an idle thread does not keep a model alive.
        self._callbacks: dict[GenerationFuture, RunBatch] = {}
        self._running: Sequence[GenerationFuture] = ()
        self._thread: Thread | None = None
        self._closed = False

    @property
    def is_worker_thread(self) -> bool:
        return current_thread() is self._thread

    def add(self, futures: Sequence[GenerationFuture], run: RunBatch) -> None:
        with self._condition:
            # Not alive after `close`, if an exit handler still generates.
            if self._thread is None or not self._thread.is_alive():
                self._closed = False
                self._thread = Thread(target=self._run_worker, name="boxrt", daemon=True)
                self._thread.start()
                _track_worker(self._thread, self)
            for future in futures:
                self._callbacks[future] = run
                self._queue.add(future)
            self._condition.notify_all()
        if _is_in_exit_handler():  # `_close_workers` may have run already
            wait(futures)
            self.close()

    def close(self) -> None:
        """Cancel all requests and join the thread: a process that exits during a step aborts."""
        with self._condition:
            self._closed, futures = True, [*self._callbacks, *self._running]
            self._condition.notify_all()
        for future in futures:
            future.cancel()
        if self._thread is not None and not self.is_worker_thread:
            self._thread.join()

    def _run_worker(self) -> None:
        while self._run_next_batch():
            pass

    def _run_next_batch(self) -> bool:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._closed)
            if not self._queue:
                return False
            self._running = batch = self._queue.pop_batch()
            run, *_ = (self._callbacks.pop(future) for future in batch)
        self._run_with_bisection(batch, run)
        self._running = ()
        return True

    def _run_with_bisection(self, futures: Sequence[GenerationFuture], run: RunBatch) -> None:
        """Retries each half of a failed batch, so that only failing requests get the error."""
        if not (batch := [future for future in futures if future.poll_active()]):
            return
        try:
            run(batch, self._drop_cancelled)
            return
        except BaseException as error:
            if len(batch) == 1:
                batch[0].complete(clear_traceback_frames(error))
                return
        # Outside the except block, where the error no longer holds the failed batch's memory.
        for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
            self._run_with_bisection(half, run)

    def _drop_cancelled(self) -> None:
        with self._condition:
            queued = self._queue.select_for_polling(_MAX_POLLS_PER_STEP)
        for future in queued:
            if not future.poll_active():  # this runs callbacks, so it must not hold the lock
                with self._condition:
                    self._queue.remove(future)
                    del self._callbacks[future]


def _track_worker(thread: Thread, batcher: Batcher) -> None:
    workers = _workers.get()
    for other in list(workers):
        if not other.is_alive():
            workers.pop(other, None)
    workers[thread] = batcher
    _register_exit_handler()


@cache
def _register_exit_handler() -> None:
    """Not at import: it must run before the handler of `weakref.finalize`, so is registered after.

    That handler fails if a worker finalizes a runtime concurrently.
    """
    atexit.register(_close_workers)


def _close_workers() -> None:
    for batcher in list(_workers.get().values()):
        batcher.close()


def _is_in_exit_handler() -> bool:
    return current_thread() is main_thread() and not main_thread().is_alive()
