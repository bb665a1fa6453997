"""The future of a queued request, with its progress and cancellation."""

import os
import traceback
from concurrent.futures import Future
from threading import Event

import torch

from boxrt.errors import Cancelled, GenerationError
from boxrt.options import StepCallback
from boxrt.request import Video
from boxrt.runtime.prepared_request import PreparedRequest


class GenerationFuture(Future[Video]):
    """It stays pending until it completes, so `cancel` also stops a request that is running.

    Only the batcher's thread calls `report_progress`, `poll_active` and `complete`.
    """

    def __init__(
        self,
        request: PreparedRequest,
        batch_size: int,
        on_step: StepCallback | None,
        cancel: Event | None,
    ) -> None:
        super().__init__()
        self.request, self.batch_size = request, batch_size
        self.is_observed = on_step is not None or cancel is not None
        self.cpu_threads = torch.get_num_threads()  # a thread-local setting
        self._on_step, self._cancel_event = on_step, cancel
        self._completed_steps, self._is_complete = 0, False
        self._pid = os.getpid()

    def result(self, timeout: float | None = None) -> Video:
        self._require_completable()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._require_completable()
        return super().exception(timeout)

    def get_video(self) -> Video | None:
        """Return the result, without waiting, if the request has succeeded."""
        has_succeeded = self.done() and not self.cancelled() and self.exception() is None
        return self.result() if has_succeeded else None

    def report_progress(self, completed_steps: int) -> None:
        """No step is reported twice, even if the request is retried after its batch failed."""
        if completed_steps > self._completed_steps and not (self.done() or self._is_inherited):
            self._completed_steps = completed_steps
            try:
                if self._on_step:
                    self._on_step(completed_steps, self.request.step_count)
            except BaseException as error:
                self.complete(error)

    def poll_active(self) -> bool:
        """Complete the future if it was cancelled, and return whether it is still incomplete."""
        if self._is_inherited:  # a callback forked, and returned to the worker's loop in the child
            return False
        if self.cancelled() or (self._cancel_event is not None and self._cancel_event.is_set()):
            self.complete(create_cancelled_error(self._completed_steps, self.request))
        return not self._is_complete

    def complete(self, outcome: Video | BaseException) -> None:
        """Calls after the first have no effect."""
        was_complete, self._is_complete = self._is_complete, True
        if was_complete or not self.set_running_or_notify_cancel():
            return
        if isinstance(outcome, Video):
            self.set_result(outcome)
        else:
            self.set_exception(outcome)

    @property
    def _is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def _require_completable(self) -> None:
        if self._is_inherited and not self.done():
            raise GenerationError(
                f"this request runs in process {self._pid}, which submitted it before the fork; "
                "wait for it there, or submit it again"
            )


def create_cancelled_error(completed_steps: int, request: PreparedRequest) -> Cancelled:
    return Cancelled(f"cancelled after {completed_steps} of {request.step_count} steps")


def clear_traceback_frames(error: BaseException) -> BaseException:
    """Release the tracebacks' local variables, which may hold GPU memory."""
    current: BaseException | None = error
    while current is not None:
        traceback.clear_frames(current.__traceback__)
        current = current.__context__
    return error
