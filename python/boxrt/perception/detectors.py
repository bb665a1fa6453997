"""Detectors from transformers: open-vocabulary Grounding DINO, and closed-set models."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForObjectDetection,
    AutoModelForZeroShotObjectDetection,
)
from transformers.image_transforms import center_to_corners_format

from boxrt.errors import InputError
from boxrt.perception.boxes import Detection, Frame, compute_area, compute_iou
from boxrt.perception.pretrained import (
    guard_model_load,
    load_cached_first,
    load_processor,
    load_strict,
)

_GROUNDING_MODEL_TYPES = "grounding-dino", "mm-grounding-dino"
# The defaults of Grounding DINO's demo, for keeping a box and for each token of its phrase.
_BOX_THRESHOLD, _TEXT_THRESHOLD = 0.35, 0.25
_CLASS_THRESHOLD = 0.8
_NMS_IOU_THRESHOLD = 0.7


class Detector(Protocol):
    """Both methods return detections in descending order of confidence."""

    def detect_all(self, frame: Frame, caption: str) -> list[Detection]:
        """Detect all objects. The detector chooses their phrases."""

    def detect_phrases(self, frame: Frame, phrases: Sequence[str]) -> list[Detection]:
        """Detect the objects that `phrases` describe."""


def load_detector(name: str, device: torch.device) -> Detector:
    def load_from_source(source: str) -> Detector:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        processor = load_processor(source)
        load_model = partial(load_strict, name=source, device=device, dtype=torch.float32)
        if config.model_type in _GROUNDING_MODEL_TYPES:
            return _GroundingDetector(load_model(AutoModelForZeroShotObjectDetection), processor)
        return _ClosedSetDetector(load_model(AutoModelForObjectDetection), processor)

    with guard_model_load("detector", name):
        return load_cached_first(name, load_from_source)


class _GroundingDetector:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._processor = model, processor

    def detect_all(self, frame: Frame, caption: str) -> list[Detection]:
        """A box's phrase is the span of `caption` that the model grounds to it."""
        text = caption.lower().strip(". \n") + "."
        detections = []
        for box, scores, spans in self._predict_boxes(frame, text):
            matched_spans = spans[scores > _TEXT_THRESHOLD]
            phrase = _expand_to_words(text, matched_spans[0, 0], matched_spans[-1, 1])
            detections.append(Detection(phrase, float(scores.max()), box))
        return _suppress_duplicates(detection for detection in detections if detection.phrase)

    def detect_phrases(self, frame: Frame, phrases: Sequence[str]) -> list[Detection]:
        sentences = [phrase.lower().replace(".", " ") + ". " for phrase in phrases]
        sentence_ends = list(accumulate(map(len, sentences)))
        detections = []
        for box, scores, spans in self._predict_boxes(frame, "".join(sentences)):
            phrase = phrases[np.searchsorted(sentence_ends, spans[scores.argmax(), 1])]
            detections.append(Detection(phrase, float(scores.max()), box))
        return _suppress_duplicates(detections)

    @torch.inference_mode()
    def _predict_boxes(self, frame: Frame, text: str) -> Iterable[tuple[Any, Any, Any]]:
        """Return each confident box, its score per word token, and the tokens' spans in `text`."""
        inputs = self._processor(
            images=frame,
            text=text,
            truncation=True,
            max_length=self._model.config.max_text_len,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        spans = inputs.pop("offset_mapping")[0].numpy()
        word_indices = np.flatnonzero([text[start:end].strip(".") != "" for start, end in spans])
        outputs = self._model(**inputs.to(self._model.device))
        scores = outputs.logits[0].sigmoid().cpu().numpy()[:, word_indices]
        boxes = center_to_corners_format(outputs.pred_boxes[0]).cpu().double().numpy()
        confident_queries = np.flatnonzero((scores > _BOX_THRESHOLD).any(1))
        return [
            (boxes[query].clip(0, 1), scores[query], spans[word_indices])
            for query in confident_queries
        ]


class _ClosedSetDetector:
    """A detector with a fixed set of classes, such as DETR."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._processor = model, processor

    @torch.inference_mode()
    def detect_all(self, frame: Frame, caption: str = "") -> list[Detection]:
        inputs = self._processor(images=frame, return_tensors="pt")
        outputs = self._model(**inputs.to(self._model.device))
        [result] = self._processor.post_process_object_detection(outputs, _CLASS_THRESHOLD)
        labels, scores, boxes = (result[name].tolist() for name in ("labels", "scores", "boxes"))
        return _suppress_duplicates(
            Detection(self._model.config.id2label[label], score, np.clip(box, 0, 1))
            for label, score, box in zip(labels, scores, boxes, strict=True)
        )

    def detect_phrases(self, frame: Frame, phrases: Sequence[str]) -> list[Detection]:
        phrase_by_class: dict[str, str] = {}
        for phrase in phrases:
            label = self._match_class(phrase)
            if phrase_by_class.setdefault(label, phrase) != phrase:
                raise InputError(
                    f"the phrases {phrase_by_class[label]!r} and {phrase!r} both map to the class "
                    f"{label!r}; use one phrase for both, or an open-vocabulary detector"
                )
        return [
            Detection(phrase_by_class[detection.phrase], detection.confidence, detection.box)
            for detection in self.detect_all(frame)
            if detection.phrase in phrase_by_class
        ]

    def _match_class(self, phrase: str) -> str:
        """Return the longest class name in `phrase` ("hot dog", not "dog"); the last on a tie."""
        labels: list[str] = list(self._model.config.id2label.values())
        matches = [
            (len(label.split()), match.start(), label)
            for label in labels
            if (match := re.search(rf"\b{re.escape(label)}\b", phrase, re.IGNORECASE))
        ]
        if not matches:
            raise InputError(
                f"the phrase {phrase!r} contains none of the detector's {len(set(labels))} class "
                f"names; use one, such as {labels[len(labels) > 1]!r}, or an open-vocabulary "
                "detector"
            )
        return max(matches)[-1]


def _expand_to_words(text: str, start: int, end: int) -> str:
    """Extend `text[start:end]` to word boundaries, because tokens may be subwords."""
    words = [
        word for word in re.finditer(r"\w+", text) if start < word.end() and word.start() < end
    ]
    return text[words[0].start() : words[-1].end()] if words else ""


def _suppress_duplicates(detections: Iterable[Detection]) -> list[Detection]:
    """Class-agnostic non-maximum suppression, which also drops empty boxes."""
    kept: list[Detection] = []
    for candidate in sorted(detections, key=lambda detection: -detection.confidence):
        is_distinct = all(
            compute_iou(candidate.box, other.box) < _NMS_IOU_THRESHOLD for other in kept
        )
        if compute_area(candidate.box) > 0 and is_distinct:
            kept.append(candidate)
    return kept
