"""Trackers, which propagate the first frame's detections through a clip."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from boxrt.errors import BoxrtError
from boxrt.extras import import_extra
from boxrt.media.encoders import Frames
from boxrt.perception import ASSIGNMENT_TRACKER
from boxrt.perception.boxes import Detection, Floats
from boxrt.perception.detectors import Detector
from boxrt.perception.mask_tracker import MaskTracker

optimize = import_extra("scipy.optimize", extra="train", error=BoxrtError)

# Returns [objects, frames, 4], with NaN where an object is lost.
type Tracker = Callable[[Frames, Sequence[Detection]], Floats]

_MAX_MATCH_DISTANCE = 0.6  # from the predicted box, in units of its diagonal
_MAX_MISSED_FRAMES = 2  # consecutive frames without a detection before an object is lost


def load_tracker(name: str, detector: Detector, device: torch.device) -> Tracker:
    return AssignmentTracker(detector) if name == ASSIGNMENT_TRACKER else MaskTracker(name, device)


class AssignmentTracker:
    """Runs the detector on every frame, and matches detections to predicted boxes."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector

    def __call__(self, frames: Frames, initial_detections: Sequence[Detection]) -> Floats:
        phrases = [detection.phrase for detection in initial_detections]
        boxes = np.full((len(initial_detections), len(frames), 4), np.nan)
        boxes[:, 0] = [detection.box for detection in initial_detections]
        unique_phrases = list(dict.fromkeys(phrases))
        for frame_index in range(1, len(frames)):
            detections = self._detector.detect_phrases(frames[frame_index], unique_phrases)
            costs = np.full((len(initial_detections), len(detections)), np.inf)
            for object_index, phrase in enumerate(phrases):
                predicted_box = _predict_next_box(boxes[object_index, :frame_index])
                if predicted_box is not None:
                    costs[object_index] = [
                        _compute_box_distance(predicted_box, detection.box)
                        if detection.phrase == phrase
                        else np.inf
                        for detection in detections
                    ]
            # Clamp the costs, so that pairs that will be rejected cannot displace a valid match.
            assignment = optimize.linear_sum_assignment(np.minimum(costs, _MAX_MATCH_DISTANCE))
            for object_index, detection_index in zip(*assignment, strict=True):
                if costs[object_index, detection_index] < _MAX_MATCH_DISTANCE:
                    last_index = _get_tracked_indices(boxes[object_index])[-1]
                    boxes[object_index, last_index : frame_index + 1] = np.linspace(
                        boxes[object_index, last_index],
                        detections[detection_index].box,
                        frame_index - last_index + 1,
                    )
        return boxes


def _get_tracked_indices(boxes: Floats) -> list[int]:
    return np.flatnonzero(~np.isnan(boxes[:, 0])).tolist()


def _predict_next_box(history: Floats) -> Floats | None:
    """Extrapolate the centre at constant velocity. Return None if the object is lost."""
    last_index = _get_tracked_indices(history)[-1]
    elapsed_frames = len(history) - last_index
    if elapsed_frames > _MAX_MISSED_FRAMES + 1:
        return None
    velocity = (history[last_index] - history[max(last_index - 1, 0)]).reshape(2, 2).mean(0)
    box: Floats = history[last_index] + elapsed_frames * np.tile(velocity, 2)
    return box


def _compute_box_distance(predicted_box: Floats, box: Floats) -> float:
    """Mean corner distance. IoU fails at low frame rates, where consecutive boxes are disjoint."""
    corner_distances = np.linalg.norm((box - predicted_box).reshape(2, 2), axis=1)
    return float(corner_distances.mean() / np.linalg.norm(predicted_box[2:] - predicted_box[:2]))
