"""A bundle's graphs as a model's networks. They pass tensors to each other in fixed buffers."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from boxrt.bundle.directory import Bundle
from boxrt.bundle.tensor_names import INPUT_NAMES, serialize_inputs, serialize_steps
from boxrt.families.unet3d.vae import decode_in_chunks
from boxrt.sampling.runner import Denoiser, StepParameters

type Buffers = Mapping[str, Tensor]  # by the manifest's names
type Graphs = Mapping[str, Callable[[], object]]  # each reads and writes the buffers
# Also gives the library that runs them, with its version.
type LoadGraphs = Callable[[Bundle, Buffers, torch.device], tuple[Graphs, str]]


class BundleRunner:
    def __init__(self, name: str, graphs: Graphs, buffers: Buffers) -> None:
        self.name, self._graphs, self._buffers = name, graphs, buffers

    def prepare(self, inputs: Mapping[str, Tensor], steps: StepParameters) -> Denoiser:
        """Invalidates any earlier denoiser. The batch may be smaller than the graphs' batch."""
        self._run_conditioning(serialize_inputs(inputs))
        buffers, batch_size = self._buffers, len(inputs["prompt_ids"])
        step_inputs = [
            (buffers[name], values.to(buffers[name]))
            for name, values in serialize_steps(steps).items()
            if name in buffers  # a graph has only the inputs that its control methods need
        ]
        branches = buffers["prediction"].unflatten(0, (-1, len(buffers["latents"])))
        prediction: Tensor = (branches if "negative_ids" in inputs else branches[-1:])[
            :, :batch_size
        ]

        def denoise(latents: Tensor, step: int) -> Tensor:
            buffers["latents"][:batch_size] = latents
            for buffer, values in step_inputs:
                buffer[0] = values[step]
            self._graphs["step"]()
            return prediction.clone().flatten(0, 1)

        return denoise

    def encode(self, frames: Tensor) -> Tensor:
        return torch.stack([self._encode_frame(frame) for frame in frames], 1)

    def decode(self, latents: Tensor) -> Tensor:
        return decode_in_chunks(self._decode_chunk, latents, len(self._buffers["frames"]))

    def _run_conditioning(self, inputs: Mapping[str, Tensor]) -> None:
        for name in self._buffers.keys() & INPUT_NAMES.values():
            self._buffers[name].zero_()  # zeros mean no boxes and no regions
        for name, tensor in inputs.items():
            self._buffers[name][: len(tensor), : tensor.shape[1]] = tensor
        self._graphs["condition"]()

    def _encode_frame(self, frame: Tensor) -> Tensor:
        self._buffers["image"].copy_(frame)
        self._graphs["encode"]()
        return self._buffers["image_latent"].clone()

    def _decode_chunk(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        self._buffers["frame_latents"].copy_(latents)
        self._graphs["decode"]()
        return self._buffers["frames"].clone(), self._buffers["frame_means"]
