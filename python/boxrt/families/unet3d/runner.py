"""The U-Net family's runner: a source model's networks, with the U-Net on one of the backends."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.families.unet3d.conditioning import Conditioning, ConditioningInputs
from boxrt.families.unet3d.vae import Decode, Vae, decode_in_chunks
from boxrt.sampling.runner import Denoiser, StepParameters

if TYPE_CHECKING:
    from boxrt.families.unet3d.source_model import SourceModel


class Backend(Protocol):
    """One implementation of the U-Net's forward pass."""

    name: str

    def prepare(self, conditioning: Conditioning, steps: StepParameters) -> Denoiser:
        """Compute, once, whatever does not depend on the latents."""


class UNetRunner:
    """Networks that the engine replaces stay on the CPU, because it has its own folded weights."""

    def __init__(
        self,
        source: SourceModel,
        backend: Backend,
        runtime_config: RuntimeConfig,
        decoder: Decode | None = None,
    ) -> None:
        self.name, self._backend = backend.name, backend
        networks = [part for name, part in source.networks.items() if name not in ("unet", "vae")]
        networks += [
            part for part in source.vae.children() if not decoder or part is not source.vae.decoder
        ]
        for network in networks:
            runtime_config.move_to_device(network)
        self._conditioning_encoder = source.conditioning_encoder
        self._vae = Vae(source.vae, decoder)

    def prepare(self, inputs: Mapping[str, Tensor], steps: StepParameters) -> Denoiser:
        conditioning = self._conditioning_encoder(ConditioningInputs(**inputs))
        return self._backend.prepare(conditioning, steps)

    def encode(self, frames: Tensor) -> Tensor:
        return torch.stack([self._vae.encode(frame) for frame in frames], 1)

    def decode(self, latents: Tensor) -> Tensor:
        return decode_in_chunks(self._vae.decode, latents, self._vae.compute_chunk_size(latents))
