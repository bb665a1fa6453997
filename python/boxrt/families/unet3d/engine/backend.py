"""The engine as a backend: on the PyTorch twins, or on the kernels inside CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Self

from torch import Tensor

from boxrt.families.unet3d.conditioning import Conditioning
from boxrt.families.unet3d.engine import Engine, StepConditioning
from boxrt.sampling.runner import Denoiser, StepParameters
from boxrt_kernels.op import Runner

type Step = Callable[
    [Tensor, Tensor, StepConditioning], Tensor
]  # `Engine.step`, with its runner chosen


class EngineBackend:
    def __init__(self, name: str, engine: Engine, step: Step) -> None:
        self.name = name
        self._engine = engine
        self._step = step

    @classmethod
    def eager(cls, name: str, engine: Engine, run: Runner) -> Self:
        """With no graph: each step calls `run` for every op."""
        return cls(name, engine, partial(engine.step, run))

    def prepare(self, conditioning: Conditioning, steps: StepParameters) -> Denoiser:
        fps = conditioning.image.fps if conditioning.image else None
        time_terms = self._engine.time_terms(steps.timesteps, fps)
        encoded = self._engine.keys(conditioning)
        adapter_strengths = steps.get_strengths("adapter")
        boosts = steps.get_strengths("phrase").to(time_terms.device)

        def denoise(latents: Tensor, step: int) -> Tensor:
            current = encoded._replace(
                boxes=encoded.boxes if adapter_strengths[step] else (),
                boost=boosts[step] if encoded.regions else None,
            )
            return self._step(latents, time_terms[step], current).float()

        return denoise
