"""Runs training, from the start or from the last checkpoint."""

from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

import torch

from boxrt.backends.runtime_config import RuntimeConfig
from boxrt.data import Dataset, check_output_outside_dataset, open_data
from boxrt.data.splits import SplittableData
from boxrt.data.training_record import TrainingRecord
from boxrt.errors import InputError
from boxrt.families.unet3d.boximator import BoxEncoder
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.files import StrPath
from boxrt.progress import ProgressBar
from boxrt.runtime import Runtime
from boxrt.training.config import TrainingConfig
from boxrt.training.examples import TrainingDataset
from boxrt.training.initialization import attach_new_module
from boxrt.training.run_directory import RunDirectory, RunMetadata
from boxrt.training.samples import build_sample_requests, overlay_boxes
from boxrt.training.trainer import Trainer, create_accelerator
from boxrt.training.training_module import TrainingModule
from boxrt.training.weights import write_module, write_pipeline


def train(
    model: StrPath,
    data: StrPath,
    output: StrPath,
    config: TrainingConfig,
    *,
    adapter: StrPath | None = None,
    cpu: bool = False,
) -> None:
    """Train a new control module for `model`, or fine-tune `adapter`. Every process calls this."""
    check_output_outside_dataset(output, data)
    run_directory, dataset = RunDirectory(output), open_data(data, "train")
    accelerator = create_accelerator(config, cpu=cpu)
    with ExitStack() as stack:
        stack.callback(accelerator.end_training)
        source = _load_source_model(model, adapter, config)
        metadata = run_directory.resolve_metadata(RunMetadata.from_inputs(source, dataset, config))
        training_data, validation_data, record = _split_data(dataset, metadata)
        record |= TrainingRecord.find(model, adapter)
        if adapter is None:
            source = attach_new_module(source, config.module, config.seed)
        encoder = source.box_encoder
        assert isinstance(encoder, BoxEncoder)
        # An unfrozen base depends on the module, and a version 1 run resumes unchanged.
        is_optional = not config.unfreeze_base and metadata.version > 1
        encoder.config = encoder.config.model_copy(
            update={"skip_without_boxes": is_optional and config.module.skip_without_boxes}
        )
        is_main_process, preprocessor = accelerator.is_main_process, source.preprocessor
        requests = []
        if is_main_process:
            sample_data = validation_data or training_data
            requests = build_sample_requests(sample_data, preprocessor, config.execution.samples)
            stack.enter_context(run_directory.lock(metadata))

        # The reference backend shares the modules being trained, and moves them to the device.
        runtime_config = RuntimeConfig.resolve(accelerator.device, torch.float32, "reference")
        runtime = Runtime(preprocessor, source.create_runner(runtime_config), runtime_config)
        training_module = TrainingModule(source, unfreeze_base=config.unfreeze_base)
        trainer = Trainer(training_module, config, accelerator)

        def write_outputs() -> None:
            write_weights = write_pipeline if config.unfreeze_base else write_module
            with run_directory.translate_write_errors("the weights"):
                write_weights(run_directory.path, training_module, record)
            run_directory.write_losses(trainer.losses)
            for index, video in enumerate(runtime.generate_batch(requests, batch_size=1)):
                path = run_directory.prepare_sample_path(len(trainer.losses), index)
                overlay_boxes(video).save(path)

        trainer.load_state_dict(run_directory.read_checkpoint())
        if is_main_process and trainer.losses:
            print(f"resuming after step {len(trainer.losses):,} of {config.steps:,}", flush=True)
            record |= TrainingRecord.find(run_directory.path)  # videos may have been replaced
            write_outputs()  # the run may have stopped right after writing its checkpoint
        checkpoint_every = config.execution.checkpoint_every
        disable_progress = None if is_main_process else True
        progress_bar = ProgressBar(
            total=config.steps, initial=len(trainer.losses), unit="step", disable=disable_progress
        )
        stack.enter_context(progress_bar)
        examples = TrainingDataset(training_data, preprocessor, config, metadata.version)
        for step in trainer.run_steps(examples):
            progress_bar.set_postfix(loss=trainer.losses[-1], refresh=False)
            progress_bar.update()
            if is_main_process and (step % checkpoint_every == 0 or step == config.steps):
                run_directory.write_checkpoint(trainer.state_dict())
                write_outputs()
                interval_start = (step - 1) // checkpoint_every * checkpoint_every
                mean_loss = fmean(trainer.losses[interval_start:])
                with progress_bar.external_write_mode():
                    print(f"step {step:,} of {config.steps:,}: loss {mean_loss:.4f}", flush=True)
        if is_main_process and (count := len(metadata.validation_clips)):
            print(f"held out {count:,} of {len(dataset):,} clips for `boxrt eval`")


def _split_data(data: Dataset, metadata: RunMetadata) -> tuple[Dataset, Dataset, TrainingRecord]:
    """Return the training clips, the validation clips, and the record of the former."""
    if not isinstance(data, SplittableData):
        return data, open_data("shapes", "test"), TrainingRecord()
    training_data, validation_data = data.split(metadata.validation_clips)
    fingerprints = frozenset(training_data.compute_fingerprints().values())
    return training_data, validation_data, TrainingRecord(fingerprints=fingerprints)


def _load_source_model(
    model: StrPath, adapter: StrPath | None, config: TrainingConfig
) -> SourceModel:
    checkpoint = Checkpoint.find(model, adapter)
    if adapter is None:
        checkpoint = replace(checkpoint, control=None)
    source = checkpoint.load(torch.float32)
    if source.image_encoder is not None:
        raise InputError(
            f"model: {source.name!r} is an image-to-video model; train on a text-to-video "
            "base, such as 'modelscope'"
        )
    if isinstance(source.box_encoder, BoxEncoder):
        for field in config.module.model_fields_set:
            requested = getattr(config.module, field)
            stored = getattr(source.box_encoder.config, field)
            if requested != stored:
                raise InputError(
                    f"module.{field}: got {requested!r}, but the adapter has {stored!r}; "
                    "omit [module] to fine-tune an adapter"
                )
    return source
