from types import SimpleNamespace

import numpy as np
import pytest
import torch
from skimage import data

from annotation import tiny_models
from annotation.synthetic_videos import make_sliding_square
from boxrt import InputError, ModelError
from boxrt.annotation.captioner import Captioner
from boxrt.perception.boxes import Detection, compute_iou
from boxrt.perception.detectors import _ClosedSetDetector, load_detector
from boxrt.perception.trackers import AssignmentTracker, MaskTracker

CPU = torch.device("cpu")
FRAME = make_sliding_square(1)[0]


def make_detection(x, phrase="a dog", y=0.4):
    return Detection(phrase, 1, np.array([x, y, x + 0.05, y + 0.2]))


class StubDetector:
    """Returns preset detections, indexed by the frame's first pixel value."""

    def __init__(self, detections_by_frame):
        self.detections_by_frame = detections_by_frame

    def detect_phrases(self, frame, phrases):
        return self.detections_by_frame[frame.flat[0]]


def track_left_edges(detections_by_frame):
    frames = np.arange(len(detections_by_frame), dtype=np.uint8).reshape(-1, 1, 1, 1)
    tracker = AssignmentTracker(StubDetector(detections_by_frame))
    return tracker(frames, detections_by_frame[0])[..., 0]


def test_assignment_keeps_identities_of_fast_crossing_objects():
    x_positions = np.arange(0.1, 0.8, 0.09)
    detections_by_frame = [
        [make_detection(x), make_detection(0.85 - x)][:: 1 if frame_index % 2 == 0 else -1]
        for frame_index, x in enumerate(x_positions)
    ]
    np.testing.assert_allclose(
        track_left_edges(detections_by_frame), [x_positions, 0.85 - x_positions]
    )


def test_assignment_interpolates_only_short_gaps():
    first, second, third = map(make_detection, (0.1, 0.16, 0.24))
    detections_by_frame = [[first], [], [], [second], [], [], [], [third]]
    np.testing.assert_allclose(
        track_left_edges(detections_by_frame), [[0.1, 0.12, 0.14, 0.16, *[np.nan] * 4]]
    )


@pytest.mark.parametrize("other", [make_detection(0.1, "a cat"), make_detection(0.6)])
def test_assignment_rejects_other_phrases_and_distant_boxes(other):
    np.testing.assert_allclose(track_left_edges([[make_detection(0.1)], [other]]), [[0.1, np.nan]])


@pytest.fixture(scope="module")
def grounding_directory(tmp_path_factory):
    return tiny_models.save_grounding_dino(tmp_path_factory.mktemp("grounding"))


def load_detector_with_outputs(directory, *predictions):
    """Load a detector whose output for each query is overwritten with (tokens, logit, box)."""
    detector = load_detector(directory, CPU)

    def override_outputs(model, inputs, outputs):
        tokens = np.array(tiny_models.VOCABULARY)[outputs.input_ids[0]]
        outputs.logits[0, :, : len(tokens)] = -9
        for query, (matched_tokens, logit, box) in enumerate(predictions):
            outputs.logits[0, query, np.flatnonzero(np.isin(tokens, matched_tokens))] = logit
            outputs.pred_boxes[0, query] = torch.tensor(box)

    detector._model.register_forward_hook(override_outputs)
    return detector


def test_grounding_extracts_phrases_from_the_caption(grounding_directory):
    detector = load_detector_with_outputs(
        grounding_directory,
        (["red", "dog"], 1, (0.3, 0.5, 0.2, 0.4)),
        (["##ball"], 2, (0.8, 0.8, 0.1, 0.1)),
        (["dog"], 0, (0.3, 0.5, 0.2, 0.41)),  # a duplicate of the first detection
        (["[CLS]", ".", "[SEP]"], 3, (0.5, 0.5, 1, 1)),
    )
    ball, dog = detector.detect_all(FRAME, "A red dog chases the football.")
    assert (ball.phrase, dog.phrase) == ("football", "red dog")
    np.testing.assert_allclose(dog.box, [0.2, 0.3, 0.4, 0.7], atol=1e-6)


def test_grounding_returns_the_requested_phrases(grounding_directory):
    detector = load_detector_with_outputs(
        grounding_directory,
        (["##ball"], 2, (0.8, 0.8, 0.1, 0.1)),
        (["dog"], 1, (0.3, 0.5, 0.2, 0.4)),
        (["park"], -1, (0.5, 0.5, 1, 1)),
    )
    detections = detector.detect_phrases(FRAME, ["A red dog", "the park.", "football"])
    assert [detection.phrase for detection in detections] == ["football", "A red dog"]


def test_grounding_truncates_a_long_caption(grounding_directory):
    detector = load_detector_with_outputs(grounding_directory, (["dog"], 1, (0.3, 0.5, 0.2, 0.4)))
    detections = detector.detect_all(FRAME, "dog" + " park" * 99)
    assert [detection.phrase for detection in detections] == ["dog"]


def test_closed_set_detector_allows_one_phrase_per_class():
    model = SimpleNamespace(config=SimpleNamespace(id2label={0: "car", 1: "dog"}))
    detector = _ClosedSetDetector(model, None)
    detector.detect_all = lambda frame: [make_detection(0.1, "car"), make_detection(0.5, "dog")]
    detections = detector.detect_phrases(FRAME, ["a red car"] * 2)
    assert [detection.phrase for detection in detections] == ["a red car"]
    with pytest.raises(
        InputError, match="'a red car' and 'a blue car' both map to the class 'car'"
    ):
        detector.detect_phrases(FRAME, ["a red car", "a blue car"])


def test_caption_excludes_the_prompt(tmp_path):
    assert set(Captioner(tiny_models.save_llava(tmp_path), CPU)(FRAME).split()) == {"dog"}


def test_wrong_architecture_is_rejected(tmp_path):
    name = tiny_models.save_clip(tmp_path)
    for load in load_detector, Captioner, MaskTracker:
        with pytest.raises(ModelError, match="cannot load the"):
            load(name, CPU)


@pytest.mark.slow
def test_pretrained_sam2_tracks_two_photos():
    frames = np.full((3, 240, 400, 3), 230, np.uint8)
    ground_truth = np.zeros((2, 3, 4))
    table, cat = data.coffee()[::5, ::5], data.chelsea()[::4, :360:4]  # without the wall beside it
    for frame_index, frame in enumerate(frames):
        placements = (table, 20 + 60 * frame_index, 10), (cat, 250, 150 - 20 * frame_index)
        for index, (photo, x, y) in enumerate(placements):
            height, width, _ = photo.shape
            frame[y : y + height, x : x + width] = photo
            ground_truth[index, frame_index] = np.divide(
                [x, y, x + width, y + height], [400, 240, 400, 240]
            )
    initial_detections = [Detection("a photo", 1, box) for box in ground_truth[:, 0]]
    tracker = MaskTracker("facebook/sam2.1-hiera-small", CPU)
    assert compute_iou(tracker(frames, initial_detections), ground_truth).min() > 0.9


@pytest.mark.slow
def test_closed_set_detector_matches_the_class_name_in_a_phrase():
    detector = load_detector("facebook/detr-resnet-50", CPU)
    detections = detector.detect_phrases(data.coffee(), ["a Cup of coffee", "a hot dog"])
    assert [detection.phrase for detection in detections] == ["a Cup of coffee"]
    with pytest.raises(InputError, match="'a cupboard' contains none of the detector's"):
        detector.detect_phrases(data.coffee(), ["a cupboard"])
