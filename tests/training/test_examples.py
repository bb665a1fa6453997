from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from boxrt import InputError, Request, Track
from boxrt.data import LabelledClip
from boxrt.runtime.prepared_request import prepare_request
from boxrt.training.config import Stage, TrainingConfig
from boxrt.training.examples import TrainingDataset, encode_boxes, fill_slots, select_dropout

BOX = (0.25, 0.25, 0.75, 0.5)
GREY_CLIP = LabelledClip(
    "grey",
    np.full((2, 64, 64, 3), 128, np.uint8),
    "a red ball",
    ("a red ball",),
    np.tile(np.float32(BOX), (2, 1, 1)),
)


@pytest.fixture(scope="module")
def preprocessor(make_source_model):
    return make_source_model().preprocessor


def sample_batch(preprocessor, batch_size, data=(GREY_CLIP,), **stage):
    """Return the global batch of step 0."""
    stages = [Stage(steps=1, rate=1, warm_up=0, frames=2, **stage)]
    dataset = TrainingDataset(
        data, preprocessor, TrainingConfig(batch_size=batch_size, stages=stages)
    )
    return default_collate([dataset[0, index] for index in range(batch_size)])


def test_conditioning_dropout_probabilities(preprocessor):
    batch = sample_batch(preprocessor, 1000, self_tracking=False)
    has_no_boxes = ~batch.active.any((1, 2))
    has_no_text = (batch.prompt_ids == preprocessor.prompt_tokenizer.tokenize("")).all(1)
    fractions = [
        x.float().mean() for x in (has_no_boxes, has_no_text, batch.first_frame_mask[:, 0])
    ]
    assert fractions == pytest.approx([0.25, 0.1, 0.5], abs=0.04)
    assert has_no_boxes[has_no_text].all()
    assert not batch.first_frame_mask[:, 1].any()
    assert batch.timestep.tolist() == list(range(1000))


@pytest.mark.parametrize(
    ("no_boxes_share", "no_text_share", "run_version", "expected"),
    [
        # The fractions with only text, with only boxes, and with neither.
        (0.1, 0.1, 2, (0.05, 0.05, 0.05)),
        (0.2, 0.5, 2, (0.1, 0.4, 0.1)),
        (0.8, 0.9, 2, (0.1, 0.2, 0.7)),
        (1, 0.8, 2, (0.2, 0, 0.8)),
        (0.4, 0, 2, (0.4, 0, 0)),
        (0, 0.4, 2, (0, 0.4, 0)),
        (0.1, 0.1, 1, (0, 0, 0.1)),
        (0.2, 0.5, 1, (0, 0.3, 0.2)),
    ],
)
def test_dropout_leaves_text_without_boxes_except_in_version_1_runs(
    no_boxes_share, no_text_share, run_version, expected
):
    config = TrainingConfig(no_boxes_share=no_boxes_share, no_text_share=no_text_share)
    counts = Counter(select_dropout((n + 0.5) / 100, config, run_version) for n in range(100))
    assert [counts[x] / 100 for x in [(False, True), (True, False), (True, True)]] == list(expected)


def test_shapes_recipe_has_examples_with_text_and_no_boxes(preprocessor):
    config = TrainingConfig.load(Path(__file__).parents[2] / "examples/train_shapes.toml")
    dataset = TrainingDataset([GREY_CLIP], preprocessor, config)
    batch = default_collate([dataset[step, 0] for step in range(100)])
    has_text = (batch.prompt_ids != preprocessor.prompt_tokenizer.tokenize("")).any(1)
    assert set(has_text[~batch.active.any((1, 2))].tolist()) == {False, True}


def test_noise_shift_moves_the_median_timestep(preprocessor):
    batch = sample_batch(preprocessor, 100, noise_shift=3)
    assert batch.timestep.median() == pytest.approx(750, abs=10)


def test_self_tracking_outlines_boxes_except_on_a_conditioning_frame(preprocessor):
    batch = sample_batch(preprocessor, 24, soft_share=1)
    outline_mask = torch.zeros(64, 64, dtype=torch.bool)
    outline_mask[15:33, 15:49], outline_mask[17:31, 17:47] = True, False
    for frames, values, active, first_frame_mask in zip(
        batch.frames, batch.boxes, batch.active, batch.first_frame_mask, strict=True
    ):
        expected = torch.tensor(GREY_CLIP.frames)
        expected[(active[:, 0] & ~first_frame_mask)[:, None, None] & outline_mask] = (
            (values[0, 0, 4:7] * 255).round().byte()
        )
        assert torch.equal(frames, expected)
    colors = batch.boxes[batch.active[:, 0, 0], 0, 0, 4:7]
    assert len(colors.unique(dim=0)) == len(colors) > 12
    assert (sample_batch(preprocessor, 8, self_tracking=False).frames == 128).all()


def test_soft_box_margins_follow_beta_1_8():
    boxes, colors = np.full((5000, 1, 4), 0.5, np.float32), np.zeros((1, 3), np.float32)
    values, _ = encode_boxes(boxes, colors, 0.8, np.random.default_rng(0))
    margins, hard = (values[:, 0, :4] - 0.5) * (-1, -1, 1, 1), values[:, 0, 7] == 1
    assert hard.mean() == pytest.approx(0.2, abs=0.02)
    assert (margins[hard] == 0).all()
    soft = margins[~hard]
    assert (soft.min(), soft.max()) == (pytest.approx(0, abs=1e-3), 0.5)  # clamped at the border
    assert soft.mean(0) == pytest.approx(1 / 9, abs=0.005)
    assert np.median(soft) == pytest.approx(1 - 0.5 ** (1 / 8), abs=0.003)
    assert np.corrcoef(soft.T) == pytest.approx(np.eye(4), abs=0.06)


def test_box_encoding_matches_generation(preprocessor):
    batch = sample_batch(preprocessor, 4, soft_share=0)
    values = next(x for x in batch.boxes if x.any())
    track = Track({0: BOX, 1: BOX}, color=values[0, 0, 4:7].tolist())
    assert torch.equal(
        values,
        prepare_request(preprocessor, Request("", [track], num_frames=2)).inputs.tensors["boxes"],
    )


def test_offscreen_box_is_clamped_and_nan_box_is_inactive(preprocessor):
    boxes = np.float32([[[-0.5, 0.25, -0.25, 0.5]], [[np.nan] * 4]])
    batch = sample_batch(preprocessor, 8, [replace(GREY_CLIP, boxes=boxes)], soft_share=0)
    assert batch.boxes[batch.active][:, :4].unique(dim=0).tolist() == [[0, 0.25, 0, 0.5]]
    assert not batch.active[:, 1].any()
    assert batch.boxes.isfinite().all()


def test_excess_objects_are_randomly_subsampled():
    boxes, rng = np.linspace(0, 1, 40, dtype=np.float32).reshape(1, 10, 4), np.random.default_rng(0)
    selections = [set(fill_slots(boxes, 8, rng)[0, :, 0]) for _ in range(9)]
    assert {len(x) for x in selections} == {8}
    assert len(set.union(*selections)) == 10


def test_each_epoch_is_a_new_permutation(preprocessor):
    data = [replace(GREY_CLIP, frames=np.full_like(GREY_CLIP.frames, level)) for level in range(8)]
    first, second = (
        sample_batch(preprocessor, 16, data, self_tracking=False).frames[:, 0, 0, 0, 0].view(2, 8)
    )
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(8))
    assert not torch.equal(first, second)


def test_long_caption_is_truncated(preprocessor):
    ids = sample_batch(preprocessor, 4, [replace(GREY_CLIP, caption="red " * 500)]).prompt_ids
    assert (ids == preprocessor.prompt_tokenizer.tokenize("red " * 22)).all(1).any()


def test_short_clips_are_skipped_until_the_failure_limit(preprocessor):
    short_clip = replace(GREY_CLIP, name="short", frames=GREY_CLIP.frames[:1])
    with pytest.warns(UserWarning, match="skipped a clip: the clip 'short' has 1 frames"):
        batch = sample_batch(preprocessor, 4, [short_clip, GREY_CLIP])
    assert batch.frames.shape == (4, 2, 64, 64, 3)
    with pytest.raises(InputError, match=r"consecutive clips failed to load.*'short'"):
        sample_batch(preprocessor, 1, [short_clip])
