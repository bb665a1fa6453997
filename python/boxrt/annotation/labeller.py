"""Labels a clip with a caption and boxes, from the user's files if given, or else from models."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from boxrt.annotation.clip_extraction import SampledClip
from boxrt.annotation.settings import AnnotationSettings
from boxrt.annotation.source import SourceError, VideoSource
from boxrt.data import LabelledClip
from boxrt.errors import InputError
from boxrt.media.encoders import Frames
from boxrt.perception.boxes import TrackedObject, compute_area
from boxrt.scene.importers import Recording

if TYPE_CHECKING:
    import torch

    from boxrt.annotation.captioner import Captioner
    from boxrt.perception.pipeline import TrackingPipeline

_DEFAULT_PHRASE = "an object"


class Labeller:
    """Imports torch and loads each model lazily, on first use."""

    def __init__(self, settings: AnnotationSettings, device: str | None) -> None:
        self._settings, self._device_name = settings, device

    def label_clip(
        self, name: str, source: VideoSource, sampled_clip: SampledClip, frames: Frames
    ) -> LabelledClip | None:
        """Return None if the clip has no visible objects."""
        caption = source.caption or self._captioner(frames[0])
        if source.recording:
            tracked_objects = _resample_recording(source.recording, sampled_clip)
        elif self._settings.phrases:
            tracked_objects = self._tracking_pipeline.track_phrases(frames, self._settings.phrases)
        else:
            tracked_objects = self._tracking_pipeline.track_all(frames, caption)
        visible_objects = [
            tracked for tracked in tracked_objects if compute_area(tracked.boxes.clip(0, 1)).any()
        ]
        if not visible_objects:
            return None
        boxes = np.stack([tracked.boxes for tracked in visible_objects], axis=1, dtype=np.float32)
        phrases = tuple(tracked.phrase for tracked in visible_objects)
        return LabelledClip(name, frames, caption, phrases, boxes)

    def describe_origin(self, source: VideoSource, sampled_clip: SampledClip) -> dict[str, str]:
        """Return the provenance of a clip's video, caption, phrases and boxes."""
        settings, frame_indices = self._settings, sampled_clip.frame_indices
        origin = {"video": f"{source.name}, frames {frame_indices[0]} to {frame_indices[-1]}"}
        origin["caption"] = f"model-labelled by {settings.captioner}"
        if source.caption_file:
            origin["caption"] = f"from the file {source.caption_file.name}"
        if source.track_file:
            origin["phrases"] = origin["boxes"] = f"from the file {source.track_file.name}"
        else:
            detector_origin = f"model-labelled by {settings.detector}"
            origin["phrases"] = "from --phrase" if settings.phrases else detector_origin
            origin["boxes"] = f"{detector_origin}, tracked by {settings.tracker}"
        return origin

    @cached_property
    def _device(self) -> torch.device:
        from boxrt.backends.runtime_config import resolve_device

        return resolve_device(self._device_name)

    @cached_property
    def _captioner(self) -> Captioner:
        from boxrt.annotation.captioner import Captioner

        assert self._settings.captioner
        return Captioner(self._settings.captioner, self._device)

    @cached_property
    def _tracking_pipeline(self) -> TrackingPipeline:
        from boxrt.perception.pipeline import TrackingPipeline

        assert self._settings.detector
        assert self._settings.tracker
        return TrackingPipeline.load(self._settings.detector, self._settings.tracker, self._device)


def _resample_recording(recording: Recording, sampled_clip: SampledClip) -> list[TrackedObject]:
    width, height = size = sampled_clip.decoded_frames[0].size
    canvas = recording.size or size
    try:
        boxes = recording.boxes_at(sampled_clip.frame_indices) / np.tile(canvas, 2)
    except InputError as error:  # The clip needs an invalid row.
        raise SourceError(str(error)) from None
    source_boxes = np.vstack([track.boxes for track in recording.tracks]) / np.tile(canvas, 2)
    aspect_differs = not np.isclose(canvas[0] / canvas[1], width / height, rtol=0.1)
    # A median area of at most one pixel means that the boxes are off screen, or are fractions.
    if aspect_differs or np.median(compute_area(source_boxes.clip(0, 1))) * np.prod(canvas) <= 1:
        raise SourceError(
            f"the tracks do not match the upright frame size {width}x{height}; "
            "provide boxes in pixels of that frame"
        )
    # Clamp to one frame size beyond each border, which is more than any crop needs.
    labelled_tracks = zip(recording.labels, boxes.clip(-1, 2).swapaxes(0, 1), strict=True)
    return [TrackedObject(label or _DEFAULT_PHRASE, 1, track) for label, track in labelled_tracks]
