"""The job manager alone, with a worker that runs no model."""

import asyncio
import sys
from contextlib import asynccontextmanager
from unittest.mock import Mock

from boxrt.errors import GenerationError
from boxrt.generation_config import GenerationConfig
from boxrt.serve import job_manager
from boxrt.serve.events import AcceptedEvent, CompletedEvent
from boxrt.serve.schemas import VideoRequest
from boxrt.serve.settings import Settings
from support.clients import TIMEOUT_SECONDS

OWNER = "owner"


class FakeWorker:
    """The prompt selects whether a job completes, fails or waits."""

    async def get_model_info(self):
        return Mock(id="fake")

    async def render(self, video_request):
        yield AcceptedEvent(GenerationConfig(), 0, None, None, (0, 0, 1, 1))
        if video_request.prompt == "fail":
            raise GenerationError("it failed")
        if video_request.prompt == "wait":
            await asyncio.Event().wait()
        yield CompletedEvent(b"video", 0, None)


@asynccontextmanager
async def open_job_manager(**overrides):
    jobs = job_manager.JobManager(Settings(**overrides))
    await jobs.open(FakeWorker())
    try:
        yield jobs
    finally:
        await jobs.close()


async def count_executed_lines(queue_length):
    line_count = 0

    def trace(frame, event, _):
        nonlocal line_count
        line_count += event == "line"
        return trace if frame.f_code.co_filename == job_manager.__file__ else None

    async with open_job_manager(max_jobs=queue_length + 1) as jobs:
        for _ in range(queue_length):
            await jobs.submit(OWNER, VideoRequest(prompt="wait"))
        await asyncio.sleep(0)
        previous_trace = sys.gettrace()
        sys.settrace(trace)
        try:
            job = await jobs.submit(OWNER, VideoRequest(prompt="wait"))
            await jobs.get_job(OWNER, job.id)
            await jobs.list_jobs(OWNER, job.id, 5, "desc")
            await jobs.export_metrics()
            await jobs.delete(OWNER, job.id)
        finally:
            sys.settrace(previous_trace)
    return line_count


def test_work_per_request_does_not_depend_on_queue_length():
    assert asyncio.run(count_executed_lines(10)) == asyncio.run(count_executed_lines(200)) > 0


def test_drain_waits_for_the_last_byte_but_not_for_a_reported_failure():
    async def check_drain():
        async with open_job_manager(drain_seconds=10 * TIMEOUT_SECONDS) as jobs:
            failed = await jobs.submit(OWNER, VideoRequest(prompt="fail"))
            completed = await jobs.submit(OWNER, VideoRequest(prompt="complete"))
            for job in failed, completed:
                while (await jobs.get_job(OWNER, job.id)).completed_at is None:
                    await asyncio.sleep(0.01)
            await jobs.read_content(OWNER, completed.id, slice(2))
            drain = asyncio.create_task(jobs.drain())
            await asyncio.sleep(0)
            assert not drain.done()
            await jobs.read_content(OWNER, completed.id, slice(2, None))
            await asyncio.wait_for(drain, TIMEOUT_SECONDS)

    asyncio.run(check_drain())
