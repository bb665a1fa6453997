"""How near the objects that were found are to the true boxes."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxrt.errors import BoxrtError
from boxrt.evaluation.case import Case
from boxrt.extras import import_extra
from boxrt.perception.boxes import Floats, TrackedObject, area, iou

coco, cocoeval, optimize = (
    import_extra(module, extra="train", error=BoxrtError)
    for module in ("pycocotools.coco", "pycocotools.cocoeval", "scipy.optimize")
)

_CATEGORY = 1


class Precision(NamedTuple):
    map: float
    ap50: float
    ap75: float
    last_iou: float


class DetectionEvaluator:
    """Gathers one row's boxes.

    Each phrase on each scored frame is a COCO image of its own, so a box can match only an object
    of its phrase, and every object weighs the same however rare its phrase.
    """

    def __init__(self, frames: Sequence[int]) -> None:
        self._frames = frames
        self._images = 0
        self._true: list[dict[str, Any]] = []
        self._found: list[dict[str, Any]] = []
        self._last_ious: list[float] = []

    def add(self, case: Case, traces: Sequence[TrackedObject]) -> None:
        boxes = case.clip.boxes
        for phrase in case.phrases:
            objects = [index for index, own in enumerate(case.clip.phrases) if own == phrase]
            named = [trace for trace in traces if trace.phrase == phrase]
            self._last_ious += _best_ious(boxes[-1, np.intersect1d(objects, case.scored)], named)
            for frame in self._frames:
                self._images += 1
                # Finding an object that is not scored is no mistake; COCO calls that a crowd.
                self._true += [
                    self._entry(boxes[frame, index], iscrowd=index not in case.scored)
                    for index in objects
                    if area(boxes[frame, index]) > 0
                ]
                self._found += [
                    self._entry(trace.boxes[frame], score=trace.confidence)
                    for trace in named
                    if trace.unbroken
                ]

    def precision(self) -> Precision:
        with redirect_stdout(io.StringIO()):  # pycocotools narrates
            scorer = cocoeval.COCOeval(self._index(self._true), self._index(self._found), "bbox")
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        mean, ap50, ap75 = scorer.stats[:3].tolist()
        return Precision(mean, ap50, ap75, float(np.mean(self._last_ious)))

    def _entry(self, box: Floats, **fields: float) -> dict[str, Any]:
        x0, y0, x1, y1 = box.tolist()
        shape = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": float(area(box))}
        return {"image_id": self._images, "category_id": _CATEGORY, **shape, **fields}

    def _index(self, entries: Sequence[dict[str, Any]]) -> Any:
        index = coco.COCO()
        index.dataset = {
            "images": [{"id": image + 1} for image in range(self._images)],
            "categories": [{"id": _CATEGORY}],
            # From 1, since pycocotools takes an id of 0 for no match.
            "annotations": [{**entry, "id": number} for number, entry in enumerate(entries, 1)],
        }
        index.createIndex()
        return index


def _best_ious(true: NDArray[np.float32], traces: Sequence[TrackedObject]) -> list[float]:
    """For each true box on the last frame, when each trace may serve one. A miss is 0."""
    found = np.reshape([trace.boxes[-1] for trace in traces], (-1, 4))
    overlaps, best = iou(true[:, None], found), np.zeros(len(true))
    objects, matches = optimize.linear_sum_assignment(overlaps, maximize=True)
    best[objects] = overlaps[objects, matches]
    return list(best)
