"""The U-Net lowered for inference: folded weights, one layout, one pass over a few ops."""

from boxrt.families.unet3d.engine.blocks import StepConditioning
from boxrt.families.unet3d.engine.lowering import get_unsupported_reason, lower
from boxrt.families.unet3d.engine.unet import Engine

__all__ = ["Engine", "StepConditioning", "get_unsupported_reason", "lower"]
