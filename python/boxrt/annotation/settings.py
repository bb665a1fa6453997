"""The settings that determine a dataset's clips and labels. They are fixed per dataset."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from boxrt.options import FrameCount, FrameRate, SideLength, UnitInterval
from boxrt.perception import DEFAULT_CAPTIONER, DEFAULT_DETECTOR, DEFAULT_TRACKER
from boxrt.scene.track import MAX_PHRASE_LENGTH

_Phrase = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_PHRASE_LENGTH)
]


class AnnotationSettings(BaseModel):
    """A model name is None if the user's files replace that stage."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    num_frames: Annotated[FrameCount, Field(ge=2)] = 16
    fps: FrameRate = 4
    size: Annotated[SideLength, Field(ge=16)] = 512  # maximum short side of a clip, in pixels
    min_motion: UnitInterval = 0.01
    captioner: str | None = DEFAULT_CAPTIONER
    phrases: tuple[_Phrase, ...] = ()  # if empty, the detector chooses the phrases
    detector: str | None = DEFAULT_DETECTOR
    tracker: str | None = DEFAULT_TRACKER
