import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from skimage import data

from annotation import tiny_models
from annotation.synthetic_videos import find_left_edges, make_sliding_square, write_test_video
from boxrt.annotation.run import AnnotationPipeline
from boxrt.annotation.settings import AnnotationSettings
from boxrt.data.folder import FolderData, list_visible_files
from boxrt.perception.boxes import compute_iou

ARGS_WITHOUT_TRACKS = "annotate", "videos", "--captions", "captions", "--frames", "4"
ANNOTATE_ARGS = *ARGS_WITHOUT_TRACKS, "--tracks", "mot"


@pytest.fixture(autouse=True)
def add_video(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def add(name, frames=None):
        """Write a video, its caption and its MOT file, whose frames and pixels are 1-based."""
        write_test_video(
            tmp_path / "videos" / name, make_sliding_square(24) if frames is None else frames
        )
        rows = (f"{index + 1},1,{index + 1},17,16,16,1,-1,-1,-1\n" for index in range(24))
        for directory, text in ("captions", "a square slides\n"), ("mot", "".join(rows)):
            path = (tmp_path / directory / name).with_suffix(".txt")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    add("a.mp4")
    return add


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in list_visible_files(directory)}


def test_caption_and_track_files_produce_clips(run_cli, add_video, tmp_path):
    add_video("trip/b.MOV")
    exit_code, stdout, _ = run_cli(*ANNOTATE_ARGS, "-o", "dataset")
    assert exit_code == 0
    assert "dataset: 6 clips in all; 0 of 2 videos skipped" in stdout
    clip = FolderData("dataset")[4]
    assert (clip.name, clip.caption) == ("trip/b.MOV-0001", "a square slides")
    assert find_left_edges(clip.frames) == [8, 10, 12, 14]
    expected = [[x, 16, x + 16, 32] for x in (8, 10, 12, 14)]
    np.testing.assert_allclose(clip.boxes[:, 0] * (64, 48, 64, 48), expected, atol=0.01)
    assert json.loads((tmp_path / "dataset/trip/b.MOV-0001.json").read_text())["origin"] == {
        "video": "trip/b.MOV, frames 8 to 14",
        "caption": "from the file b.txt",
        "phrases": "from the file b.txt",
        "boxes": "from the file b.txt",
    }


def test_invalid_videos_are_reported_and_skipped(run_cli, add_video, tmp_path):
    for name in "corrupt", "empty_caption", "no_caption", "bad_tracks":
        add_video(f"{name}.mp4")
    add_video("still.mp4", make_sliding_square(24, step=0))
    (tmp_path / "videos/corrupt.mp4").write_bytes(b"not a video")
    (tmp_path / "videos/._a.mp4").write_bytes(b"macOS metadata")
    (tmp_path / "captions/empty_caption.txt").write_text("\n")
    (tmp_path / "captions/no_caption.txt").unlink()
    (tmp_path / "mot/bad_tracks.txt").write_text("1,1,900,500,80,80,1,-1,-1,-1\n")
    exit_code, stdout, stderr = run_cli(*ANNOTATE_ARGS, "-o", "dataset")
    assert exit_code == 0
    assert "still.mp4: 3 below min_motion" in stdout
    assert "3 clips in all; 4 of 6 videos skipped" in stdout
    assert "corrupt.mp4: skipped: cannot decode the video" in stderr
    assert "empty_caption.txt is empty" in stderr
    assert "captions/no_caption.txt is missing" in stderr
    assert "bad_tracks.mp4: skipped: the tracks do not match" in stderr

    add_video("corrupt.mp4")
    assert "corrupt.mp4: 3 kept" in run_cli(*ANNOTATE_ARGS, "-o", "dataset")[1]


def test_invalid_track_row_skips_only_that_video(run_cli, add_video, tmp_path):
    add_video("b.mp4")
    (tmp_path / "mot/a.txt").write_text("1,1,9,9,16,16\n1,1,8,8,16,16\n")
    _, stdout, stderr = run_cli(*ANNOTATE_ARGS, "-o", "dataset")
    assert "a.mp4: skipped: id 1 has two boxes on frame 1" in stderr
    assert "b.mp4: 3 kept" in stdout


def test_fractional_tracks_are_rejected(run_cli, tmp_path):
    (tmp_path / "mot/a.txt").write_text("1,1,0.7,0.6,0.5,0.5,1\n")
    assert "provide boxes in pixels of that frame" in run_cli(*ANNOTATE_ARGS, "-o", "dataset")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows non-UTF-8 file names")
def test_non_utf8_file_name_skips_only_that_video(add_video, tmp_path):
    add_video(os.fsdecode(b"\xe9.mp4"))
    directories = [tmp_path / name for name in ("videos", "dataset", "captions", "mot")]
    pipeline = AnnotationPipeline(
        *directories[:2], AnnotationSettings(num_frames=4), *directories[2:]
    )
    errors = [result.error for result in pipeline]
    assert errors == [None, "the file name is not valid UTF-8; rename the file"]


def test_dataset_inside_the_input_directory_is_excluded(run_cli):
    run_cli(*ANNOTATE_ARGS, "-o", "videos/first")
    assert "0 of 1 videos skipped" in run_cli(*ANNOTATE_ARGS, "-o", "second")[1]


def test_cvat_labels_become_phrases_and_keyframes_are_interpolated(run_cli, tmp_path):
    format_box = (
        '<box frame="{}" xtl="{}" ytl="16" xbr="{}" ybr="32" outside="{}" keyframe="1"/>'.format
    )
    keyframes = format_box(0, 0, 16, 0) + format_box(10, 10, 26, 0) + format_box(11, 11, 27, 1)
    track = f'<track id="0" label="a square">{keyframes}</track>'
    (tmp_path / "captions/a.xml").write_text(f"<annotations>{track}</annotations>")
    _, stdout, _ = run_cli(*ARGS_WITHOUT_TRACKS, "--tracks", "captions", "-o", "dataset")
    assert "2 kept, 1 with no objects" in stdout
    clip = FolderData("dataset")[1]
    assert clip.phrases == ("a square",)
    np.testing.assert_allclose(clip.boxes[:, 0, 0] * 64, [8, 10, np.nan, np.nan], atol=0.01)


def test_caption_with_bom_and_crlf_is_normalized(run_cli, tmp_path):
    (tmp_path / "captions/a.txt").write_bytes("\ufeff un carré\r\nglisse\r\n".encode())
    run_cli(*ANNOTATE_ARGS, "-o", "dataset")
    assert FolderData("dataset")[0].caption == "un carré glisse"


KILL_DURING_WRITE_SCRIPT = """
import os, pathlib, signal, sys
from boxrt.cli import main
replace = pathlib.Path.replace
def replace_or_kill(source, target):
    assert "torch" not in sys.modules, "replaced stages must not import torch"
    if target.name == "a.mp4-0001.json":
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(source, target)
pathlib.Path.replace = replace_or_kill
main()
"""


def test_killed_run_resumes_to_an_identical_dataset(run_cli, tmp_path):
    killed = subprocess.run(
        [sys.executable, "-c", KILL_DURING_WRITE_SCRIPT, *ANNOTATE_ARGS, "-o", "dataset"]
    )
    assert killed.returncode == -signal.SIGKILL
    assert len(FolderData("dataset")) == 1
    assert "a.mp4: 2 kept" in run_cli(*ANNOTATE_ARGS, "-o", "dataset")[1]
    run_cli(*ANNOTATE_ARGS, "-o", "uninterrupted")
    assert read_files(tmp_path / "dataset") == read_files(tmp_path / "uninterrupted")


def test_rerun_preserves_edited_and_deleted_clips(run_cli, add_video, tmp_path):
    run_cli(*ANNOTATE_ARGS, "-o", "videos/dataset")
    directory = tmp_path / "videos/dataset"
    edited = directory / "a.mp4-0000.json"
    edited.write_text(edited.read_text().replace("square", "block"))
    for path in directory.glob("a.mp4-0001.*"):
        path.unlink()
    before = read_files(directory)
    assert "a.mp4: already annotated" in run_cli(*ANNOTATE_ARGS, "-o", "videos/dataset")[1]
    assert read_files(directory) == before

    add_video("a.mp4", make_sliding_square(24, step=2))
    _, _, stderr = run_cli(*ANNOTATE_ARGS, "-o", "videos/dataset")
    assert "changed after its clips were written" in stderr
    assert read_files(directory) == before


def test_settings_cannot_change_once_clips_exist(run_cli):
    exit_code, _, stderr = run_cli(*ANNOTATE_ARGS, "-o", "dataset", "--min-motion", 0.9)
    assert (exit_code, "no clip was kept" in stderr) == (2, True)
    assert run_cli(*ANNOTATE_ARGS, "-o", "dataset")[0] == 0
    exit_code, _, stderr = run_cli(*ANNOTATE_ARGS, "-o", "dataset", "--fps", 8)
    assert (exit_code, "was created with fps 4" in stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "captions"], "contains files that `boxrt annotate` did not create"),
        (["-o", "."], "it contains the input videos"),
        (["-o", "captions/a.txt/dataset"], "cannot write"),
        (["-o", "dataset", "--detector", "custom"], "--tracks takes the place of"),
        (["-o", "dataset", "--captioner", "custom"], "--captions takes the place of"),
        (["-o", "dataset", "--fps", 0], "fps: "),
        (["-o", "dataset", "--tracks", "missing"], "missing is not a directory"),
    ],
)
def test_invalid_arguments_are_rejected(run_cli, tmp_path, arguments, message):
    before = read_files(tmp_path)
    base = ARGS_WITHOUT_TRACKS if "--tracks" in arguments else ANNOTATE_ARGS
    exit_code, _, stderr = run_cli(*base, *arguments)
    assert (exit_code, message in stderr) == (2, True)
    assert read_files(tmp_path) == before


def test_all_stages_run_with_the_default_architectures(run_cli, tmp_path, capsys):
    captioner, detector, tracker = (
        save(tmp_path / save.__name__)
        for save in (tiny_models.save_llava, tiny_models.save_grounding_dino, tiny_models.save_sam2)
    )
    models = "--captioner", captioner, "--detector", detector, "--tracker", tracker
    capsys.readouterr()  # discards the progress bars of saving the models
    exit_code, _, stderr = run_cli(
        "annotate", "videos", "-o", "dataset", "--frames", 3, "--fps", 1, *models
    )
    assert (exit_code, stderr) == (0, "")
    [clip] = FolderData("dataset")
    assert set(" ".join([clip.caption, *clip.phrases]).split()) == {"dog"}
    assert not np.isnan(clip.boxes).all((1, 2)).any()
    origin = json.loads((tmp_path / "dataset/a.mp4-0000.json").read_text())["origin"]
    assert origin["caption"] == f"model-labelled by {captioner}"
    assert origin["boxes"] == f"model-labelled by {detector}, tracked by {tracker}"


def test_pretrained_detr_tracks_a_cup_during_a_pan(run_cli, tmp_path):
    x_offsets = [0, 100]
    write_test_video(
        tmp_path / "videos/a.mp4", [data.coffee()[:, x : x + 400] for x in x_offsets], fps=4
    )
    models = "--detector", "facebook/detr-resnet-50", "--tracker", "assignment"
    options = "--frames", 2, "--captions", "captions", "--phrase", "a cup of coffee"
    assert run_cli("annotate", "videos", "-o", "dataset", *models, *options)[0] == 0
    [clip] = FolderData("dataset")
    assert clip.phrases == ("a cup of coffee",)
    expected_boxes = np.array([[170 - x, 17, min(410 - x, 400), 305] for x in x_offsets]) / 400
    assert compute_iou(clip.boxes[:, 0], expected_boxes).min() > 0.8
