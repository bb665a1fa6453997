"""The routes under /v1."""

import asyncio
from collections.abc import Coroutine
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from boxrt.serve.auth import Authenticator, Owner
from boxrt.serve.body import build_openapi_body, read_body, run_cpu_bound
from boxrt.serve.boxes import Boxes, SceneFile, Schedule, ScheduleRequest
from boxrt.serve.download import create_video_response, parse_range
from boxrt.serve.events import ModelInfo
from boxrt.serve.job import Job, JobPage
from boxrt.serve.job_manager import JobManager
from boxrt.serve.schemas import VideoRequest
from boxrt.serve.settings import Settings

_POLL_MS = "100"  # the openai client would wait a second, which is longer than some videos take


def create_video_routes(
    jobs: JobManager, settings: Settings, authenticator: Authenticator
) -> APIRouter:
    routes, authenticated = APIRouter(prefix="/v1/videos"), Depends(authenticator)

    @routes.post("", openapi_extra=build_openapi_body(VideoRequest))
    async def create(owner: Annotated[Owner, authenticated], request: Request) -> Job:
        return await jobs.submit(owner, await read_body(request, VideoRequest, settings))

    @routes.post("/sync", openapi_extra=build_openapi_body(VideoRequest))
    async def create_and_download(
        owner: Annotated[Owner, authenticated], request: Request
    ) -> Response:
        video_request = await read_body(request, VideoRequest, settings)
        return create_video_response(
            *await _cancel_on_disconnect(request, jobs.submit_and_collect(owner, video_request))
        )

    @routes.get("")
    async def list_jobs(
        owner: Annotated[Owner, authenticated],
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> JobPage:
        return await jobs.list_jobs(owner, after, limit, order)

    @routes.get("/{job_id}")
    async def poll(owner: Annotated[Owner, authenticated], job_id: str, response: Response) -> Job:
        response.headers["openai-poll-after-ms"] = _POLL_MS
        return await jobs.get_job(owner, job_id)

    @routes.delete("/{job_id}")
    async def delete(owner: Annotated[Owner, authenticated], job_id: str) -> dict[str, object]:
        await jobs.delete(owner, job_id)
        return {"id": job_id, "object": "video.deleted", "deleted": True}

    @routes.get("/{job_id}/content")
    async def download(
        owner: Annotated[Owner, authenticated],
        job_id: str,
        variant: Literal["video"] = "video",
        range_header: Annotated[str, Header(alias="Range")] = "",
    ) -> Response:
        byte_range = parse_range(range_header)
        job, content = await jobs.read_content(owner, job_id, byte_range or slice(None))
        return create_video_response(job, content, is_partial=byte_range is not None)

    @routes.get("/{job_id}/boxes")
    async def get_boxes(owner: Annotated[Owner, authenticated], job_id: str) -> Boxes:
        job, schedule = await jobs.get_boxes(owner, job_id)
        if schedule is None:
            return Boxes(colors=[], frames=[[]] * job.num_frames)
        return await run_cpu_bound(lambda: Boxes.from_schedule(schedule))

    return routes


def create_editor_api_routes(jobs: JobManager, settings: Settings) -> APIRouter:
    """The routes that the editor calls before generation. None runs the model."""
    routes = APIRouter(prefix="/v1")

    @routes.get("/models")
    async def list_models() -> dict[str, object]:
        return {"object": "list", "data": [await jobs.get_model_info()]}

    @routes.get("/models/{model_id:path}")  # a Hub id contains a slash
    async def get_model(model_id: str) -> ModelInfo:
        if (model := await jobs.get_model_info()).id != model_id:
            raise HTTPException(404, f"there is no such model; this server runs {model.id!r}")
        return model

    @routes.post("/scenes", openapi_extra=build_openapi_body(SceneFile))
    async def check_scene(request: Request) -> Response:
        file = await read_body(request, SceneFile, settings)
        text = await run_cpu_bound(lambda: file.read().to_json())
        return Response(text, media_type="application/json")

    @routes.post("/schedules", openapi_extra=build_openapi_body(ScheduleRequest))
    async def schedule(request: Request) -> Schedule:
        schedule_request = await read_body(request, ScheduleRequest, settings)
        model = await jobs.get_model_info()
        return await run_cpu_bound(lambda: schedule_request.schedule(model))

    return routes


async def _cancel_on_disconnect[Result](
    request: Request, coroutine: Coroutine[None, None, Result]
) -> Result:
    """After the body has been read, the only message left to receive is a disconnect."""
    task, disconnect = asyncio.create_task(coroutine), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
