"""Runs hold out clips, and evaluation excludes those that they trained on."""

import json
import os
import shutil

import pytest

import boxrt
from boxrt import InputError, ModelError
from boxrt.data import open_data
from boxrt.data.splits import SplittableData
from boxrt.evaluation.held_out import exclude_training_clips
from boxrt.evaluation.judge import Judge
from boxrt.evaluation.protocol import evaluate
from boxrt.families.unet3d.checkpoint import Checkpoint
from boxrt.perception.color_detector import track_by_color
from boxrt_export.api import _write_training_record
from training.runs import write_dataset


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clips"), "abcd")


@pytest.fixture(scope="module")
def run(create_run, dataset):
    return create_run(dataset)


@pytest.fixture
def run_evaluation(run_cli, small_model, monkeypatch):
    monkeypatch.setattr(Judge, "load", lambda *_: Judge(track_by_color))
    return lambda *flags: run_cli("eval", "--model", small_model, "--rows", "boxes", *flags)


def read_validation_clips(run):
    return json.loads((run / "training.json").read_text())["validation_clips"]


def list_held_out_clips(directory, *weights):
    return exclude_training_clips(open_data(directory, "test"), *weights).names


def write_labels(directory, names):
    """Write a dataset that can be opened and split, but not decoded."""
    for name in names:
        (directory / f"{name}.json").write_text('{"version": 1, "caption": "a", "objects": []}')
        (directory / f"{name}.mp4").write_bytes(os.fsencode(name))
    return SplittableData(directory)


@pytest.mark.parametrize(
    ("clip_count", "fraction", "expected"),
    [(1, 0.05, 0), (2, 0.05, 1), (2, 0.99, 1), (60, 0.05, 3), (10, 0.5, 5), (10, 0, 0)],
)
def test_validation_split_has_the_fraction_but_never_every_clip(
    tmp_path, clip_count, fraction, expected
):
    data = write_labels(tmp_path, (f"one.mp4-{index:04}" for index in range(clip_count)))
    training, validation = data.split(data.choose_validation_clips(fraction))
    assert (len(training), len(validation)) == (clip_count - expected, expected)


def test_clips_of_one_video_stay_in_one_split(tmp_path):
    data = write_labels(tmp_path, (f"{x}.mov-{index:04}" for x in "abcde" for index in range(4)))
    assert len({name[0] for name in data.choose_validation_clips(0.4)}) == 2


def test_run_never_loads_its_validation_clips(run_training, dataset, tmp_path, monkeypatch):
    load_clip, loaded = SplittableData._load_clip, set()

    def record_clip(data, index):
        loaded.add(data.names[index])
        return load_clip(data, index)

    monkeypatch.setattr(SplittableData, "_load_clip", record_clip)
    output, settings = tmp_path / "run", "validation_fraction = 0.5"
    _, stdout, _ = run_training(output, "--steps", 1, data=dataset, settings=settings)
    assert "held out 2 of 4 clips" in stdout
    assert sorted(set("abcd") - loaded) == read_validation_clips(output)
    assert list_held_out_clips(dataset, output) == read_validation_clips(output)


def test_eval_scores_only_held_out_clips(run_evaluation, run, dataset):
    exit_code, stdout, _ = run_evaluation("--adapter", run, "--data", dataset)
    assert exit_code == 0
    assert {"excluded training clips 3", "clips 1"} <= set(stdout.split(", "))
    _, stdout, _ = run_evaluation("--data", dataset)
    assert ("excluded" in stdout, ", clips 4," in stdout) == (False, True)


def test_python_evaluation_scores_only_held_out_clips(small_model, run, dataset):
    runtime, data = boxrt.load(small_model, adapter=run, device="cpu"), open_data(dataset, "test")
    assert evaluate(runtime, data, Judge(track_by_color), rows=["boxes"]).settings["clips"] == 1


def test_bundle_carries_the_record(small_model, run, dataset, tmp_path):
    _write_training_record(Checkpoint.find(small_model, run), tmp_path)
    assert list_held_out_clips(dataset, tmp_path) == read_validation_clips(run)


def test_module_directory_carries_the_record(run, dataset, tmp_path):
    for module in run / "boximator", shutil.copytree(run / "boximator", tmp_path / "published"):
        assert list_held_out_clips(dataset, "shapes", module) == read_validation_clips(run)


def test_clips_are_excluded_after_copying_renaming_relabelling_and_growth(run, dataset, tmp_path):
    for path in dataset.iterdir():
        shutil.copyfile(path, tmp_path / f"old-{path.name}")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text().replace("red", "blue"))
    write_dataset(tmp_path, ["new"])
    [held_out] = read_validation_clips(run)
    assert list_held_out_clips(tmp_path, run) == ["new", f"old-{held_out}"]


def test_other_videos_with_the_same_names_and_labels_are_all_scored(run, dataset, tmp_path):
    other = shutil.copytree(dataset, tmp_path / "other")
    for path in write_dataset(tmp_path / "videos", ["a2", "b2", "c2", "d2"]).glob("*.mp4"):
        path.replace(other / path.name.replace("2", ""))
    assert list_held_out_clips(other, run) == list("abcd")


def test_fine_tuning_inherits_the_record(run_training, run, dataset, tmp_path):
    assert run_training(tmp_path / "tuned", "--adapter", run, "--steps", 1)[0] == 0
    assert list_held_out_clips(dataset, tmp_path / "tuned") == read_validation_clips(run)


def test_resuming_keeps_the_record_of_replaced_videos(run_training, run, dataset, tmp_path):
    output, data = (shutil.copytree(x, tmp_path / x.name) for x in (run, dataset))
    for path in data.glob("*.mp4"):
        path.write_bytes(b"replaced")
    assert run_training(output, data=data)[0] == 0
    assert list_held_out_clips(dataset, output) == read_validation_clips(run)


def test_single_clip_is_trained_on_and_not_scored(run_training, run_evaluation, tmp_path):
    data = write_dataset(tmp_path / "clips", "a")
    assert run_training(tmp_path / "run", "--steps", 1, data=data)[0] == 0
    exit_code, _, stderr = run_evaluation("--adapter", tmp_path / "run", "--data", data)
    assert (exit_code, "trained on every clip (1)" in stderr) == (2, True)


@pytest.mark.parametrize("adapter", ["run", "run/boximator"])
def test_version_1_run_excludes_its_whole_dataset(dataset, tmp_path, adapter):
    (tmp_path / "run/boximator").mkdir(parents=True)
    description = f"4 clips, with labels {SplittableData(dataset).checksum:08x}"
    (tmp_path / "run/training.json").write_text(json.dumps({"version": 1, "data": description}))
    with pytest.raises(InputError, match="trained on every clip"):
        list_held_out_clips(dataset, tmp_path / adapter)
    assert list_held_out_clips(write_dataset(tmp_path / "other", "x"), tmp_path / adapter) == ["x"]


@pytest.mark.parametrize("content", ["{", '{"version": 1, "fingerprints": 3}'])
def test_invalid_record_is_an_error(dataset, tmp_path, content):
    (tmp_path / "training_clips.json").write_text(content)
    with pytest.raises(ModelError, match=r"training_clips\.json"):
        list_held_out_clips(dataset, tmp_path)


def test_validation_clip_with_a_non_utf8_name_is_recorded(run_training, tmp_path):
    data, output = write_dataset(tmp_path / "clips", "ab"), tmp_path / "run"
    for path in list(data.iterdir()):
        path.rename(data / os.fsdecode(b"\xe9" + path.name.encode()))
    assert [run_training(output, "--steps", 1, data=data)[0] for _ in range(2)] == [0, 0]
    assert list_held_out_clips(data, output) == read_validation_clips(output)
