"""Adapter control: the inputs of a Boximator module's or the LVD adapter's box layers."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxrt.control.inputs import ControlContext, ControlInputs, ControlWindow
from boxrt.families.unet3d.boximator import BOX_VALUES, ControlConfig
from boxrt.families.unet3d.tokenizer import PromptTokenizer


def is_module_skipped(context: ControlContext, module: ControlConfig) -> bool:
    is_requested = "adapter" in (*context.methods, context.request.options.get("control"))
    return module.skip_without_boxes and not is_requested


def apply_boximator(context: ControlContext, module: ControlConfig) -> ControlInputs:
    """The layers are trained to run on every step, with empty slots if they do not control."""
    settings, boxes = context.settings, None
    if "adapter" in context.methods:
        boxes = context.scene.schedule(soft_boxes=True, seed=context.seed)
        colors = np.broadcast_to(boxes.colors, (*boxes.active.shape, 3))
        values, active = np.dstack([boxes.boxes, colors, boxes.hard]), boxes.active
    else:
        values = np.zeros((settings.num_frames, 0, BOX_VALUES), np.float32)
        active = np.zeros(values.shape[:2], np.bool_)
    step_count = 0 if is_module_skipped(context, module) else settings.num_inference_steps
    tensors = _pad_to_slots(values, active, module.slots)
    return ControlInputs(boxes, tensors, {"adapter": ControlWindow(range(step_count))})


def apply_lvd(
    context: ControlContext, slot_count: int, tokenizer: PromptTokenizer
) -> ControlInputs:
    boxes, request, settings = context.scene.schedule(), context.request, context.settings
    phrase_ids = [
        tokenizer.tokenize(track.phrase, f"tracks[{index}]: phrase")
        if track.phrase
        else tokenizer.tokenize(request.prompt)
        for index, track in enumerate(request.tracks)
    ]
    tensors = _pad_to_slots(boxes.boxes, boxes.active, slot_count)
    tensors["phrase_ids"] = torch.stack(phrase_ids)
    assert settings.adapter_step_fraction is not None
    # Rounded first, because 0.58 * 50 is 28.999... in floating point.
    step_count = int(round(settings.adapter_step_fraction * settings.num_inference_steps, 6))
    return ControlInputs(boxes, tensors, {"adapter": ControlWindow(range(max(1, step_count)))})


def _pad_to_slots(
    values: NDArray[np.float32], active: NDArray[np.bool_], slot_count: int
) -> dict[str, Tensor]:
    padding = (0, 0), (0, slot_count - active.shape[1])
    return {
        "boxes": torch.from_numpy(np.pad(values, (*padding, (0, 0)))),
        "active": torch.from_numpy(np.pad(active, padding)),
    }
