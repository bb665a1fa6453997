"""The sample videos generated at each checkpoint, to monitor training."""

from contextlib import suppress

from boxrt.data import Dataset, LabelledClip
from boxrt.data.clip import crop_clip
from boxrt.errors import InputError
from boxrt.evaluation.case import EvaluationCase
from boxrt.families.unet3d.preprocessor import UNetPreprocessor
from boxrt.request import Request, Video
from boxrt.training.examples import truncate_caption

_MIN_DISPLAY_SIZE = 256  # smaller videos are upscaled, so that the overlay does not obscure them


def build_sample_requests(
    data: Dataset, preprocessor: UNetPreprocessor, count: int
) -> list[Request]:
    """Build requests from the first `count` clips. Invalid clips are skipped without a warning."""
    requests = []
    for index in range(min(count, len(data))):
        with suppress(InputError):
            requests.append(_build_request(data[index], preprocessor, seed=index))
    return requests


def _build_request(clip: LabelledClip, preprocessor: UNetPreprocessor, seed: int) -> Request:
    """Use the clip's caption, and its ground truth boxes on the first and last frames."""
    assert preprocessor.control is not None
    defaults = preprocessor.defaults
    clip = crop_clip(
        clip, defaults.width, defaults.height, min(defaults.num_frames, len(clip.frames))
    )
    tracks = EvaluationCase.from_clip(clip, seed).build_scene().tracks[: preprocessor.control.slots]
    prompt = truncate_caption(clip.caption, preprocessor.prompt_tokenizer)
    return Request(prompt, tracks or None, seed=seed, control="adapter")


def overlay_boxes(video: Video) -> Video:
    return video.with_boxes(max(1, _MIN_DISPLAY_SIZE // max(video.frames.shape[1:3])))
