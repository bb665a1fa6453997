"""Selects among a network's stored weight files, and checks their tensors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from posixpath import join
from typing import TYPE_CHECKING

from boxrt.errors import ModelError
from boxrt.hub.repository import Repository

if TYPE_CHECKING:
    from torch import Tensor

_STEMS = "diffusion_pytorch_model|pytorch_model|model"
_SHARD = r"(-\d+-of-\d+)?"


@dataclass(frozen=True)
class Weights:
    part: str  # the network's directory
    files: list[str]  # one file, or the shards and their index
    variant: str | None
    is_safetensors: bool

    @property
    def with_config(self) -> list[str]:
        return [join(self.part, "config.json"), *self.files]

    @property
    def tensor_files(self) -> list[str]:
        return [file for file in self.files if not file.endswith(".json")]

    @property
    def is_complete(self) -> bool:
        """Whether there is an unsharded file, or every shard and the index."""
        shards = [re.search(r"-\d+-of-(\d+)", file) for file in self.tensor_files]
        has_index = len(self.files) > len(shards)
        return any(not shard or (has_index and int(shard[1]) <= len(shards)) for shard in shards)


def select_weights(repository: Repository, part: str, *, prefer_fp16: bool) -> Weights:
    """Prefers local files, then safetensors over pickles, then the requested precision."""
    candidates = []
    for suffix in ("safetensors", "bin"):
        for variant in ("fp16", None) if prefer_fp16 else (None, "fp16"):
            tag = rf"\.{variant}" if variant else ""
            suffix_pattern = rf"{_SHARD}{tag}{_SHARD}\.{suffix}|\.{suffix}\.index{tag}\.json"
            pattern = re.compile(join(part, f"({_STEMS})({suffix_pattern})"))
            if files := sorted(filter(pattern.fullmatch, repository.files)):
                candidates.append(Weights(part, files, variant, suffix == "safetensors"))
    if not candidates:
        raise repository.create_error(f"has no .safetensors or .bin weights in {part}/")
    if not (complete := [candidate for candidate in candidates if candidate.is_complete]):
        raise repository.create_error(f"lacks a shard or the shard index of the weights in {part}/")
    return next(
        (candidate for candidate in complete if repository.is_local(candidate.files)), complete[0]
    )


def require_same_keys(subject: str, missing: Iterable[str], unexpected: Iterable[str]) -> None:
    problems = [
        f"{len(keys)} {kind} (the first is {keys[0]})"
        for kind, keys in (("missing", sorted(missing)), ("unexpected", sorted(unexpected)))
        if keys
    ]
    if problems:
        raise ModelError(f"{subject} has the wrong tensors for its model: {', '.join(problems)}")


def require_same_tensors(
    subject: str, expected: Mapping[str, Tensor], stored: Mapping[str, Tensor]
) -> None:
    require_same_keys(subject, expected.keys() - stored.keys(), stored.keys() - expected.keys())
    for key, tensor in expected.items():
        if stored[key].shape != tensor.shape:
            raise ModelError(
                f"{subject} does not fit: {key} is {list(stored[key].shape)}, "
                f"where its config and this model need {list(tensor.shape)}"
            )
