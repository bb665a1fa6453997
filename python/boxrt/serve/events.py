"""The worker's protocol and the events that it sends to the job manager. All can be pickled."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import BaseModel, Field

from boxrt.generation_config import GenerationConfig
from boxrt.scene import BoxSchedule
from boxrt.scene.values import Box
from boxrt.serve.schemas import VideoRequest


class ModelInfo(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "boxrt"
    defaults: GenerationConfig
    size_step: int
    adapter: str | None
    max_tracks: int
    uses_soft_boxes: bool = Field(exclude=True)


@dataclass(frozen=True)
class AcceptedEvent:
    settings: GenerationConfig
    seed: int
    control: str | None
    boxes: BoxSchedule | None
    crop: Box


@dataclass(frozen=True)
class ProgressEvent:
    fraction: float


@dataclass(frozen=True)
class CompletedEvent:
    content: bytes
    seed: int  # `best_of` may have selected another than the accepted one
    iou: tuple[float, ...] | None


JobEvent = AcceptedEvent | ProgressEvent | CompletedEvent


class Worker(Protocol):
    async def get_model_info(self) -> ModelInfo: ...

    async def check_health(self) -> None:
        """Raises `GenerationError` if only a restart is likely to help."""

    def render(self, video_request: VideoRequest) -> AsyncGenerator[JobEvent]:
        """Yields an accepted event, progress events and a completed event. Closing it cancels."""
