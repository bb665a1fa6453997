"""The training loop, for one or several processes."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from torch.utils.data import DataLoader

from boxrt.errors import InputError, TrainingError
from boxrt.training.config import TrainingConfig
from boxrt.training.examples import TrainingDataset, TrainingExample
from boxrt.training.muon import MuonWithAdam
from boxrt.training.training_module import TrainingModule

_OPTIMIZERS = {"adam": torch.optim.Adam, "muon": MuonWithAdam}
_UNSHARDED_DISTRIBUTED_TYPES = "NO", "MULTI_CPU", "MULTI_GPU"
_DEFAULT_GPU_WORKERS = 4


def create_accelerator(config: TrainingConfig, *, cpu: bool) -> Accelerator:
    cpu = cpu or not torch.cuda.is_available()
    precision = config.execution.mixed_precision
    if precision == "auto":
        precision = "no" if cpu else "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
    if cpu and precision == "fp16":
        raise InputError('mixed_precision: "fp16" needs a GPU; on a CPU use "no" or "bf16"')
    accelerator = Accelerator(cpu=cpu, mixed_precision=precision)
    if (distributed_type := accelerator.distributed_type.value) not in _UNSHARDED_DISTRIBUTED_TYPES:
        raise InputError(
            f"accelerate is configured for {distributed_type}, but each process needs the full "
            "model; launch with --multi_gpu"
        )
    if config.batch_size < accelerator.num_processes:
        raise InputError(
            f"batch_size: got {config.batch_size}; it is the global batch size, so it must be at "
            f"least the process count, {accelerator.num_processes}"
        )
    return accelerator


class Trainer:
    def __init__(
        self, training_module: TrainingModule, config: TrainingConfig, accelerator: Accelerator
    ) -> None:
        self.losses: list[float] = []  # one per completed step
        self._config, self._accelerator = config, accelerator
        if config.execution.gradient_checkpointing:
            training_module.enable_gradient_checkpointing()
        self._parameters = training_module.get_trainable_parameters()
        self._model, self._optimizer = accelerator.prepare(
            training_module, _OPTIMIZERS[config.optimizer](self._parameters.values())
        )

    def state_dict(self) -> dict[str, Any]:
        scaler = self._accelerator.scaler
        return {
            "losses": self.losses,
            "weights": {name: weight.detach() for name, weight in self._parameters.items()},
            "optimizer": self._optimizer.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Every process calls this with the checkpoint that it read, or None."""
        if len(set(gather_object([len(state["losses"]) if state else 0]))) > 1:
            raise InputError(
                "output: the processes found different checkpoints; choose a shared directory"
            )
        if state is None:
            return
        self.losses = state["losses"]
        for name, weight in self._parameters.items():
            weight.detach().copy_(state["weights"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        if self._accelerator.scaler and state["scaler"]:
            self._accelerator.scaler.load_state_dict(state["scaler"])

    def run_steps(self, dataset: TrainingDataset) -> Iterator[int]:
        """Run the remaining steps, and yield the number of completed steps after each."""
        config, accelerator = self._config, self._accelerator
        local_indices = range(
            accelerator.process_index, config.batch_size, accelerator.num_processes
        )
        micro_batch_size = config.execution.micro_batch_size
        worker_count = config.execution.workers
        micro_batches = [
            local_indices[start : start + micro_batch_size]
            for start in range(0, len(local_indices), micro_batch_size)
        ]
        remaining_steps = range(len(self.losses), config.steps)
        if worker_count is None:
            worker_count = 0 if accelerator.device.type == "cpu" else _DEFAULT_GPU_WORKERS
        batch_sampler: Any = (
            [(step, index) for index in micro_batch]
            for step in remaining_steps
            for micro_batch in micro_batches
        )
        batches = iter(DataLoader(dataset, batch_sampler=batch_sampler, num_workers=worker_count))
        for step in remaining_steps:
            try:
                loss = self._accumulate_gradients(
                    islice(batches, len(micro_batches)), len(micro_batches)
                )
            except torch.OutOfMemoryError as error:
                raise TrainingError(
                    f"{accelerator.device} ran out of memory; "
                    f"lower micro_batch_size from {micro_batch_size}"
                ) from error
            except InputError as error:  # DataLoader adds the worker's traceback to the message
                raise InputError(str(error).rpartition("InputError: ")[2].strip()) from None
            self._apply_gradients(step, loss)
            yield step + 1

    def _accumulate_gradients(
        self, batches: Iterable[TrainingExample], batch_count: int
    ) -> torch.Tensor:
        """Accumulate the gradient of the global batch's mean loss, and return that loss."""
        accelerator, partial_losses = self._accelerator, []
        for batch_number, batch in enumerate(batches, 1):
            with nullcontext() if batch_number == batch_count else accelerator.no_sync(self._model):
                losses = self._model(TrainingExample(*(x.to(accelerator.device) for x in batch)))
                partial_loss = losses.sum() / self._config.batch_size
                # DDP averages gradients over processes, so scale to obtain their sum.
                accelerator.backward(partial_loss * accelerator.num_processes)
            partial_losses.append(partial_loss.detach())
        loss: torch.Tensor = accelerator.reduce(sum(partial_losses), "sum")
        return loss

    def _apply_gradients(self, step: int, loss: torch.Tensor) -> None:
        grad_norm = self._accelerator.clip_grad_norm_(
            self._parameters.values(), self._config.max_grad_norm
        )
        # In fp16, occasional gradient overflow is expected, and the scaler skips that step.
        if not (loss.isfinite() and (self._accelerator.scaler or grad_norm.isfinite())):
            raise TrainingError(
                f"step {step + 1} has a loss of {loss:.3g} and a gradient norm of {grad_norm:.3g}; "
                'resume with mixed_precision = "no", or restart with a lower rate'
            )
        stage, stage_step = self._config.locate_step(step)
        for group in self._optimizer.param_groups:
            group["lr"] = stage.get_learning_rate(stage_step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.item())
