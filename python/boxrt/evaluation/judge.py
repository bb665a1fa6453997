"""The models that score clips, and the accumulator of one row's metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from boxrt.backends.runtime_config import resolve_device
from boxrt.evaluation.case import EvaluationCase
from boxrt.evaluation.contact_sheet import PreviewSample
from boxrt.evaluation.precision import DetectionEvaluator
from boxrt.evaluation.quality import ClipSimilarity, I3dFeatures, compute_frechet_distance
from boxrt.evaluation.report import Scores
from boxrt.files import StrPath
from boxrt.media.encoders import Frames
from boxrt.perception import DEFAULT_TRACKER
from boxrt.perception.boxes import Floats, TrackFunction
from boxrt.perception.color_detector import track_by_color
from boxrt.perception.pipeline import TrackingPipeline

_MAX_PREVIEW_SAMPLES = 6


@dataclass(frozen=True)
class Judge:
    """The tracker and feature extractors that score clips. None receives ground truth boxes."""

    track_objects: TrackFunction
    compute_similarity: Callable[[Frames, str], float] | None = None
    extract_features: Callable[[Frames], Floats] | None = None

    @classmethod
    def load(
        cls,
        detector: str | None = None,
        tracker: str = DEFAULT_TRACKER,
        clip_model: str | None = None,
        i3d: StrPath | None = None,
        device: str | torch.device | None = None,
    ) -> Self:
        """Without a `detector`, objects are detected by colour, which suits the shapes dataset."""
        device = resolve_device(device)
        return cls(
            extract_features=I3dFeatures(i3d, device) if i3d else None,
            compute_similarity=ClipSimilarity(clip_model, device) if clip_model else None,
            track_objects=TrackingPipeline.load(detector, tracker, device).track_phrases
            if detector
            else track_by_color,
        )

    def get_skipped_metrics(self, clip_count: int) -> dict[str, str]:
        """Map each metric that cannot be computed to the reason."""
        reasons = {}
        if self.compute_similarity is None:
            reasons["CLIPSIM"] = "it needs --clip-model, such as openai/clip-vit-base-patch32"
        if self.extract_features is None:
            reasons["FVD"] = "it needs --i3d, a TorchScript file"
        elif clip_count < 2:
            reasons["FVD"] = "it needs at least 2 clips"
        return reasons


class MetricAccumulator:
    """Stores metrics for every clip, but frames only for the preview samples."""

    def __init__(self, judge: Judge, *, has_first_frame: bool) -> None:
        self._judge = judge
        self._evaluator = DetectionEvaluator([-1] if has_first_frame else [0, -1])
        self._similarities: list[float] = []
        self._features: list[Floats] = []
        self.preview_samples: list[PreviewSample] = []

    def add(self, case: EvaluationCase, frames: Frames) -> None:
        judge = self._judge
        tracked_objects = judge.track_objects(frames, case.phrases)
        self._evaluator.add(case, tracked_objects)
        if judge.compute_similarity:
            self._similarities.append(judge.compute_similarity(frames, case.clip.caption))
        if judge.extract_features:
            self._features.append(judge.extract_features(frames))
        if len(self.preview_samples) < _MAX_PREVIEW_SAMPLES:
            self.preview_samples.append(PreviewSample(case, frames))

    def compute_scores(self, ground_truth: Self) -> Scores:
        clipsim = float(np.mean(self._similarities)) if self._similarities else None
        fvd = None
        if len(self._features) > 1 and ground_truth is not self:
            fvd = compute_frechet_distance(
                np.stack(self._features), np.stack(ground_truth._features)
            )
        return Scores(*self._evaluator.compute_metrics(), clipsim=clipsim, fvd=fvd)
