"""The record of the clips that weights were trained on, which evaluation excludes."""

from typing import Literal, Self

from pydantic import BaseModel, field_serializer

from boxrt.data.splits import SplittableData
from boxrt.errors import ModelError
from boxrt.files import StrPath
from boxrt.hub.registry import MODULE_DIRECTORY
from boxrt.hub.repository import Repository, translate_read_errors
from boxrt.validation import translate_validation_errors

RUN_METADATA_FILE = "training.json"
RECORD_FILE = "training_clips.json"


class TrainingRecord(BaseModel):
    """Stored in the module's directory, so that it is copied and published with the weights."""

    version: Literal[1] = 1
    fingerprints: frozenset[str] = frozenset()
    # Version 1 runs trained on every clip, and stored only `SplittableData.description`.
    whole_datasets: frozenset[str] = frozenset()

    @classmethod
    def find(cls, *sources: StrPath | None) -> Self:
        """Merge the records of these models and adapters. One without a record adds nothing."""
        record = cls()
        for source in filter(None, sources):
            record |= cls.read(Repository.find(source))
        return record

    @classmethod
    def read(cls, repository: Repository) -> Self:
        name, directory = repository.name, repository.directory
        for file in (MODULE_DIRECTORY + RECORD_FILE, RECORD_FILE):
            if file in repository.files:
                with (
                    translate_read_errors(name, file),
                    translate_validation_errors(f"{file} of {name!r}", ModelError),
                ):
                    return cls.model_validate(repository.read_json(file))
        is_run = RUN_METADATA_FILE in repository.files
        if not is_run and directory and directory.resolve().match(MODULE_DIRECTORY):
            repository = Repository.find(directory.resolve().parent)
        if RUN_METADATA_FILE in repository.files:
            with translate_read_errors(repository.name, RUN_METADATA_FILE):
                metadata = repository.read_json(RUN_METADATA_FILE)
                if metadata.get("version") == 1:
                    return cls(whole_datasets=frozenset([metadata["data"]]))
        return cls()

    def __or__(self, other: Self) -> Self:
        return type(self)(
            fingerprints=self.fingerprints | other.fingerprints,
            whole_datasets=self.whole_datasets | other.whole_datasets,
        )

    def find_clips(self, data: SplittableData) -> list[str]:
        """Return the names of the clips of `data` that are in this record."""
        if data.description in self.whole_datasets:
            return data.names
        fingerprints = data.compute_fingerprints() if self.fingerprints else {}
        return [name for name, value in fingerprints.items() if value in self.fingerprints]

    @field_serializer("fingerprints", "whole_datasets")
    def _sort_values(self, values: frozenset[str]) -> list[str]:
        return sorted(values)
