"""Training examples: clip sampling, conditioning dropout, soft boxes and self-tracking outlines.

An example depends only on the seed, the step and its index in the global batch. Resuming therefore
needs no RNG state, and results do not depend on how a batch is split across processes.
"""

import warnings
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxrt.data import Dataset, LabelledClip
from boxrt.data.clip import crop_clip
from boxrt.errors import InputError
from boxrt.families.unet3d.boximator import BOX_VALUES
from boxrt.families.unet3d.preprocessor import UNetPreprocessor
from boxrt.families.unet3d.tokenizer import PromptTokenizer
from boxrt.training.config import RUN_VERSION, TrainingConfig

type _Floats = NDArray[np.float32]

_SHUFFLE_STREAM, _EXAMPLE_STREAM = range(2)  # independent RNG streams
_MAX_CONSECUTIVE_FAILURES = 10
_LINE_WIDTH_DIVISOR = 64  # an outline's width is the frame's shorter side divided by this
_MIN_LINE_WIDTH = 2  # pixels; the VAE does not preserve the colour of a thinner line


class TrainingExample(NamedTuple):
    """One example. A collated batch has the same fields, with a leading batch axis."""

    frames: Tensor  # uint8 [frames, height, width, 3]
    prompt_ids: Tensor
    boxes: Tensor  # [frames, slots, values]
    active: Tensor  # [frames, slots]
    first_frame_mask: Tensor  # [frames]: true at index 0 if the first frame is conditioning
    timestep: Tensor
    noise: Tensor  # [channels, frames, h, w]


class TrainingDataset(torch.utils.data.Dataset[TrainingExample]):
    """Indexed by (step, index in the global batch)."""

    def __init__(
        self,
        data: Dataset,
        preprocessor: UNetPreprocessor,
        config: TrainingConfig,
        run_version: int = RUN_VERSION,
    ) -> None:
        self._data, self._preprocessor, self._config = data, preprocessor, config
        self._run_version = run_version

    def __getitem__(self, index: tuple[int, int]) -> TrainingExample:
        (step, batch_index), preprocessor, config = index, self._preprocessor, self._config
        assert preprocessor.control is not None
        rng = np.random.default_rng([_EXAMPLE_STREAM, step, batch_index, config.seed])
        stage, _ = config.locate_step(step)
        num_frames = stage.frames or preprocessor.defaults.num_frames
        clip = self._load_clip(step * config.batch_size + batch_index, num_frames, rng)

        drops_text, drops_boxes = select_dropout(rng.random(), config, self._run_version)
        caption = (
            "" if drops_text else truncate_caption(clip.caption, preprocessor.prompt_tokenizer)
        )
        object_boxes = clip.boxes[:, :0] if drops_boxes else clip.boxes
        boxes = fill_slots(object_boxes, preprocessor.control.slots, rng)
        colors = rng.random((preprocessor.control.slots, 3), np.float32)
        values, active = encode_boxes(boxes, colors, stage.soft_share, rng)

        has_first_frame = rng.random() < config.first_frame_share and num_frames > 1
        first_frame_mask = (np.arange(num_frames) == 0) & has_first_frame
        frames = clip.frames
        if stage.self_tracking:
            frames = draw_outlines(frames, boxes, colors)
            # At inference the first frame is a user's image, which has no outlines.
            frames[first_frame_mask] = clip.frames[first_frame_mask]

        # Stratify noise levels across the batch, which reduces the gradient's variance.
        noise_level = (batch_index + rng.random()) / config.batch_size
        noise_level = stage.noise_shift * noise_level / (1 + (stage.noise_shift - 1) * noise_level)
        timestep = int(noise_level * preprocessor.scheduler.config.num_train_timesteps)
        channels, _, h, w = preprocessor.descriptor.geometry.get_latent_shape(preprocessor.defaults)
        return TrainingExample(
            frames=torch.from_numpy(frames),
            prompt_ids=preprocessor.prompt_tokenizer.tokenize(caption),
            boxes=torch.from_numpy(values),
            active=torch.from_numpy(active),
            first_frame_mask=torch.from_numpy(first_frame_mask),
            timestep=torch.tensor(timestep),
            noise=torch.from_numpy(rng.standard_normal((channels, num_frames, h, w), np.float32)),
        )

    def _load_clip(
        self, sample_index: int, num_frames: int, rng: np.random.Generator
    ) -> LabelledClip:
        """Load and crop a clip. A corrupt or short clip is skipped, so that training continues."""
        defaults, errors = self._preprocessor.defaults, []
        for attempt in range(sample_index, sample_index + _MAX_CONSECUTIVE_FAILURES):
            epoch, position = divmod(attempt, len(self._data))
            index = int(_shuffle_indices(len(self._data), epoch, self._config.seed)[position])
            try:
                clip = crop_clip(
                    self._data[index], defaults.width, defaults.height, num_frames, rng
                )
            except InputError as error:
                errors.append(error)
                continue
            for reason in errors:
                warnings.warn(f"skipped a clip: {reason}", stacklevel=1)
            return clip
        raise InputError(
            f"data: {_MAX_CONSECUTIVE_FAILURES} consecutive clips failed to load: {errors[0]}"
        )


def select_dropout(draw: float, config: TrainingConfig, run_version: int) -> tuple[bool, bool]:
    """Return whether to drop the text and the boxes, for a uniform `draw` in [0, 1).

    Each is dropped in its own interval, and their overlap trains the negative branch. The text's
    interval covers at most the first half of the boxes', so the module sees text without boxes.
    """
    offset = 0 if run_version == 1 else max(0, config.no_text_share - config.no_boxes_share / 2)
    return draw < config.no_text_share, (draw - offset) % 1 < config.no_boxes_share


def truncate_caption(caption: str, prompt_tokenizer: PromptTokenizer) -> str:
    """Drop trailing words until `caption` fits the tokenizer's maximum length."""
    tokenizer, max_length = prompt_tokenizer.tokenizer, prompt_tokenizer.length
    words = caption.split()[:max_length]
    while len(tokenizer(" ".join(words), verbose=False).input_ids) > max_length:
        words.pop()
    return " ".join(words)


@lru_cache(maxsize=2)
def _shuffle_indices(clip_count: int, epoch: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng([_SHUFFLE_STREAM, epoch, seed]).permutation(clip_count)


def fill_slots(boxes: _Floats, slot_count: int, rng: np.random.Generator) -> _Floats:
    """Assign a random subset of objects to slots. Return [frames, slots, 4], with NaN if empty.

    Clamping turns a box outside the frame into a segment of the frame's border.
    """
    selected = boxes[:, rng.permutation(boxes.shape[1])[:slot_count]].clip(0, 1)
    padding = (0, 0), (0, slot_count - selected.shape[1]), (0, 0)
    return np.pad(selected, padding, constant_values=np.nan)


def encode_boxes(
    boxes: _Floats, colors: _Floats, soft_probability: float, rng: np.random.Generator
) -> tuple[_Floats, NDArray[np.bool_]]:
    """Return the box encoder's inputs. Each side of a soft box expands by a Beta(1, 8) sample."""
    active = ~np.isnan(boxes[..., 0])
    is_soft = rng.random((*active.shape, 1)) < soft_probability
    margins = rng.beta(1, 8, boxes.shape) * (-1, -1, 1, 1)
    values = np.empty((*active.shape, BOX_VALUES), np.float32)
    values[..., :4] = (boxes + is_soft * margins).clip(0, 1)
    values[..., 4:7], values[..., 7:] = colors, ~is_soft
    values[~active] = 0
    return values, active


def draw_outlines(frames: NDArray[np.uint8], boxes: _Floats, colors: _Floats) -> NDArray[np.uint8]:
    """Return a copy of `frames` with each box outlined in its slot's colour."""
    _, height, width, _ = frames.shape
    line_width = max(_MIN_LINE_WIDTH, round(min(height, width) / _LINE_WIDTH_DIVISOR))
    y, x = np.ogrid[0.5:height, 0.5:width]
    output = frames.copy()
    for frame, slot in np.argwhere(~np.isnan(boxes[..., 0])):
        x0, y0, x1, y1 = boxes[frame, slot] * (width, height, width, height)
        signed_distance = np.minimum(np.minimum(x - x0, x1 - x), np.minimum(y - y0, y1 - y))
        on_outline = (-line_width / 2 <= signed_distance) & (signed_distance < line_width / 2)
        output[frame, on_outline] = np.rint(colors[slot] * 255)
    return output
