"""A batch's prompts, boxes and first frames as tensors, and the networks that encode them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import CLIPTextModel

from boxrt.families.unet3d.adapters import AdapterEncoder
from boxrt.families.unet3d.image_input import ImageEncoder, ImageInput, append_frame_positions
from boxrt.families.unet3d.vae import Vae
from boxrt_kernels.regions import Regions


class ConditioningInputs(NamedTuple):
    """An input that the model or the control method does not use is None."""

    prompt_ids: Tensor  # [batch, tokens]
    negative_ids: Tensor | None = None
    # For an adapter.
    boxes: Tensor | None = None  # [batch, frames, slots, values]
    active: Tensor | None = None  # [batch, frames, slots]
    phrase_ids: Tensor | None = None  # [batch, objects, tokens]; LVD only
    # For phrase control; see `Regions`.
    region_boxes: Tensor | None = None
    region_words: Tensor | None = None
    # For I2VGen-XL.
    first_frame: Tensor | None = None  # uint8 [batch, height, width, 3]
    first_frame_noise: Tensor | None = None  # [batch, channels, h, w], for sampling its latent
    frame_positions: Tensor | None = None  # [batch, frames], from 0 to 1
    fps: Tensor | None = None  # [batch, 1], all equal


class Conditioning(NamedTuple):
    """The U-Net's encoded inputs. With guidance, the negative branch's rows come first."""

    text: Tensor  # [branches x batch, tokens, channels]
    box_tokens: Tensor | None = None  # [branches x batch, frames, slots, channels]
    regions: Regions | None = None
    image: ImageInput | None = None


@dataclass(frozen=True)
class ConditioningEncoder:
    text: CLIPTextModel
    vae: Vae
    boxes: AdapterEncoder | None
    image: ImageEncoder | None

    def __call__(self, inputs: ConditioningInputs) -> Conditioning:
        """The negative branch has empty slots, no regions, and a zero image embedding."""
        present = {name: x for name, x in inputs._asdict().items() if x is not None}
        inputs = ConditioningInputs(**{name: x.to(self.text.device) for name, x in present.items()})
        return Conditioning(
            self._encode_text(inputs),
            self._encode_boxes(inputs),
            _get_regions(inputs),
            self._encode_image(inputs),
        )

    def _encode_text(self, inputs: ConditioningInputs) -> Tensor:
        ids = inputs.prompt_ids
        if inputs.negative_ids is not None:
            ids = torch.cat([inputs.negative_ids, ids])
        states = self.text(ids, output_hidden_states=self.image is not None)
        text: Tensor = states.last_hidden_state
        if self.image is not None:  # I2VGen-XL uses CLIP's penultimate layer
            text = self.text.final_layer_norm(states.hidden_states[-2])
        return text

    def _encode_boxes(self, inputs: ConditioningInputs) -> Tensor | None:
        if self.boxes is None or inputs.boxes is None:
            return None
        arguments = [inputs.boxes, inputs.active]
        if (ids := inputs.phrase_ids) is not None:
            arguments.append(self.text(ids.flatten(0, 1)).pooler_output.unflatten(0, ids.shape[:2]))
        return _prepend_negative(inputs, self.boxes(*arguments), self.boxes.null)

    def _encode_image(self, inputs: ConditioningInputs) -> ImageInput | None:
        images, noise, positions = (
            inputs.first_frame,
            inputs.first_frame_noise,
            inputs.frame_positions,
        )
        if self.image is None or images is None or noise is None or positions is None:
            return None
        assert inputs.fps is not None
        latents = torch.stack(list(map(self.vae.encode, images, noise)))
        embeddings = _prepend_negative(inputs, self.image(images))
        return ImageInput(append_frame_positions(latents, positions), embeddings, inputs.fps[0])


def _get_regions(inputs: ConditioningInputs) -> Regions | None:
    boxes, token_masks = inputs.region_boxes, inputs.region_words
    if boxes is None or token_masks is None:
        return None
    return Regions(_prepend_negative(inputs, boxes), _prepend_negative(inputs, token_masks))


def _prepend_negative(
    inputs: ConditioningInputs, positive: Tensor, fill: Tensor | None = None
) -> Tensor:
    """If there is a negative branch, prepend its rows, filled with `fill` or with zeros."""
    if inputs.negative_ids is None:
        return positive.clone()  # an exported graph's output cannot alias its input
    negative = torch.zeros_like(positive) if fill is None else fill.expand_as(positive)
    return torch.cat([negative, positive])
