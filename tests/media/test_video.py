import errno
import os
import resource
from fractions import Fraction

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

from boxrt.errors import InputError
from boxrt.media import check_output
from boxrt.request import Video

COLORS = np.uint8([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0), (90, 60, 30)])


def make_solid_video(fps=4, width=16, height=16):
    return Video(np.broadcast_to(COLORS[:, None, None], (6, height, width, 3)), fps, seed=7)


def decode_video(path, pixel_format):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format=pixel_format) for frame in container.decode()])


@pytest.mark.parametrize(
    ("fps", "rate"), [(4, 4), (23.976, Fraction(2997, 125)), (24000 / 1001, Fraction(24000, 1001))]
)
def test_mp4_has_exact_size_frame_rate_and_duration(tmp_path, fps, rate):
    path = make_solid_video(fps, 384, 216).save(str(tmp_path / "clip.MP4"))
    assert path == tmp_path / "clip.MP4"
    assert decode_video(path, "rgb24").shape == (6, 216, 384, 3)
    with av.open(path) as container:
        [stream] = container.streams
        assert stream.average_rate == rate
        assert stream.duration * stream.time_base * rate == 6


def test_mp4_is_browser_compatible(tmp_path):
    path = make_solid_video().save(tmp_path / "clip.mp4")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    # Some players read the container's color tags, and others the stream's.
    assert b"colrnclx\0\1\0\1\0\1\0" in path.read_bytes()
    with av.open(path) as container:
        codec = container.streams[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        tags = (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range)
        assert tags == (1, 1, 1, 1)  # BT.709 three times, then limited range.


def test_mp4_colors_are_bt709(tmp_path):
    path = make_solid_video().save(tmp_path / "clip.mp4")
    # The standard's luma for the primaries, white and black; BT.601 gives 81, 145 and 41.
    assert_allclose(decode_video(path, "yuv420p")[:5, 0, 0], [63, 173, 32, 235, 16], atol=1)
    assert_allclose(decode_video(path, "rgb24"), make_solid_video().frames, atol=3)


def test_mp4_is_nearly_lossless(tmp_path):
    time, y, x, channel = np.ogrid[:8, :64, :64, :3]
    waves = 128 + 70 * np.sin(x / 3 + time) * np.cos(y / 4) + 30 * np.sin(y / 20 + 2 * channel)
    frames = waves.astype(np.uint8)
    decoded = decode_video(Video(frames, 8, 0).save(tmp_path / "clip.mp4"), "rgb24")
    mean_squared_error = np.mean((decoded - frames.astype(float)) ** 2)
    assert 10 * np.log10(255**2 / mean_squared_error) > 40


@pytest.mark.parametrize(
    ("name", "durations"),
    [("clip.gif", [30, 40, 30, 30, 40, 30]), ("clip.WebP", [33, 34, 33, 33, 34, 33])],
)
def test_animation_loops_and_preserves_colors_and_duration(tmp_path, name, durations):
    video = make_solid_video(30, 15, 9)
    with Image.open(video.save(tmp_path / name)) as image:
        assert image.info["loop"] == 0
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(image)]
    assert_array_equal(np.stack(frames), video.frames)
    assert [frame.info["duration"] for frame in frames] == durations


@pytest.mark.parametrize("name", ["still.mp4", "still.gif", "still.webp"])
def test_one_frame_can_be_saved(tmp_path, name):
    single_frame = make_solid_video().frames[:1]
    assert_allclose(
        decode_video(Video(single_frame, 4, 0).save(tmp_path / name), "rgb24"), single_frame, atol=3
    )


@pytest.mark.parametrize(
    ("video", "name", "message"),
    [
        (make_solid_video(width=15), "clip.mp4", "width and height must be even, got 15x16"),
        (make_solid_video(width=16386), "clip.mp4", "at most 16384, got 16386x16"),
        (make_solid_video(height=16384), "clip.webp", "at most 16383, got 16x16384"),
        (make_solid_video(width=65536), "clip.gif", "at most 65535, got 65536x16"),
        (make_solid_video(fps=60), "clip.gif", "at most 50 fps, got 60"),
        (make_solid_video(fps=120), "clip.webp", "at most 90 fps, got 120"),
        (make_solid_video(), "clip.avi", r"one of \.mp4, \.gif, \.webp"),
    ],
)
def test_rejected_save_keeps_existing_file(tmp_path, video, name, message):
    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(InputError, match=message):
        video.save(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "width"), [("a.mp4", 16384), ("a.webp", 16383), ("a.gif", 65535)])
def test_largest_accepted_width_can_be_encoded(tmp_path, name, width):
    path = Video(np.zeros((1, 2, width, 3), np.uint8), 4, 0).save(tmp_path / name)
    assert decode_video(path, "rgb24").shape == (1, 2, width, 3)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("a.webp", {"width": 1032, "height": 8}, "at most 16383, got 16512x128; lower scale"),
        ("a.mp4", {"height": 1032}, r"at most 16384, got \?x16512; lower scale from 16"),
        ("a.gif", {"width": 4096, "height": 8}, "at most 65535, got 65536x128"),
        ("a.mp4", {"width": 1024, "height": 1024}, "at most 256,000,000 pixels"),
    ],
)
def test_check_output_rejects_scaled_size_beyond_the_encoder_limit(tmp_path, name, size, message):
    assert check_output(tmp_path / name, 4, scale=15, **size) == tmp_path / name
    with pytest.raises(InputError, match=message):
        check_output(tmp_path / name, 4, scale=16, **size)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif", "clip.webp"])
def test_failure_to_write_the_last_byte_raises_os_error_and_keeps_the_file(tmp_path, name):
    path = make_solid_video().save(tmp_path / name)
    original, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(original) - 1, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            make_solid_video().save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original, [path])


def test_check_output_writes_nothing(tmp_path):
    assert check_output(str(tmp_path / "clip.GIF")) == tmp_path / "clip.GIF"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clip", "the suffix must be one of"),
        ("missing/clip.mp4", "create the directory .*missing first"),
        ("directory.mp4", "it is a directory"),
        ("file/clip.mp4", "Not a directory"),
    ],
)
def test_check_output_rejects_invalid_path(tmp_path, name, message):
    (tmp_path / "directory.mp4").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        check_output(tmp_path / name)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_check_output_rejects_read_only_directory(tmp_path):
    (tmp_path / "locked").mkdir(mode=0o500)
    with pytest.raises(InputError, match="Permission denied"):
        check_output(tmp_path / "locked" / "clip.mp4")


@pytest.mark.parametrize(
    ("frames", "fps", "message"),
    [
        (np.zeros((2, 8, 8, 3)), 4, "got float64"),
        (np.zeros((2, 3, 8, 8), np.uint8), 4, r"got uint8 \[2, 3, 8, 8\]"),
        (np.zeros((0, 8, 8, 3), np.uint8), 4, r"got uint8 \[0, 8, 8, 3\]"),
        (np.zeros((2, 8, 8, 3), np.uint8), float("nan"), "fps must be from 0.01 to 1000, got nan"),
    ],
)
def test_invalid_video_is_rejected(frames, fps, message):
    with pytest.raises(InputError, match=message):
        Video(frames, fps, 0)


def test_repr_is_short():
    assert repr(make_solid_video(23.976, 32)) == "Video(6 frames of 32x16, fps=23.976, seed=7)"
