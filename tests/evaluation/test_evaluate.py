import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import boxrt
from annotation import tiny_models
from boxrt.data.folder import write_clip
from boxrt.data.shapes import ShapeScene, ShapesDataset
from boxrt.evaluation.judge import Judge
from boxrt.evaluation.protocol import evaluate
from boxrt.evaluation.report import Report, Scores
from boxrt.scene import schedule

EVAL_ARGS = "eval", "--model", "shapes", "--steps", 1, "--frames", 3, "--guidance", 1, "--clips", 2
BLOCK_BOXES = np.linspace([0.05, 0.6, 0.35, 0.9], [0.6, 0.1, 0.9, 0.4], 16)[:, None]
BLOCK_CLIP = ShapeScene(("block",), ("red",), "white", BLOCK_BOXES).render("block")


@pytest.fixture
def recorded_requests(shapes, monkeypatch):
    """Record requests in a stub `generate_batch` that repeats the first frame, or a black one."""
    recorded = []

    def generate_batch(batch):
        recorded.extend(batch)
        still_frames = (
            np.array(request.first_frame or Image.new("RGB", (64, 64))) for request in batch
        )
        return [boxrt.Video(np.stack([frame] * 16), 8, 0) for frame in still_frames]

    monkeypatch.setattr(shapes, "generate_batch", generate_batch)
    return recorded


def test_boxes_increase_the_bundled_model_map(shapes):
    report = evaluate(
        shapes, [BLOCK_CLIP], Judge.load(), rows=["text", "boxes"], num_inference_steps=4
    )
    text, boxes, ground_truth = report.scores.values()
    assert text.map < 0.2 < 0.6 < boxes.map <= ground_truth.map


def test_rows_differ_only_in_conditioning(shapes, recorded_requests):
    evaluate(shapes, [BLOCK_CLIP, BLOCK_CLIP], Judge.load(), seed=5, control="adapter")
    assert [request.options["seed"] for request in recorded_requests] == [5, 6] * 5
    assert {request.prompt for request in recorded_requests} == {BLOCK_CLIP.caption}
    text, boxes, frame, both, no_soft = rows = recorded_requests[::2]
    has_first_frame = [request.first_frame is not None for request in rows]
    assert has_first_frame == [False, False, True, True, False]
    assert np.array_equal(both.first_frame, BLOCK_CLIP.frames[0])
    assert (text.scene, frame.scene, both.scene) == (None, None, boxes.scene)
    with_soft, without_soft = (
        schedule(request.scene, 16, image_size=(64, 64)) for request in (boxes, no_soft)
    )
    assert with_soft.active.all()
    assert (
        np.flatnonzero(with_soft.hard).tolist()
        == np.flatnonzero(without_soft.active).tolist()
        == [0, 15]
    )
    np.testing.assert_allclose(without_soft.boxes[[0, -1]], BLOCK_BOXES[[0, -1]], atol=1e-6)


def test_conditioning_first_frame_is_not_scored(shapes, recorded_requests):
    assert evaluate(shapes, [BLOCK_CLIP], Judge.load(), rows=["frame"]).scores["frame"].map == 0


def test_invalid_clip_raises_before_generation(shapes, recorded_requests):
    long_caption_clip = replace(BLOCK_CLIP, name="long", caption="a red block " * 20)
    with pytest.raises(boxrt.InputError, match=r"clip 'long'.*tokens long"):
        evaluate(shapes, [BLOCK_CLIP] * 8 + [long_caption_clip], Judge.load())
    with pytest.raises(boxrt.InputError, match=r"row 'boxes'.*no first frame"):
        evaluate(shapes, [BLOCK_CLIP], Judge.load(), control="drag")
    assert recorded_requests == []


def test_clips_without_scored_objects_are_skipped(shapes, recorded_requests):
    offscreen_clip = replace(BLOCK_CLIP, boxes=BLOCK_CLIP.boxes + 0.8)
    report = evaluate(shapes, [offscreen_clip, BLOCK_CLIP], Judge.load(), rows=["text"])
    assert report.settings["clips"] == 1
    with pytest.raises(boxrt.InputError, match="no clip has an object that is visible"):
        evaluate(shapes, [offscreen_clip], Judge.load())


def test_gain_is_relative_to_the_baseline_row():
    map_by_row = {"text": 0, "boxes": 0.5, "frame": 0.1, "both": 0.4}
    report = Report(
        {}, {row: Scores(value, 0, 0, 0) for row, value in map_by_row.items()}, {}, None
    )
    assert list(map(report.compute_gain, map_by_row)) == [None, None, None, 4]
    assert "4.0x" in report.to_markdown()
    assert "The gain of '+ boxes' is undefined" in report.to_markdown()


def test_cli_prints_and_writes_every_row(run_cli, tmp_path):
    exit_code, stdout, _ = run_cli(*EVAL_ARGS, "-o", tmp_path / "new")
    assert (exit_code, stdout) == (0, (tmp_path / "new/results.md").read_text())
    assert "+ first frame and boxes" in stdout
    assert "FVD was not computed: it needs --i3d" in stdout
    results = json.loads((tmp_path / "new/results.json").read_text())
    assert list(results["rows"]) == ["text", "boxes", "frame", "both", "no-soft", "true"]
    assert list(results["not_computed"]) == ["CLIPSIM", "FVD"]
    assert np.array(Image.open(tmp_path / "new/sheet.png")).std() > 10


def test_directory_dataset_is_scored_with_the_specified_models(run_cli, tmp_path):
    for clip in ShapesDataset("test", 2):
        write_clip(tmp_path / "dataset", clip, fps=4, origin={})
    tiny_models.save_i3d(tmp_path / "i3d.pt")
    exit_code, stdout, _ = run_cli(
        *EVAL_ARGS,
        *("--rows", "both", "--data", tmp_path / "dataset", "-o", tmp_path / "out"),
        *(
            "--detector",
            tiny_models.save_grounding_dino(tmp_path / "dino"),
            "--tracker",
            "assignment",
        ),
        *("--clip-model", tiny_models.save_clip(tmp_path / "clip"), "--i3d", tmp_path / "i3d.pt"),
    )
    assert (exit_code, "not computed" in stdout) == (0, False)
    both, ground_truth = json.loads((tmp_path / "out/results.json").read_text())["rows"].values()
    assert both["fvd"] > 0
    assert both["clipsim"] != ground_truth["clipsim"]
    assert ground_truth["map"] < 0.5  # the colour detector would exceed this; random weights cannot


def test_output_inside_the_dataset_is_rejected(run_cli, tmp_path):
    write_clip(tmp_path, BLOCK_CLIP, fps=4, origin={})
    exit_code, _, stderr = run_cli(
        *EVAL_ARGS, "--data", tmp_path, "--detector", "x", "-o", tmp_path / "out"
    )
    assert (exit_code, "choose a directory outside the dataset" in stderr) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", __file__], "cannot write"),
        (["--rows", "boxes,soft"], "choose from text, boxes"),
        (["--data", "missing"], "no clips in missing"),
        (["--detector", "custom"], "are for a directory"),
        (["--seed", -1], "seed"),
        (["--i3d", __file__], "cannot load the I3D file"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_model_loads(run_cli, arguments, message):
    exit_code, _, stderr = run_cli("eval", "--model", "no such model", *arguments)
    assert (exit_code > 0, message in stderr) == (True, True)
