"""A stored input with the source model's outputs for it, which a bundle must reproduce."""

from collections.abc import Mapping

import torch
from torch import Tensor

from boxrt.bundle.manifest import Precision
from boxrt.bundle.tensor_names import INPUT_NAMES, deserialize_inputs, deserialize_steps
from boxrt.sampling.runner import ModelRunner

# Relative errors. Rounding causes a few thousandths in float16, and in float32 with TF32 matmuls.
TOLERANCE: dict[Precision, float] = {"float16": 0.02, "float32": 0.01}

BATCHED = *INPUT_NAMES.values(), "latents"  # the inputs that have a batch dimension

type Sample = Mapping[str, Tensor]


def compute_outputs(runner: ModelRunner, sample: Sample, batch_size: int = 1) -> dict[str, Tensor]:
    """Run the sample's one video, repeated `batch_size` times."""
    batch = {name: torch.cat([sample[name]] * batch_size) for name in BATCHED if name in sample}
    denoise = runner.prepare(deserialize_inputs(batch), deserialize_steps(sample))
    return {
        "prediction": denoise(batch["latents"], 0),
        "image_latent": runner.encode(sample["image"][None])[:, 0],
        "frames": runner.decode(sample["frame_latents"]),
    }


def find_sample_mismatch(
    runner: ModelRunner, sample: Sample, batch_size: int, dtype: Precision
) -> str | None:
    """Describe the first output that differs from the stored one, or return None."""
    try:
        outputs = compute_outputs(runner, sample, batch_size)
    except FloatingPointError as error:
        return str(error)
    for name, actual in outputs.items():
        expected = sample[name].double()
        if name == "prediction":
            expected = expected.repeat_interleave(batch_size, 0)
        relative_error = float((actual.cpu() - expected).norm() / expected.norm())
        if not relative_error <= TOLERANCE[dtype]:
            return (
                f"output {name} has relative error {relative_error:.1%}; "
                f"the tolerance for {dtype} is {TOLERANCE[dtype]:.0%}"
            )
    return None
