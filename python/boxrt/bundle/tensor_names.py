"""The stored names of a bundle's input tensors. They are part of the format and never change."""

from collections.abc import Mapping

from torch import Tensor

from boxrt.sampling.runner import StepParameters

# From each field of `ConditioningInputs` that a bundle supports, in the graph's argument order.
INPUT_NAMES = {
    "prompt_ids": "prompt_ids",
    "negative_ids": "negative_ids",
    "boxes": "boxes",
    "active": "active",
    "phrase_ids": "phrase_ids",
    "region_boxes": "region_boxes",
    "region_words": "region_words",
}
# The step graph's per-step inputs, in argument order.
STEP_NAMES = TIMESTEP, BOX_LAYERS, BOOST = "timestep", "box_layers", "boost"
REGION_NAMES = "branch_boxes", "branch_words"  # the fields of `Regions`, in order


def serialize_inputs(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Raises `KeyError` for an input with no stored name, which must not be dropped silently."""
    return {INPUT_NAMES[field]: tensor for field, tensor in inputs.items()}


def deserialize_inputs(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {field: stored[name] for field, name in INPUT_NAMES.items() if name in stored}


def serialize_steps(steps: StepParameters) -> dict[str, Tensor]:
    return {
        TIMESTEP: steps.timesteps,
        BOX_LAYERS: steps.get_strengths("adapter") != 0,
        BOOST: steps.get_strengths("phrase"),
    }


def deserialize_steps(stored: Mapping[str, Tensor]) -> StepParameters:
    """A step graph with no `BOX_LAYERS` input always runs its box layers."""
    timesteps = stored[TIMESTEP]
    adapter = stored.get(BOX_LAYERS, timesteps.new_ones(len(timesteps))).float()
    phrase = stored.get(BOOST, timesteps.new_zeros(len(timesteps)))
    return StepParameters(timesteps, {"adapter": adapter, "phrase": phrase})
