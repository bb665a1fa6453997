"""Captions a frame with a vision-language model that has a chat template."""

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from boxrt.perception.boxes import Frame
from boxrt.perception.pretrained import (
    guard_model_load,
    load_cached_first,
    load_processor,
    load_strict,
)

_INSTRUCTION = "Describe this picture in one short sentence that names its main objects."
_MAX_NEW_TOKENS = 50  # keeps captions within the 75-token limit of CLIP's text encoder


class Captioner:
    def __init__(self, name: str, device: torch.device) -> None:
        def load_from_source(source: str) -> None:
            self._processor = load_processor(source)
            content = [{"type": "image"}, {"type": "text", "text": _INSTRUCTION}]
            self._prompt = self._processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            self._model = load_strict(AutoModelForImageTextToText, source, device)

        with guard_model_load("captioner", name):
            load_cached_first(name, load_from_source)

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> str:
        inputs = self._processor(
            images=Image.fromarray(frame), text=self._prompt, return_tensors="pt"
        ).to(self._model.device, self._model.dtype)
        [token_ids] = self._model.generate(
            **inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False
        )
        caption_ids = token_ids[inputs["input_ids"].shape[1] :]
        return " ".join(self._processor.decode(caption_ids, skip_special_tokens=True).split())
