"""Phrase control, as in Direct-a-Video: an object's tokens are attended only inside its box."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch

from boxrt.control.inputs import ControlContext, ControlInputs, ControlWindow
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.request import Request

BOOST = 10.0  # added to attention logits

_ARTICLES = "a", "an", "the"  # they do not describe the object, and would dilute the boost
_LETTER = r"[^\W\u2e80-\U0010ffff]"  # of the scripts that put spaces between words
_APOSTROPHE = "['\u2019]"
_WHOLE_FRAME = 0, 0, 1, 1

Span = tuple[int, int]


class SpanTokenizer(Protocol):
    @property
    def length(self) -> int:
        """The number of tokens that every prompt is padded to."""

    def find_tokens(self, text: str, spans: Iterable[Span]) -> list[int]:
        """Return the indices of the tokens that overlap these character ranges."""


def get_unsupported_reason(model: ModelDescriptor, request: Request) -> str | None:
    tracks, max_count = request.tracks, model.max_phrase_objects
    if not max_count:
        return f"the bundle {model.name!r} was exported without it; export with control='phrase'"
    if len(tracks) > max_count:
        return f"it supports {max_count} objects, and there are {len(tracks)}; remove some"
    for index, track in enumerate(tracks):
        if track.phrase is None:
            return f"tracks[{index}] has no phrase; give each track one that occurs in the prompt"
        if not _find_mentions(request.prompt, track.phrase):
            return f"{track.phrase!r} does not occur in the prompt; use the same words in both"
    return None


def apply_phrase(context: ControlContext, tokenizer: SpanTokenizer) -> ControlInputs:
    prompt, tracks, settings = context.request.prompt, context.request.tracks, context.settings
    slot_count = context.model.max_phrase_objects
    token_masks = torch.zeros(slot_count, tokenizer.length, dtype=torch.float32)
    for index, spans in enumerate(find_phrases(prompt, [track.phrase or "" for track in tracks])):
        token_masks[index, tokenizer.find_tokens(prompt, spans)] = 1
    # A box with no area masks its tokens everywhere, and one that covers the frame has no effect.
    boxes = context.scene.interpolated.boxes
    regions = np.where(np.isnan(boxes), _WHOLE_FRAME, boxes.clip(0, 1))
    regions = np.pad(regions, ((0, 0), (0, slot_count - len(tracks)), (0, 0)))
    step_count = math.ceil(round(settings.phrase_share * settings.num_inference_steps, 6))
    return ControlInputs(
        context.scene.schedule(),
        {"region_boxes": torch.from_numpy(regions).float(), "region_words": token_masks},
        {"phrase": ControlWindow(range(step_count), BOOST)},
    )


def find_phrases(prompt: str, phrases: Sequence[str]) -> list[list[Span]]:
    """Return each phrase's spans, without its article."""
    return [[m.span("name") for m in matches] for matches in _select_mentions(prompt, phrases)]


def remove_phrases(prompt: str, phrases: Sequence[str], kept_index: int) -> str | None:
    """Return `prompt` with only one of the phrases, or None unless it mentions all of them."""
    mentions = _select_mentions(prompt, phrases)
    if not all(mentions):
        return None
    kept = {index for match in mentions[kept_index] for index in range(*match.span())}
    removed = {index for matches in mentions for m in matches for index in range(*m.span())} - kept
    return "".join(letter for index, letter in enumerate(prompt) if index not in removed)


def _select_mentions(prompt: str, phrases: Sequence[str]) -> list[list[re.Match[str]]]:
    """A phrase such as "a dog" matches inside "a dog toy" only as a last resort."""
    mentions = [_find_mentions(prompt, phrase) for phrase in phrases]
    all_spans = {match.span() for matches in mentions for match in matches}

    def is_nested(match: re.Match[str]) -> bool:
        others = all_spans - {match.span()}
        return any(start <= match.start() and match.end() <= end for start, end in others)

    return [[m for m in matches if not is_nested(m)] or matches for matches in mentions]


def _find_mentions(prompt: str, phrase: str) -> list[re.Match[str]]:
    """Matches whole words, ignoring case, spacing and trailing punctuation."""
    stripped = phrase.strip().rstrip(".,;:!?") or phrase
    words = [re.sub(_APOSTROPHE, _APOSTROPHE, re.escape(word)) for word in stripped.split()]
    article = rf"{words.pop(0)}\s+" if len(words) > 1 and words[0].lower() in _ARTICLES else ""
    name = r"\s+".join(words)
    pattern = f"(?<!{_LETTER}){article}(?P<name>{name})(?!{_LETTER})"
    return list(re.finditer(pattern, prompt, re.IGNORECASE))
