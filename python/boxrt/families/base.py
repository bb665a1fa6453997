"""What a family implements: a checkpoint loads a model, which has a preprocessor and runners."""

from collections.abc import Callable
from typing import Protocol, Self

import torch
from torch import Tensor

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.control.inputs import ControlContext, ControlInputs
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.hub.repository import Repository
from boxrt.hub.weights_spec import WeightsSpec
from boxrt.sampling.runner import ModelRunner
from boxrt.sampling.solver import NoiseSchedule
from boxrt_kernels.op import Runner


class Preprocessor(Protocol):
    """The part of a model that runs on the CPU before a request is queued. It has no weights."""

    @property
    def descriptor(self) -> ModelDescriptor: ...

    @property
    def noise_schedule(self) -> NoiseSchedule: ...

    def prepare_inputs(self, context: ControlContext) -> ControlInputs:
        """Convert the prompts, the first frame and the boxes into the runner's inputs."""


class FamilyModel(Protocol):
    """A model's networks as diffusers and transformers define them, on the CPU."""

    @property
    def preprocessor(self) -> Preprocessor: ...

    def create_runner(self, runtime_config: RuntimeConfig) -> ModelRunner:
        """`boxrt doctor` compares the runner of each backend with that of "reference"."""

    def create_tuning_workload(
        self,
        runtime_config: RuntimeConfig,
        latents: Tensor,
        run_steps: Callable[[ModelRunner], None],
    ) -> Callable[[Runner], None]:
        """For `boxrt tune`. It decodes `latents` and calls `run_steps` with the given op runner."""


class FamilyCheckpoint(Protocol):
    """A model whose files have been located, but not yet downloaded or read."""

    @staticmethod
    def matches(repository: Repository) -> bool:
        """Whether `repository` belongs to this family."""

    @staticmethod
    def validate_files(repository: Repository, weights: WeightsSpec) -> None:
        """Raise `ModelError` if a required file is not listed."""

    @classmethod
    def from_repository(cls, repository: Repository, weights: WeightsSpec) -> Self: ...

    def describe(self) -> ModelDescriptor | None:
        """Return the descriptor if it is known without a download."""

    def load(self, dtype: torch.dtype) -> FamilyModel: ...
