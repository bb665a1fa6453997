import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import Sam2VideoModel

from annotation import tiny_models
from boxrt.perception import DEFAULT_TRACKER
from boxrt.perception.boxes import Detection
from boxrt.perception.mask_tracker import MaskTracker
from boxrt.perception.scoring import score_video
from scoring.rendered_videos import ORANGE, SIZE, make_video, use_unusual_torch_defaults

LEFT, RIGHT = (5, 5, 20, 20), (50, 10, 75, 35)


@pytest.fixture(scope="module")
def sam_directory(tmp_path_factory):
    return tiny_models.save_sam2(tmp_path_factory.mktemp("sam"))


@pytest.fixture
def override_logits(monkeypatch):
    """Make the random model's mask of each object equal to that object's prompt."""

    def override(mask_logit):
        forward = Sam2VideoModel.forward

        def forward_with_prompt_masks(model, session, **options):
            output = forward(model, session, **options)
            masks = output.pred_masks = torch.full((len(session.obj_ids), 1, 64, 64), -10.0)
            for index, prompts in session.point_inputs_per_obj.items():
                (prompt,) = prompts.values()
                x0, y0, x1, y1 = prompt["point_coords"].flatten().int()
                masks[index, :, y0:y1, x0:x1] = mask_logit
            return output

        monkeypatch.setattr(Sam2VideoModel, "forward", forward_with_prompt_masks)

    return override


def test_each_object_starts_on_the_frame_of_its_first_box(sam_directory, override_logits):
    override_logits(10)
    score = score_video(make_video([{4: LEFT}, {3: RIGHT}], tracker=sam_directory), device="cpu")
    expected = np.full((5, 2, 4), np.nan)
    expected[4:, 0], expected[3:, 1] = LEFT, RIGHT
    assert_allclose(score.boxes * SIZE, expected)


@pytest.mark.parametrize(
    ("mask_logit", "objects", "is_tracked"),
    [(10, [], True), (0.9, [(ORANGE, RIGHT, RIGHT)], True), (0.9, [], False)],
)
def test_unstable_mask_without_a_visible_outline_is_background(
    sam_directory, override_logits, mask_logit, objects, is_tracked
):
    override_logits(mask_logit)
    score = score_video(make_video([{-1: RIGHT}], *objects, tracker=sam_directory), device="cpu")
    assert (score.mean_iou > 0) == is_tracked


def test_detections_are_never_rejected_as_background(sam_directory, override_logits):
    override_logits(0.9)
    frames, detection = make_video([]).frames[:1], Detection("a dog", 1, np.divide(RIGHT, SIZE))
    boxes = MaskTracker(sam_directory, torch.device("cpu"))(frames, [detection])
    assert_allclose(boxes[0, 0] * SIZE, RIGHT, atol=1)


def test_result_is_independent_of_torch_defaults(sam_directory, monkeypatch):
    logits, forward = [], Sam2VideoModel.forward

    def record_logits(*arguments, **options):
        output = forward(*arguments, **options)
        logits.append(output.object_score_logits)
        return output

    monkeypatch.setattr(Sam2VideoModel, "forward", record_logits)
    video = make_video([{3: LEFT}], (ORANGE, LEFT, RIGHT))
    score_video(video, tracker=sam_directory, device="cpu")
    with use_unusual_torch_defaults():
        score_video(video, tracker=f"{sam_directory}/", device="cpu")  # a new name is loaded anew
    torch.testing.assert_close(logits[:2], logits[2:])


def test_default_tracker_is_announced_and_loaded_once(sam_directory, hub, capsys):
    shutil.copytree(sam_directory, hub.get_remote(DEFAULT_TRACKER))
    video = make_video([{-1: LEFT}], tracker=None)
    assert score_video(video, device="cpu").tracker == DEFAULT_TRACKER
    assert f"Downloading the tracker from {DEFAULT_TRACKER}" in capsys.readouterr().err
    hub.evict("model.safetensors")
    hub.requests.clear()
    score_video(video, device="cpu")
    assert hub.requests == []
