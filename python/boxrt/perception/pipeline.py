"""Detection on the first frame, followed by tracking."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from boxrt.media.encoders import Frames
from boxrt.options import DEFAULT_SLOT_COUNT
from boxrt.perception.boxes import Detection, TrackedObject
from boxrt.perception.detectors import Detector, load_detector
from boxrt.perception.trackers import Tracker, load_tracker


@dataclass(frozen=True)
class TrackingPipeline:
    """Tracks the most confident detections of a clip's first frame."""

    detector: Detector
    tracker: Tracker

    @classmethod
    def load(cls, detector: str, tracker: str, device: torch.device) -> Self:
        loaded_detector = load_detector(detector, device)
        return cls(loaded_detector, load_tracker(tracker, loaded_detector, device))

    def track_phrases(self, frames: Frames, phrases: Sequence[str]) -> list[TrackedObject]:
        return self._track_detections(frames, self.detector.detect_phrases(frames[0], phrases))

    def track_all(self, frames: Frames, caption: str) -> list[TrackedObject]:
        return self._track_detections(frames, self.detector.detect_all(frames[0], caption))

    def _track_detections(
        self, frames: Frames, detections: Sequence[Detection]
    ) -> list[TrackedObject]:
        if not (initial_detections := detections[:DEFAULT_SLOT_COUNT]):
            return []
        tracks = self.tracker(frames, initial_detections)
        return [
            TrackedObject(detection.phrase, detection.confidence, boxes)
            for detection, boxes in zip(initial_detections, tracks, strict=True)
        ]
