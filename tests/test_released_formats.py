"""Files that commit 1c86826 wrote still open and give the same results.

These tests use only the public API and the CLI, so a refactoring never has to change them.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from accelerate.state import AcceleratorState

import boxrt
from boxrt import Scene, Soft, Track
from boxrt.data import open_data

ARCHIVE = Path(__file__).parent / "data/released_v1/samples.tar.xz"


@pytest.fixture(autouse=True)
def extract_samples(tmp_path, monkeypatch):
    """Into each test's own working directory, because resuming modifies them."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_generates_stored_frames(runtime, name, control, sampler=None):
    prompt = "a red ball and a blue block"
    # Drag composites overlapping boxes differently from the released code.
    scene = "separate.json" if control == "drag" else "fractions.json"
    video = runtime.generate(
        prompt, scene, "first_frame.png", control=control, sampler=sampler, seed=1
    )
    expected = np.load(f"expected/{name}-{control}.npy")
    # Another CPU may round a pixel to the adjacent uint8 level.
    np.testing.assert_allclose(video.frames.astype(int), expected, atol=1, err_msg=control)


def read_losses(path):
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=1)


def test_scene_files_load_every_field():
    ball = Track({0: (0.1, 0.2, 0.4, 0.6), -1: (0.5, 0.1, 0.9, 0.5)}, phrase="a red ball")
    block = Track({0: (0.6, 0.5, 0.9, 0.9), -1: Soft(0.1, 0.5, 0.6, 1)}, phrase="a blue block")
    assert Scene.load("fractions.json") == Scene([ball, block])
    tracks = [
        Track({0: (10, 20, 40, 60)}, path=[(80, 30), (150, 70)], color=(0.9, 0.2, 0.1)),
        Track({0: Soft(100, 0, 200, 50), 2: None}, phrase="un éléphant"),
    ]
    expected = Scene(tracks, units="pixels", canvas=(200, 100), margin="random")
    assert Scene.load("pixels.json") == expected


def test_control_module_generates_stored_frames():
    runtime = boxrt.load("base_model", adapter="module_run", device="cpu")
    # Not dpmsolver++, which now applies the base model's "leading" spacing that 1c86826 ignored.
    # Only bundles and trained pipelines from that commit keep its timesteps.
    assert_generates_stored_frames(runtime, "module_run", "adapter", sampler="ddim")


def test_trained_pipeline_loads_its_defaults_and_generates_stored_frames():
    runtime = boxrt.load("pipeline_run", device="cpu")
    expected = json.loads(Path("pipeline_run/boxrt.json").read_text())
    del expected["version"]
    assert {name: getattr(runtime.defaults, name) for name in expected} == expected
    assert_generates_stored_frames(runtime, "pipeline_run", "phrase")


@pytest.mark.parametrize(
    ("name", "control_methods"),
    [
        ("boximator_bundle", ["adapter", "drag"]),
        ("lvd_bundle", ["adapter", "phrase", "drag"]),
        ("phrase_bundle", ["phrase", "drag"]),
    ],
    ids=["boximator", "lvd", "phrase"],
)
def test_bundle_generates_stored_frames_with_each_control_method(name, control_methods):
    runtime = boxrt.load(name, device="cpu")
    for control in control_methods:
        assert_generates_stored_frames(runtime, name, control)


def test_dataset_reads_its_labels_and_frames():
    clips = list(open_data("dataset", "train"))
    assert [(clip.name, clip.caption, clip.phrases) for clip in clips] == [
        ("square.gif-0000", "a red block", ("an object",)),
        ("square.gif-0001", "a red block", ("an object",)),
    ]
    pixel_boxes = np.concatenate([clip.boxes[:, 0] for clip in clips]) * (48, 32, 48, 32)
    expected = [(left, 8, left + 16, 24) for left in range(0, 14, 2)] + [(np.nan,) * 4]
    np.testing.assert_allclose(pixel_boxes, expected, atol=0.01)
    # FFmpeg's conversion from YUV rounds differently on each instruction set.
    frames = np.array([clip.frames for clip in clips], int)
    np.testing.assert_allclose(frames, np.load("expected/dataset.npy"), atol=3)


def test_annotation_resumes_without_restoring_a_removed_clip(run_cli):
    for path in Path("dataset").glob("square.gif-0000.*"):
        path.unlink()
    inputs = "videos", "--captions", "captions", "--tracks", "tracks", "--frames", 4
    exit_code, _, stderr = run_cli("annotate", *inputs, "-o", "dataset")
    assert (exit_code, stderr) == (0, "")
    assert [clip.name for clip in open_data("dataset", "train")] == ["square.gif-0001"]


@pytest.mark.parametrize("name", ["module_run", "pipeline_run"])
def test_training_resumes_with_the_stored_losses(run_cli, name):
    """The loss of step 3 depends on the restored weights, and that of step 4 on the optimizer."""
    AcceleratorState._reset_state(reset_partial_state=True)  # an earlier test may have set bf16
    inputs = "--model", "base_model", "--data", "dataset", "--config", f"{name}.toml"
    exit_code, stdout, stderr = run_cli("train", *inputs, "--cpu", "-o", name)
    assert exit_code == 0, stderr
    assert "after step 2 of 4" in stdout
    expected = read_losses(f"expected/{name}-losses.csv")
    np.testing.assert_allclose(read_losses(f"{name}/losses.csv"), expected, rtol=1e-3)
