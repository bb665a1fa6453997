"""A ground truth clip as a test case: the requests made from it, and the objects to score."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from boxrt.data import LabelledClip
from boxrt.evaluation.rows import Row
from boxrt.options import DEFAULT_SLOT_COUNT, Options
from boxrt.perception.boxes import compute_area
from boxrt.request import Request
from boxrt.scene import Scene, Track


@dataclass(frozen=True, eq=False)
class EvaluationCase:
    clip: LabelledClip  # at the model's size, with boxes clamped to the frame
    seed: int  # shared by all rows, so that rows differ only in their conditioning
    controlled_indices: NDArray[np.intp]  # objects whose boxes the model receives
    scored_indices: NDArray[np.intp]  # controlled objects that are visible in every frame

    @classmethod
    def from_clip(cls, clip: LabelledClip, seed: int) -> Self:
        boxes = clip.boxes.clip(0, 1)
        is_visible, is_known = compute_area(boxes) > 0, ~np.isnan(boxes[..., 0])
        always_visible = compute_area(boxes).min(0) > 0
        is_controllable = is_known[0] & is_known[-1] & (is_visible[0] | is_visible[-1])
        order = np.argsort(~always_visible, kind="stable")
        controlled_indices = order[is_controllable[order]][:DEFAULT_SLOT_COUNT]
        scored_indices = controlled_indices[always_visible[controlled_indices]]
        return cls(replace(clip, boxes=boxes), seed, controlled_indices, scored_indices)

    @property
    def phrases(self) -> list[str]:
        """The distinct phrases of the scored objects: the detector's only input besides frames."""
        return list(dict.fromkeys(self.clip.phrases[index] for index in self.scored_indices))

    def build_scene(self, soft_boxes: bool = True) -> Scene:
        boxes, phrases = self.clip.boxes, self.clip.phrases
        gap_key = {} if soft_boxes else {1: None}
        return Scene(
            [
                Track({0: boxes[0, index], **gap_key, -1: boxes[-1, index]}, phrase=phrases[index])
                for index in self.controlled_indices
            ]
        )

    def build_request(self, row: Row, options: Options) -> Request:
        row_options: Options = {**options, "seed": self.seed}
        if not row.boxes:
            row_options |= {"control": None, "phrase_share": None, "adapter_step_fraction": None}
            row_options |= {"background": None, "score": None, "best_of": None}
        return Request(
            self.clip.caption,
            self.build_scene(row.soft_boxes) if row.boxes else None,
            self.clip.frames[0] if row.first_frame else None,
            **row_options,
        )
