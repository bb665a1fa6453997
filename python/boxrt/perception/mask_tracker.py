"""Tracks objects with SAM 2's video model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import avg_pool2d, interpolate
from transformers import Sam2VideoInferenceSession, Sam2VideoModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from boxrt.hub.download import announce_download
from boxrt.hub.registry import RegistryEntry
from boxrt.media.encoders import Frames
from boxrt.perception.boxes import BoxPrompt, Detection, Floats, Frame, mask_to_box
from boxrt.perception.pretrained import guard_model_load, load_cached_first, load_strict

_CORNER_LABELS = 2, 3  # SAM's point labels for a box's top-left and bottom-right corners
# SAM segments something in any box. A mask that is below both limits is a patch of background.
_MIN_STABILITY, _MIN_EDGE_CONTRAST = 0.85, 25
_EDGE_WINDOW = 8  # in pixels of SAM's 256x256 mask
_MIN_SIDE_COVERAGE = 0.25  # of a window on the outline


class MaskTracker:
    """Inputs are prepared here, because SAM's processor needs torchvision."""

    def __init__(self, name: str, device: torch.device) -> None:
        def load_from_source(source: str) -> Any:
            if not Path(source).is_dir():
                announce_download("the tracker", RegistryEntry(repository=name), ["*.safetensors"])
            return load_strict(Sam2VideoModel, source, device, dtype=torch.float32)

        with guard_model_load("tracker", name):
            self._model = load_cached_first(name, load_from_source)

    def __call__(self, frames: Frames, initial_detections: Sequence[Detection]) -> Floats:
        boxes, _ = self._propagate(frames, [BoxPrompt(0, each.box) for each in initial_detections])
        return boxes

    def track_prompts(self, frames: Frames, prompts: Sequence[BoxPrompt]) -> Floats:
        """Return [objects, frames, 4], with NaN before an object's prompt and where it is lost.

        Unlike a detection, a prompt may contain only background. All of its boxes are then NaN.
        """
        boxes, background_ids = self._propagate(frames, prompts)
        boxes[background_ids] = np.nan
        return boxes

    @torch.inference_mode()
    def _propagate(self, frames: Frames, prompts: Sequence[BoxPrompt]) -> tuple[Floats, list[int]]:
        """Return the boxes, and the indices of the prompts that appear to contain no object."""
        device, frame_size = self._model.device, frames.shape[1:3]
        session = Sam2VideoInferenceSession(
            self._preprocess_frames(frames), *frame_size, device, device, dtype=torch.float32
        )
        boxes = np.full((len(prompts), len(frames), 4), np.nan)
        background_ids = []
        for frame_index in range(min(prompt.frame_index for prompt in prompts), len(frames)):
            # The model fails on an object that is registered before the frame of its prompt.
            new_ids = [i for i, prompt in enumerate(prompts) if prompt.frame_index == frame_index]
            for object_id in new_ids:
                self._add_prompt(session, object_id, prompts[object_id])
            output = self._model(session, frame_idx=frame_index)
            masks = interpolate(output.pred_masks, frame_size, mode="bilinear")[:, 0] > 0
            boxes[output.object_ids, frame_index] = list(map(mask_to_box, masks.cpu().numpy()))
            background_ids += [
                object_id
                for row, object_id in enumerate(output.object_ids)
                if object_id in new_ids
                and _is_background(frames[frame_index], output.pred_masks[row])
            ]
        return boxes, background_ids

    def _add_prompt(
        self, session: Sam2VideoInferenceSession, object_id: int, prompt: BoxPrompt
    ) -> None:
        corners = torch.from_numpy(prompt.box * self._model.config.image_size).float()
        inputs = {
            "point_coords": corners.reshape(1, 1, 2, 2),
            "point_labels": corners.new_tensor([[_CORNER_LABELS]], dtype=torch.int32),
        }
        session.add_point_inputs(session.obj_id_to_idx(object_id), prompt.frame_index, inputs)
        session.obj_with_new_inputs.append(object_id)

    def _preprocess_frames(self, frames: Frames) -> torch.Tensor:
        pixels = torch.from_numpy(frames.astype(np.float32)).permute(0, 3, 1, 2) / 255
        pixels = interpolate(pixels, self._model.config.image_size, mode="bilinear", antialias=True)
        mean, std = pixels.new_tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[
            ..., None, None
        ]
        return pixels.sub_(mean).div_(std)


def _is_background(frame: Frame, mask_logits: torch.Tensor) -> bool:
    """SAM's stability score is the IoU of the masks at logit thresholds of 1 and -1."""
    is_unstable = (mask_logits > 1).sum() < _MIN_STABILITY * (mask_logits > -1).sum()
    return bool(is_unstable and _compute_edge_contrast(frame, mask_logits > 0) < _MIN_EDGE_CONTRAST)


def _compute_edge_contrast(frame: Frame, mask: torch.Tensor) -> torch.Tensor:
    """The mean RGB distance between the two sides of the outline of `mask` [1, height, width]."""
    pixels = torch.from_numpy(frame.astype(np.float32)).permute(2, 0, 1)
    pixels = interpolate(pixels[None], mask.shape[1:], mode="area")[0]
    sides = torch.stack([mask, ~mask]).to(pixels)
    colors, coverage = (
        avg_pool2d(values, _EDGE_WINDOW, _EDGE_WINDOW // 2) for values in (pixels * sides, sides)
    )
    inside, outside = colors / coverage
    is_on_outline = (coverage > _MIN_SIDE_COVERAGE).all(0)[0]
    contrast: torch.Tensor = (inside - outside).norm(dim=0)[is_on_outline].mean()
    return contrast
