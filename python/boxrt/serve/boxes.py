"""Scheduled boxes as JSON, so that the editor can draw the model's inputs."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from boxrt.options import FrameCount, Options
from boxrt.request.framing import frame_scene
from boxrt.request.settings import apply_options
from boxrt.scene import BoxSchedule, Scene
from boxrt.scene.values import Box, Color
from boxrt.serve.events import ModelInfo
from boxrt.serve.settings import Sides


class ScheduledBox(BaseModel):
    xyxy: Box
    hard: bool


class Boxes(BaseModel):
    colors: list[Color]
    frames: list[list[ScheduledBox | None]]

    @classmethod
    def from_schedule(cls, schedule: BoxSchedule, **others: object) -> Self:
        rows = zip(schedule.boxes.tolist(), schedule.hard.tolist(), schedule.active, strict=True)
        frames = [
            [
                ScheduledBox(xyxy=box, hard=hard) if active else None
                for box, hard, active in zip(*row, strict=True)
            ]
            for row in rows
        ]
        return cls(colors=schedule.colors.tolist(), frames=frames, **others)


class Schedule(Boxes):
    crop: Box
    objects: list[list[Box | None]]  # without margins, and not clipped to the frame


class SceneFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    scene: str | bytes

    def read(self) -> Scene:
        return Scene.from_json(self.scene)


class ScheduleRequest(SceneFile):
    """A scene and the size of its video."""

    size: Sides | None = None
    num_frames: FrameCount | None = None
    image_size: Sides | None = None

    def schedule(self, model: ModelInfo) -> Schedule:
        options: Options = {"num_frames": self.num_frames or model.defaults.num_frames}
        if self.size:
            options |= {"width": self.size.width, "height": self.size.height}
        image_size = self.image_size[:2] if self.image_size else None
        settings = apply_options(model.defaults, options, image_size)
        framed = frame_scene(self.read(), settings, image_size)
        frames = framed.interpolated.boxes.tolist()
        objects = [[None if np.isnan(box[0]) else box for box in frame] for frame in frames]
        schedule = framed.schedule(soft_boxes=model.uses_soft_boxes)
        return Schedule.from_schedule(schedule, crop=framed.crop, objects=objects)
