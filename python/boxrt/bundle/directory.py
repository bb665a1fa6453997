"""A bundle on disk."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers import CLIPTokenizer

from boxrt.bundle.manifest import MANIFEST, TOKENIZER, VERSION, FileEntry, Manifest
from boxrt.bundle.tensor_names import INPUT_NAMES
from boxrt.errors import ModelError
from boxrt.families.unet3d.preprocessor import UNetPreprocessor, create_descriptor
from boxrt.families.unet3d.scheduler import deserialize_scheduler
from boxrt.families.unet3d.tokenizer import PromptTokenizer
from boxrt.files import StrPath, expand_path
from boxrt.hub.descriptor import LatentGeometry
from boxrt.hub.registry import BUNDLED
from boxrt.hub.repository import translate_read_errors
from boxrt.validation import translate_validation_errors


def describe_file(path: Path) -> FileEntry:
    with path.open("rb") as file:
        return FileEntry(
            size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest()
        )


@dataclass(frozen=True)
class Bundle:
    name: str
    folder: Path
    manifest: Manifest

    @classmethod
    def find(cls, model: StrPath) -> Self | None:
        """None if `model` is anything else. Bundles hold code, so none is ever downloaded."""
        if isinstance(model, str) and model in BUNDLED:
            return None
        folder = expand_path(model)
        if not (folder / MANIFEST).is_file() or (folder / "model_index.json").exists():
            return None
        return cls.read(model)

    @classmethod
    def read(cls, path: StrPath) -> Self:
        name, folder = os.fspath(path), expand_path(path)
        subject = f"{MANIFEST} of {name!r}"
        with (
            translate_read_errors(name, MANIFEST),
            translate_validation_errors(subject, ModelError),
        ):
            stored = json.loads((folder / MANIFEST).read_bytes())
            if stored.get("version", VERSION) != VERSION:
                raise ModelError(
                    f"{subject} has version {stored['version']!r}, and this boxrt reads "
                    f"version {VERSION}; upgrade boxrt"
                )
            return cls(name, folder.absolute(), Manifest.model_validate(stored))

    def load_preprocessor(self) -> UNetPreprocessor:
        manifest = self.manifest
        with translate_read_errors(self.name, "the tokenizer or the schedule"):
            tokenizer = CLIPTokenizer.from_pretrained(self.folder / TOKENIZER)
            _, channels, _, _, latent_width = manifest.tensors["latents"].shape
            descriptor = create_descriptor(
                self.name,
                manifest.defaults,
                LatentGeometry(channels, manifest.defaults.width // latent_width),
                manifest.control,
                supports_phrase=INPUT_NAMES["region_boxes"] in manifest.tensors,
                fixed_batch_size=manifest.batch_size,
            )
            prompt_length = manifest.tensors[INPUT_NAMES["prompt_ids"]].shape[1]
            return UNetPreprocessor(
                descriptor,
                PromptTokenizer(tokenizer, prompt_length),
                deserialize_scheduler(manifest.scheduler),
                manifest.control,
            )

    def check_sizes(self) -> None:
        for name, entry in self.manifest.files.items():
            if not (path := self.folder / name).is_file():
                raise self._damaged(f"{name} is missing")
            if (size := path.stat().st_size) != entry.size:
                raise self._damaged(f"{name} has {size:,} bytes, not {entry.size:,}")

    def check_hashes(self) -> None:
        for name, entry in self.manifest.files.items():
            with translate_read_errors(self.name, name):
                if describe_file(self.folder / name) != entry:
                    raise self._damaged(f"{name} has changed since it was exported")

    def state(self) -> object:
        """A value that changes whenever one of the files does."""
        stats = ((self.folder / name).stat() for name in (MANIFEST, *self.manifest.files))
        return str(self.folder), [(stat.st_size, stat.st_ctime_ns) for stat in stats]

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"the bundle {self.name!r} is damaged: {fault}; copy or export it again")
