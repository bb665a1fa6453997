"""Prompts to token ids."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import CLIPTokenizer

from boxrt.errors import InputError

_MARKERS = 2  # the tokens that open and close every prompt


@dataclass(frozen=True)
class PromptTokenizer:
    tokenizer: CLIPTokenizer
    length: int  # what every prompt is padded to

    def tokenize(self, text: str, field: str = "prompt") -> Tensor:
        ids = self.tokenizer(
            text, padding="max_length", max_length=self.length, verbose=False
        ).input_ids
        if len(ids) > self.length:
            raise InputError(
                f"{field}: it is {len(ids) - _MARKERS} tokens long, and this model reads "
                f"{self.length - _MARKERS}; shorten it"
            )
        return torch.tensor(ids, dtype=torch.int32)

    def find_tokens(self, text: str, spans: Iterable[tuple[int, int]]) -> list[int]:
        """The positions of the tokens that come from these ranges of characters."""
        sources = self.tokenizer(text, return_offsets_mapping=True).offset_mapping
        return [
            position
            for start, end in spans
            for position, (first, last) in enumerate(sources)
            if start < last and first < end
        ]
