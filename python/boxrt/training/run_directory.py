"""The output directory of a training run: its metadata, lock and checkpoint."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel

from boxrt.data import Dataset
from boxrt.data.splits import SplittableData
from boxrt.data.training_record import RUN_METADATA_FILE
from boxrt.errors import BoxrtError, InputError, ModelError, TrainingError
from boxrt.families.unet3d.source_model import SourceModel
from boxrt.files import StrPath, atomic_write, check_writable_directory, expand_path
from boxrt.hub.repository import translate_read_errors
from boxrt.training.config import RUN_VERSION, TrainingConfig
from boxrt.validation import translate_validation_errors

_CHECKPOINT_FILE, _LOCK_FILE = "checkpoint.pt", ".training.lock"
_ZIP_DIRECTORY_ATTRIBUTE = 0x10


class RunMetadata(BaseModel):
    """The inputs that determine a run's result. Content is hashed, so models and data may move."""

    version: Literal[1, 2]
    starting_weights: str
    model_size: list[int]
    data: str
    config: dict[str, Any]
    validation_clips: list[str] = []

    @classmethod
    def from_inputs(cls, source: SourceModel, data: Dataset, config: TrainingConfig) -> Self:
        checksum, defaults = 0, source.defaults
        description, validation_clips = f"{len(data):,} clips, with shapes", []
        if isinstance(data, SplittableData):
            description = data.description
            validation_clips = data.choose_validation_clips(config.validation_fraction)
        for network in source.networks.values():
            for weight in network.parameters():
                checksum = zlib.crc32(weight.detach().contiguous().numpy().data, checksum)
        return cls(
            version=RUN_VERSION,
            starting_weights=f"{checksum:08x}",
            model_size=[defaults.num_frames, defaults.width, defaults.height],
            data=description,
            config=config.model_dump(exclude={"execution": True, "module": {"skip_without_boxes"}}),
            validation_clips=validation_clips,
        )

    def find_differences(self, other: Self) -> Iterator[str]:
        """A resumed run keeps its version and its split, so those are not compared."""
        excluded = {"config", "version", "validation_clips"}
        old, new = (x.model_dump(exclude=excluded) | x.config for x in (self, other))
        for field, value in old.items():
            if value != new.get(field):
                yield f"{field} was {json.dumps(value)}, and is now {json.dumps(new.get(field))}"


class RunDirectory:
    def __init__(self, path: StrPath) -> None:
        """Raise `InputError` if `path` is not writable, or is neither empty nor a run directory."""
        self.path = directory = expand_path(path)
        if directory.exists() and not directory.is_dir():
            raise InputError(f"cannot write {path}: it is a file; choose a directory")
        check_writable_directory(directory if directory.exists() else directory.parent, path)
        visible_names = sorted(file.name for file in directory.glob("[!.]*"))
        if visible_names and RUN_METADATA_FILE not in visible_names:
            raise InputError(
                f"cannot write {path}: it contains {visible_names[0]} and is not a run directory; "
                "choose a new or empty directory"
            )

    def resolve_metadata(self, metadata: RunMetadata) -> RunMetadata:
        """Return the stored metadata if there is a checkpoint to resume, and otherwise `metadata`.

        Raise `InputError` if the directory belongs to a run with different inputs.
        """
        if not (self.path / _CHECKPOINT_FILE).exists():
            if any(self.path.glob("*/*.safetensors")):
                raise InputError(
                    f"cannot write {self.path}: it contains trained weights, but no "
                    f"{_CHECKPOINT_FILE} to resume from; choose a new directory"
                )
            return metadata
        with (
            translate_read_errors(str(self.path), RUN_METADATA_FILE),
            translate_validation_errors(str(path := self.path / RUN_METADATA_FILE)),
        ):
            saved = RunMetadata.model_validate(json.loads(path.read_bytes()))
        if difference := next(saved.find_differences(metadata), None):
            raise InputError(
                f"cannot resume {self.path}: {difference}; use that run's model, adapter, data "
                "and settings, or choose a new directory"
            )
        return saved

    @contextmanager
    def lock(self, metadata: RunMetadata) -> Iterator[None]:
        """Lock the directory and write `metadata`. Only the main process calls this."""
        self.path.mkdir(exist_ok=True)
        try:
            file_lock = FileLock(self.path / _LOCK_FILE, blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"cannot write {self.path}: another run has locked it; "
                "stop that run, or choose a new directory"
            ) from None
        with file_lock:
            self.resolve_metadata(metadata)  # another run may have written since the first check
            for temporary_directory in [*self.path.glob(".boxrt-*"), *self.path.glob("*/.boxrt-*")]:
                shutil.rmtree(temporary_directory)  # left by a run killed during a write
            if not (self.path / _CHECKPOINT_FILE).exists():
                # Unlike pydantic, `json` can store file names that are not valid UTF-8.
                with atomic_write(self.path / RUN_METADATA_FILE) as temporary_path:
                    temporary_path.write_text(json.dumps(metadata.model_dump(), indent=2) + "\n")
            yield

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not (path := self.path / _CHECKPOINT_FILE).exists():
            return None
        with path.open("rb") as file:
            try:
                _verify_archive(file)
                file.seek(0)
                state: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
            except MemoryError:
                raise
            except Exception as error:  # zipfile and torch raise many exception types
                raise ModelError(
                    f"cannot resume {self.path}: {_CHECKPOINT_FILE} is unreadable ({error}); "
                    "restore a backup, or fine-tune this run's saved weights in a new directory"
                ) from error
        return state

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        # Given a path instead of a file, torch does not report why a write failed.
        with (
            self.translate_write_errors(_CHECKPOINT_FILE),
            atomic_write(self.path / _CHECKPOINT_FILE) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            torch.save(state, file)

    def write_losses(self, losses: list[float]) -> None:
        rows = (f"{step},{loss:.6g}\n" for step, loss in enumerate(losses, 1))
        with atomic_write(self.path / "losses.csv") as temporary_path:
            temporary_path.write_text("step,loss\n" + "".join(rows))

    def prepare_sample_path(self, step: int, index: int) -> Path:
        (self.path / "samples").mkdir(exist_ok=True)
        return self.path / "samples" / f"step-{step:06}-{index}.gif"

    @contextmanager
    def translate_write_errors(self, subject: str) -> Iterator[None]:
        """torch, safetensors and tokenizers each report a full disk with their own exception."""
        try:
            yield
        except BoxrtError, MemoryError:
            raise
        except Exception as error:
            # torch raises again while it closes the file, which hides the original error.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise TrainingError(
                f"cannot write {subject} in {self.path} ({cause}); "
                "check the free disk space, and repeat the command to resume"
            ) from error


def _verify_archive(file: BinaryIO) -> None:
    """Check the CRC-32 of every record, which `torch.save` writes but `torch.load` ignores."""
    with zipfile.ZipFile(file) as archive:
        if name := archive.testzip():
            raise zipfile.BadZipFile(f"the record {name!r} is corrupt")
        for entry in archive.infolist():
            # No checksum covers this bit, and torch would load the record as uninitialised memory.
            if entry.external_attr & _ZIP_DIRECTORY_ATTRIBUTE:
                raise zipfile.BadZipFile(f"the header of {entry.filename!r} is corrupt")
