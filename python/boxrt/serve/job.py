"""A job, as clients see it."""

import secrets
import time
from typing import Literal, Self

from pydantic import BaseModel

from boxrt.scene.values import Box
from boxrt.serve.events import AcceptedEvent
from boxrt.serve.schemas import OutputFormat, VideoRequest

JobStatus = Literal["queued", "in_progress", "completed", "failed"]


class ErrorDetail(BaseModel):
    code: str
    message: str


class Job(BaseModel):
    id: str
    object: Literal["video"] = "video"
    status: JobStatus = "queued"
    progress: int = 0
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    error: ErrorDetail | None = None
    model: str
    prompt: str
    size: str
    seconds: str
    num_frames: int
    fps: float
    seed: str  # a JavaScript number would round it
    control: str | None
    crop: Box
    iou: tuple[float, ...] | None = None
    output_format: OutputFormat

    @classmethod
    def new(cls, model: str, video_request: VideoRequest, accepted: AcceptedEvent) -> Self:
        settings = accepted.settings
        return cls(
            id=f"video_{time.time_ns():016x}{secrets.token_hex(12)}",  # so that ids sort by age
            created_at=int(time.time()),
            model=model,
            prompt=video_request.prompt,
            size=f"{settings.width}x{settings.height}",
            seconds=f"{settings.num_frames / settings.fps:g}",
            num_frames=settings.num_frames,
            fps=settings.fps,
            seed=str(accepted.seed),
            control=accepted.control,
            crop=accepted.crop,
            output_format=video_request.output_format,
        )


class JobPage(BaseModel):
    object: Literal["list"] = "list"
    data: list[Job]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def first(cls, limit: int, jobs: list[Job]) -> Self:
        data = jobs[:limit]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=data, first_id=first, last_id=last, has_more=len(jobs) > limit)
