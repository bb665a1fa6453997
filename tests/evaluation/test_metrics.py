import numpy as np
import pytest
import scipy.linalg
import torch
from transformers import CLIPModel, CLIPProcessor

from annotation import tiny_models
from boxrt.data import LabelledClip
from boxrt.data.shapes import ShapesDataset
from boxrt.evaluation.case import EvaluationCase
from boxrt.evaluation.precision import DetectionEvaluator
from boxrt.evaluation.quality import ClipSimilarity, I3dFeatures, compute_frechet_distance
from boxrt.perception.boxes import TrackedObject, compute_iou
from boxrt.perception.color_detector import find_color_box

LEFT, RIGHT, NAN_BOX = (0, 0, 0.4, 0.4), (0.6, 0.6, 1, 1), (np.nan,) * 4


def make_case(*objects):
    """Each object is a tuple of a phrase and three boxes, one per frame."""
    boxes = np.stack([boxes for _, *boxes in objects], axis=1).astype(np.float32)
    phrases = tuple(phrase for phrase, *_ in objects)
    return EvaluationCase.from_clip(
        LabelledClip("a", np.zeros((3, 8, 8, 3), np.uint8), "", phrases, boxes), 0
    )


def compute_metrics(ground_truth, predictions, frames=(0, -1)):
    evaluator = DetectionEvaluator(frames)
    tracked_objects = [
        TrackedObject(name, 1 - rank / 10, np.array(boxes))
        for rank, (name, *boxes) in enumerate(predictions)
    ]
    evaluator.add(make_case(*ground_truth), tracked_objects)
    return evaluator.compute_metrics()


def make_static_object(phrase, box):
    return phrase, box, box, box


DOG, CAT = make_static_object("dog", LEFT), make_static_object("cat", RIGHT)


def test_ground_truth_scores_1_and_no_detections_score_0():
    assert compute_metrics([DOG, CAT], [CAT, DOG]) == pytest.approx((1, 1, 1, 1))
    assert compute_metrics([DOG, CAT], []) == (0, 0, 0, 0)


def test_box_matches_at_thresholds_below_its_iou():
    predictions = [make_static_object("dog", (0, 0, 0.4, 0.4 * 0.72))]
    assert compute_metrics([DOG], predictions) == pytest.approx((0.5, 1, 0, 0.72))


def test_swapped_objects_score_0():
    predictions = [make_static_object("dog", RIGHT), make_static_object("cat", LEFT)]
    assert compute_metrics([DOG, CAT], predictions) == (0, 0, 0, 0)


def test_missed_object_lowers_recall():
    assert compute_metrics([DOG, CAT], [DOG]) == pytest.approx([0.5] * 4, abs=0.01)


def test_one_detection_matches_at_most_one_object():
    assert compute_metrics([DOG, DOG], [DOG]) == pytest.approx([0.5] * 4, abs=0.01)


def test_higher_confidence_false_positive_lowers_precision():
    predictions = [make_static_object("dog", RIGHT), DOG]
    assert compute_metrics([DOG], predictions) == pytest.approx((0.5, 0.5, 0.5, 1))


def test_incomplete_track_counts_as_a_miss():
    assert compute_metrics([DOG], [("dog", LEFT, NAN_BOX, LEFT)]) == pytest.approx((0, 0, 0, 1))


def test_detecting_an_unscored_object_is_not_a_false_positive():
    occluded = "dog", RIGHT, NAN_BOX, RIGHT
    predictions = [make_static_object("dog", RIGHT), DOG]
    assert compute_metrics([DOG, occluded], predictions) == pytest.approx((1, 1, 1, 1))


def test_always_visible_objects_have_slot_priority():
    leaving, lost = ("a", LEFT, LEFT, (1.2, 0, 1.6, 1)), ("b", LEFT, LEFT, NAN_BOX)
    mixed = make_case(leaving, lost, make_static_object("c", (2, 2, 3, 3)), DOG)
    assert (mixed.controlled_indices.tolist(), mixed.scored_indices.tolist()) == ([3, 0], [3])
    assert make_case(leaving, *[DOG] * 9).controlled_indices.tolist() == list(range(1, 9))


def test_color_detector_matches_the_ground_truth_box():
    clip = next(clip for clip in ShapesDataset("test") if clip.caption.startswith("a red block on"))
    assert compute_iou(find_color_box("red", clip.frames[0]), clip.boxes[0, 0]) > 0.85
    assert compute_iou(find_color_box("blue", clip.frames[0]), clip.boxes[0, 0]) == 0


def test_frechet_distance_matches_the_sqrtm_formula():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(50, 6)) @ rng.normal(size=(6, 6)), rng.normal(1, 2, (70, 6))
    p, q = np.cov(a.T), np.cov(b.T)
    covariance_term = np.trace(p + q - 2 * scipy.linalg.sqrtm(p @ q).real)
    mean_term = np.sum((a.mean(0) - b.mean(0)) ** 2)
    assert compute_frechet_distance(a, b) == pytest.approx(mean_term + covariance_term)
    small_sample = rng.normal(size=(3, 400))
    assert compute_frechet_distance(small_sample, small_sample + 0.5) == pytest.approx(100)


@pytest.mark.filterwarnings("error")
def test_i3d_loads_from_torchscript_without_warnings(tmp_path):
    extract_features = I3dFeatures(tiny_models.save_i3d(tmp_path / "i3d.pt"), torch.device("cpu"))
    frames = np.full((2, 4, 4, 3), (10, 20, 30), np.uint8)
    assert extract_features(frames).tolist() == [10, 20, 30]


def test_clip_similarity_is_the_mean_cosine(tmp_path):
    name, clip = tiny_models.save_clip(tmp_path), ShapesDataset("test")[0]
    model, processor = CLIPModel.from_pretrained(name), CLIPProcessor.from_pretrained(name)
    outputs = model(**processor(list(clip.frames), [clip.caption], return_tensors="pt"))
    expected = (outputs.logits_per_text / model.logit_scale.exp()).mean().item()
    similarity = ClipSimilarity(name, torch.device("cpu"))
    assert similarity(clip.frames, clip.caption) == pytest.approx(expected, abs=1e-6)
    assert -1 <= similarity(clip.frames, "a red ball " * 50) <= 1
