from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxrt import InputError, Soft, Track, Video
from boxrt.perception.scoring import score_video
from boxrt.scene.importers import read_tracks
from scoring.rendered_videos import ORANGE, PINK, make_video, render_frames

LEFT, RIGHT, LOWER = (0, 4, 16, 20), (60, 4, 76, 20), (30.25, 24, 50, 38)


@pytest.fixture
def video():
    """The first object ignores its boxes, and the second is absent."""
    tracks = [Track({0: LEFT, -1: RIGHT}, phrase="a café table"), Track({1: LOWER, 3: LOWER})]
    return make_video(tracks, (ORANGE, LEFT, LEFT))


def read_coco_boxes(coco, track_id):
    """Return xywh by file name."""
    return {
        coco.imgs[annotation["image_id"]]["file_name"]: annotation["bbox"]
        for annotation in coco.anns.values()
        if annotation["track_id"] == track_id
    }


def test_coco_contains_the_requested_boxes_without_a_margin(video, tmp_path):
    coco = COCO(video.save_labels(tmp_path / "labels.json"))
    assert coco.dataset["info"]["box_source"] == "requested"
    assert [(image["width"], image["height"]) for image in coco.imgs.values()] == [(80, 40)] * 5
    assert read_coco_boxes(coco, 1) == {f"{i:04d}.png": [15 * i, 4, 16, 16] for i in range(5)}
    assert read_coco_boxes(coco, 2) == {f"{i:04d}.png": [30.25, 24, 19.75, 14] for i in (1, 2, 3)}
    assert len(coco.getAnnIds(catIds=coco.getCatIds(catNms=["a café table"]))) == 5
    assert len(coco.getAnnIds(catIds=coco.getCatIds(catNms=["object"]))) == 3


def test_coco_contains_the_tracked_boxes_if_a_score_is_given(video, tmp_path):
    coco = COCO(video.save_labels(tmp_path / "labels.json", score_video(video)))
    assert coco.dataset["info"]["box_source"] == "tracked"
    assert list(read_coco_boxes(coco, 1).values()) == [[0, 4, 16, 16]] * 5
    assert read_coco_boxes(coco, 2) == {}


def test_coco_evaluation_accepts_the_file(video, tmp_path):
    coco = COCO(video.save_labels(tmp_path / "labels.json"))
    results = coco.loadRes([annotation | {"score": 1} for annotation in coco.anns.values()])
    evaluation = COCOeval(coco, results, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_objects_with_one_phrase_share_a_category(tmp_path):
    tracks = [Track({0: LEFT}, phrase=phrase) for phrase in ("a dog", "a cat", "a dog")]
    coco = COCO(make_video(tracks).save_labels(tmp_path / "labels.json"))
    assert [category["name"] for category in coco.cats.values()] == ["a dog", "a cat"]
    assert [annotation["category_id"] for annotation in coco.anns.values()] == [1, 2, 1]


def test_importer_reads_mot_back(video, tmp_path):
    recording = read_tracks(video.save_labels(tmp_path / "gt.txt"))
    assert recording.ids == (1, 2)
    expected = video.requested_boxes.boxes * (80, 40, 80, 40)
    assert_allclose(recording.boxes_at(range(5)), expected)


def test_mot_is_a_numeric_table_whose_last_column_is_the_source(video, tmp_path):
    requested, tracked = (
        np.loadtxt(video.save_labels(tmp_path / "gt.txt", score), delimiter=",", comments=None)
        for score in (None, score_video(video))
    )
    assert_array_equal(requested[-1], [5, 1, 61, 5, 16, 16, 1, 1, 1, 0])
    assert_array_equal(tracked[-1], [5, 1, 1, 5, 16, 16, 1, 1, 1, 1])


def test_soft_boxes_are_marked_as_ignored_unless_tracked(tmp_path):
    video = make_video([{0: LEFT, 1: LEFT, -1: Soft(0, 0, 40, 40)}], (PINK, LEFT, LEFT))
    for score, expected in (None, [0, 0, 1, 1, 1]), (score_video(video), [0] * 5):
        coco = COCO(video.save_labels(tmp_path / "labels.json", score))
        assert [annotation["iscrowd"] for annotation in coco.anns.values()] == expected
        table = np.loadtxt(video.save_labels(tmp_path / "gt.txt", score), delimiter=",")
        assert_array_equal(1 - table[:, 6], expected)


def test_boxes_are_clipped_to_the_frame(tmp_path):
    video = make_video([{0: (-32, 4, -16, 20), -1: LEFT}])
    coco = COCO(video.save_labels(tmp_path / "labels.json"))
    assert read_coco_boxes(coco, 1) == {"0003.png": [0, 4, 8, 16], "0004.png": [0, 4, 16, 16]}


def test_invalid_arguments_write_nothing(video, tmp_path):
    with pytest.raises(InputError, match=r"suffix must be \.json for COCO or \.txt"):
        video.save_labels(tmp_path / "labels.xml")
    with pytest.raises(InputError, match="create the directory"):
        video.save_labels(tmp_path / "absent/labels.json")
    with pytest.raises(InputError, match="no requested boxes"):
        Video(render_frames(), 4, 0).save_labels(tmp_path / "labels.json")
    score = score_video(video)
    for invalid_score in replace(score, boxes=score.boxes[:, :1]), True:
        with pytest.raises(InputError, match=r"score: .* result of score_video for this video"):
            video.save_labels(tmp_path / "labels.json", invalid_score)
    assert list(tmp_path.iterdir()) == []
