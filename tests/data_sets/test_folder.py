import json
from dataclasses import replace

import numpy as np
import pytest

from annotation.synthetic_videos import make_sliding_square, write_test_video
from boxrt import InputError
from boxrt.data import open_data
from boxrt.data.folder import FolderData, write_clip
from boxrt.data.shapes import ShapesDataset

VERSION_1_LABELS = """{
  "version": 1,
  "caption": "a café",
  "origin": {"boxes": "from the file gt.txt"},
  "objects": [{"phrase": "a cup", "boxes": [[0, 0.25, 0.5, 1.5], null]}]
}"""


@pytest.fixture
def labels_path(tmp_path):
    clip = ShapesDataset("test")[0]
    short_clip = replace(clip, name="a", frames=clip.frames[:2], boxes=clip.boxes[:2])
    write_clip(tmp_path, short_clip, fps=4, origin={})
    return tmp_path / "a.json"


def test_clips_round_trip(tmp_path):
    clips = [replace(clip, name=f"x/v1.{clip.name}") for clip in ShapesDataset("test")[:3]]
    clips[0].boxes[3, 0] = np.nan
    for clip in clips:
        write_clip(tmp_path, clip, fps=4, origin={"boxes": "drawn"})
    (tmp_path / "x/._v1.json").write_bytes(b"macOS metadata")
    for loaded, clip in zip(open_data(tmp_path, "train")[:], clips, strict=True):
        assert (loaded.name, loaded.caption) == (clip.name, clip.caption)
        assert loaded.phrases == clip.phrases
        np.testing.assert_allclose(loaded.boxes, clip.boxes, atol=1e-4)
        errors = np.abs(loaded.frames.astype(int) - clip.frames)
        assert errors.mean() < 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_labels_load(labels_path, encoding):
    labels_path.write_text(VERSION_1_LABELS, encoding, newline="\r\n")
    [clip] = FolderData(labels_path.parent)
    assert (clip.caption, clip.phrases) == ("a café", ("a cup",))
    np.testing.assert_array_equal(clip.boxes, [[[0, 0.25, 0.5, 1.5]], [[np.nan] * 4]])


def test_symlinked_directories_are_included(labels_path, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for name in "one", "two":
        (root / name).symlink_to(labels_path.parent)
    assert [clip.name for clip in FolderData(root)] == ["one/a", "two/a"]


def test_clip_without_objects_loads(labels_path):
    labels_path.write_text(json.dumps({"version": 1, "caption": "sky", "objects": []}))
    assert FolderData(labels_path.parent)[0].boxes.shape == (2, 0, 4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version"),
        ('"caption"', '"prompt"', "caption: Field required"),
        ('"origin"', '"caption": "again", "origin"', "'caption' occurs twice"),
        ("null]", "null,]", "as JSON"),
        ("0.5, 1.5", "32, 64", r"objects\[0\].boxes\[0\]: .* looks like pixels"),
        ("0.5, 1.5", "0.5, 0.1", r"objects\[0\].boxes\[0\]"),
        ("0.5, 1.5", "0.5, NaN", r"objects\[0\].boxes\[0\]"),
        ("0.5, 1.5", "0.5", r"objects\[0\].boxes\[0\]"),
    ],
)
def test_invalid_labels_raise_on_open(labels_path, old, new, message):
    labels_path.write_text(VERSION_1_LABELS.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=rf"a\.json: .*{message}"):
        FolderData(labels_path.parent)


def test_box_count_must_match_frame_count(labels_path):
    labels_path.write_text(VERSION_1_LABELS.replace(", null", ""), "utf-8")
    with pytest.raises(InputError, match="1 boxes, but the video has 2 frames"):
        FolderData(labels_path.parent)[0]


@pytest.mark.parametrize(
    ("degrees", "vflip", "message"), [(90, False, "rotation of 90"), (0, True, "mirroring")]
)
def test_video_with_display_matrix_is_rejected(labels_path, degrees, vflip, message):
    write_test_video(
        labels_path.with_suffix(".mp4"),
        make_sliding_square(2),
        configure_stream=lambda stream: stream.set_display_rotation(degrees, vflip=vflip),
    )
    with pytest.raises(InputError, match=rf"a\.mp4 has a display {message}"):
        FolderData(labels_path.parent)[0]


def test_corrupt_or_missing_video_error_names_the_file(labels_path):
    labels_path.with_suffix(".mp4").write_bytes(b"")
    with pytest.raises(InputError, match=r"cannot decode .*a\.mp4"):
        FolderData(labels_path.parent)[0]
    labels_path.with_suffix(".mp4").unlink()
    with pytest.raises(InputError, match=r"a\.mp4 is missing"):
        FolderData(labels_path.parent)
    with pytest.raises(InputError, match="no clips in"):
        FolderData(labels_path.parent / "missing")
