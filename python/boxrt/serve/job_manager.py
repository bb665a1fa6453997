"""The job manager: a bounded queue, each job's state, and results until they expire."""

import asyncio
import logging
import math
import time
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from starlette.exceptions import HTTPException

from boxrt.errors import BoxrtError, InputError
from boxrt.scene import BoxSchedule
from boxrt.serve.auth import Owner
from boxrt.serve.events import (
    AcceptedEvent,
    CompletedEvent,
    JobEvent,
    ModelInfo,
    ProgressEvent,
    Worker,
)
from boxrt.serve.job import ErrorDetail, Job, JobPage, JobStatus
from boxrt.serve.metrics import Metrics
from boxrt.serve.results import Content, ResultStore
from boxrt.serve.schemas import VideoRequest
from boxrt.serve.settings import Settings

_log = logging.getLogger("boxrt.serve")
_DRAIN_POLL_SECONDS = 0.05


def create_unavailable_error(message: str) -> HTTPException:
    return HTTPException(503, message, {"Retry-After": "5"})


@dataclass
class _Entry:
    owner: Owner
    job: Job
    boxes: BoxSchedule | None
    task: asyncio.Task[None] = field(init=False)  # which lives until the job expires
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    ended_at: float = math.inf
    collected: bool = False  # whether the client has received the video or the error


class JobManager:
    """All of it runs on one event loop. Each method may be called from another process.

    No request scans the jobs, so its cost does not depend on their number.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._results = ResultStore()
        self._entries: dict[str, _Entry] = {}
        self._sorted_ids: defaultdict[Owner, list[str]] = defaultdict(list)
        self._status_counts: Counter[str] = Counter()
        self._metrics = Metrics(lambda status: self._status_counts[status])
        self._model: tuple[Worker, ModelInfo] | None = None
        self._unfinished = 0  # includes jobs that are still being validated
        self._draining = False
        self._batch_seconds = 1.0  # the latest batch's duration, for Retry-After

    async def open(self, worker: Worker) -> None:
        self._model = worker, await worker.get_model_info()

    async def get_model_info(self) -> ModelInfo:
        return self._require_model()[1]

    async def check_service(self) -> None:
        """Raise `GenerationError` if a job could not be generated or stored."""
        await self._results.check_health()
        if self._model:
            await self._model[0].check_health()

    async def check_ready(self) -> None:
        self._require_accepting()
        await self.check_service()

    async def export_metrics(self) -> bytes:
        return self._metrics.text()

    async def submit(self, owner: Owner, video_request: VideoRequest) -> Job:
        """Returns once the worker has validated the request."""
        worker, model_info = self._require_accepting()
        if self._unfinished >= self._settings.max_jobs:
            self._metrics.count("queue_full")
            message = f"the queue is full (its limit is {self._settings.max_jobs}); try again soon"
            raise HTTPException(429, message, {"Retry-After": str(math.ceil(self._batch_seconds))})
        self._unfinished += 1
        events = worker.render(video_request)
        try:
            accepted = await anext(events)
        except BaseException as error:
            self._unfinished -= 1
            if isinstance(error, InputError):
                self._metrics.count("invalid")
            raise
        assert isinstance(accepted, AcceptedEvent)
        job = Job.new(model_info.id, video_request, accepted)
        entry = self._entries[job.id] = _Entry(owner, job, accepted.boxes)
        insort(self._sorted_ids[owner], job.id)
        self._status_counts[job.status] += 1
        entry.task = asyncio.create_task(self._run_job(entry, events))
        entry.task.add_done_callback(lambda _: self._remove(entry))
        return job.model_copy()

    async def submit_and_collect(
        self, owner: Owner, video_request: VideoRequest
    ) -> tuple[Job, Content]:
        """Nothing is kept, and cancelling this call cancels the job."""
        entry = self._entries[(await self.submit(owner, video_request)).id]
        try:
            await entry.ended.wait()
            if entry.job.error:
                raise HTTPException(500, entry.job.error.message)
            return await self.read_content(owner, entry.job.id, slice(None))
        finally:
            entry.task.cancel()

    async def get_job(self, owner: Owner, job_id: str) -> Job:
        entry = self._find(owner, job_id)
        entry.collected |= entry.job.status == "failed"
        return entry.job

    async def list_jobs(
        self, owner: Owner, after: str | None, limit: int, order: Literal["asc", "desc"]
    ) -> JobPage:
        """Compares ids, because the job named by `after` may have expired."""
        ids = self._sorted_ids[owner]
        if order == "asc":
            indices = range(bisect_right(ids, after) if after else 0, len(ids))
        else:
            indices = range(bisect_left(ids, after) if after else len(ids))[::-1]
        return JobPage.first(limit, [self._entries[ids[x]].job for x in indices[: limit + 1]])

    async def read_content(
        self, owner: Owner, job_id: str, byte_range: slice
    ) -> tuple[Job, Content]:
        entry = self._find(owner, job_id)
        if entry.job.status != "completed":
            raise HTTPException(409, f"there is no video: the job's status is {entry.job.status}")
        try:
            content = await self._results.read(job_id, byte_range)
        except FileNotFoundError:
            entry.task.cancel()
            raise HTTPException(404, "the video was removed from the server's disk") from None
        entry.collected |= content.offset < content.end == content.total_size
        return entry.job, content

    async def get_boxes(self, owner: Owner, job_id: str) -> tuple[Job, BoxSchedule | None]:
        entry = self._find(owner, job_id)
        return entry.job, entry.boxes

    async def delete(self, owner: Owner, job_id: str) -> None:
        await _cancel_and_wait([self._find(owner, job_id).task])

    async def drain(self) -> None:
        """Reject new jobs, finish the accepted ones, and allow time to download their results."""
        self._draining = True

        def is_awaiting_download(entry: _Entry) -> bool:
            recent = time.monotonic() < entry.ended_at + self._settings.drain_seconds
            return recent and not entry.collected

        while self._unfinished or any(map(is_awaiting_download, self._entries.values())):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        self._draining = True
        self._results.close()
        while self._entries:
            await _cancel_and_wait([entry.task for entry in self._entries.values()])

    def _require_model(self) -> tuple[Worker, ModelInfo]:
        if self._model is None:
            raise create_unavailable_error("the model is still loading")
        return self._model

    def _require_accepting(self) -> tuple[Worker, ModelInfo]:
        if self._draining:
            raise create_unavailable_error("the server is shutting down")
        return self._require_model()

    def _find(self, owner: Owner, job_id: str) -> _Entry:
        """Another owner's job is indistinguishable from one that does not exist."""
        if (entry := self._entries.get(job_id)) is None or entry.owner != owner:
            raise HTTPException(404, "there is no such job; it may have expired or been deleted")
        return entry

    async def _run_job(self, entry: _Entry, events: AsyncGenerator[JobEvent]) -> None:
        job = entry.job
        try:
            await self._consume_events(entry, events)
        except BoxrtError as error:
            _log.warning("%s failed: %s", job.id, error)
            self._complete(entry, ErrorDetail(code="generation_failed", message=str(error)))
        except Exception:
            _log.exception("%s failed", job.id)
            self._complete(
                entry, ErrorDetail(code="server_error", message="the server's log has the cause")
            )
        else:
            self._complete(entry, None)
        await asyncio.sleep(self._settings.keep_seconds)

    async def _consume_events(self, entry: _Entry, events: AsyncGenerator[JobEvent]) -> None:
        job, accepted_at = entry.job, time.monotonic()
        started_at = accepted_at
        async with aclosing(events):
            async for event in events:
                if job.status == "queued":
                    self._set_status(job, "in_progress")
                    started_at = time.monotonic()
                    self._metrics.waits.observe(started_at - accepted_at)
                if isinstance(event, ProgressEvent):  # 100 is for a video that can be downloaded
                    job.progress = max(job.progress, int(99 * event.fraction))
                elif isinstance(event, CompletedEvent):
                    await self._results.write(job.id, event.content)
                    job.seed, job.iou = str(event.seed), event.iou
        now = time.monotonic()
        self._batch_seconds = max(1, now - started_at)
        self._metrics.latencies.observe(now - accepted_at)
        _log.info(
            "%s: %s frames of %s in %.1f s", job.id, job.num_frames, job.size, now - accepted_at
        )

    def _complete(self, entry: _Entry, error_detail: ErrorDetail | None) -> None:
        job, now = entry.job, time.time()
        status: Literal["completed", "failed"] = "failed" if error_detail else "completed"
        self._set_status(job, status)
        job.error, job.progress = error_detail, job.progress if error_detail else 100
        job.completed_at, job.expires_at = int(now), int(now + self._settings.keep_seconds)
        entry.ended_at = time.monotonic()
        entry.ended.set()
        self._unfinished -= 1
        self._metrics.count(status)

    def _set_status(self, job: Job, status: JobStatus) -> None:
        self._status_counts[job.status] -= 1
        self._status_counts[status] += 1
        job.status = status

    def _remove(self, entry: _Entry) -> None:
        if not entry.ended.is_set():
            entry.ended.set()
            self._unfinished -= 1
            self._metrics.count("cancelled")
        job, ids = entry.job, self._sorted_ids[entry.owner]
        del self._entries[job.id], ids[bisect_left(ids, job.id)]
        self._status_counts[job.status] -= 1
        self._results.remove(job.id)


async def _cancel_and_wait(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
