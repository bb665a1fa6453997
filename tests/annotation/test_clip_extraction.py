from fractions import Fraction

import av
import numpy as np
import pytest

from annotation.synthetic_videos import find_left_edges, make_sliding_square, write_test_video
from boxrt.annotation.clip_extraction import compute_motion_fraction, extract_clips
from boxrt.annotation.settings import AnnotationSettings
from boxrt.annotation.source import SourceError


def extract_frames(path, **settings):
    return [
        sampled_clip.to_rgb()
        for sampled_clip in extract_clips(path, AnnotationSettings(**{"num_frames": 4} | settings))
    ]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_clips_are_consecutive_at_the_requested_fps(tmp_path, suffix):
    video = write_test_video(tmp_path / f"a{suffix}", make_sliding_square(30), fps=12)
    assert list(map(find_left_edges, extract_frames(video))) == [[0, 3, 6, 9], [12, 15, 18, 21]]


def test_avi_with_b_frames_is_sampled_evenly(tmp_path):
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("libx264", 12, {"bf": "3", "b_strategy": "0"})
        stream.codec_context.width, stream.codec_context.height = 64, 48
        for pixels in make_sliding_square(24):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    clips = extract_frames(tmp_path / "a.avi")
    assert list(map(find_left_edges, clips)) == [[0, 3, 6, 9], [12, 15, 18, 21]]


def test_video_of_exactly_num_frames_yields_one_clip(tmp_path):
    video = write_test_video(tmp_path / "a.mp4", make_sliding_square(4), fps=4)
    assert list(map(find_left_edges, extract_frames(video))) == [[0, 1, 2, 3]]
    with pytest.raises(SourceError, match="no shot is long enough for a clip of 5 frames"):
        extract_frames(video, num_frames=5)


def test_variable_frame_rate_is_sampled_by_timestamp(tmp_path):
    timestamps = np.array([0, 0.05, 0.1, 0.15, 0.2, 0.7, 0.74, 0.8, 0.9]) + 3
    video = write_test_video(tmp_path / "a.mp4", make_sliding_square(9), timestamps=timestamps)
    assert find_left_edges(extract_frames(video)[0]) == [0, 4, 4, 6]


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (-90, True)]
)
def test_display_rotation_and_mirroring_are_applied(tmp_path, degrees, mirrored):
    stored = make_sliding_square(8)
    stored[:, :8, :8] = 255
    video = write_test_video(
        tmp_path / "a.mov",
        stored,
        configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    displayed = np.rot90(stored[0], degrees // 90)
    displayed = displayed[:, ::-1] if mirrored else displayed
    [sampled_clip] = extract_clips(video, AnnotationSettings(num_frames=4))
    assert np.array_equal(sampled_clip.to_rgb()[0] > 128, displayed > 128)
    assert sampled_clip.decoded_frames[0].size == displayed.shape[1::-1]


def test_pixel_aspect_is_applied_without_upscaling_to_size(tmp_path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    video = write_test_video(
        tmp_path / "a.mp4", make_sliding_square(8), configure_stream=set_pixel_aspect
    )
    assert extract_frames(video)[0].shape == (4, 48, 96, 3)
    assert extract_frames(video, size=24)[0].shape == (4, 24, 48, 3)


def test_no_clip_spans_a_shot_boundary(tmp_path):
    frames = make_sliding_square(22)
    frames[11:, :12] = frames[11:, 36:] = 200
    video = write_test_video(tmp_path / "a.mp4", frames)
    assert list(map(find_left_edges, extract_frames(video))) == [[0, 2, 4, 6], [11, 13, 15, 17]]


def test_black_first_frame_is_dropped_but_fast_motion_is_kept(tmp_path):
    frames = make_sliding_square(9)
    frames[:, :12] = frames[:, 36:] = 200
    frames[0] = 0
    video = write_test_video(tmp_path / "a.mp4", frames)
    assert find_left_edges(extract_frames(video)[0]) == [1, 3, 5, 7]
    fast_video = write_test_video(tmp_path / "b.mp4", make_sliding_square(4, step=16), fps=4)
    assert find_left_edges(extract_frames(fast_video)[0]) == [0, 16, 32, 48]


def test_audio_only_file_is_rejected(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with pytest.raises(SourceError, match="no video stream"):
        extract_frames(tmp_path / "a.mp4")


def test_noise_is_not_motion():
    noise = np.random.default_rng(0).integers(80, 160, (2, 512, 512, 3), np.uint8)
    assert compute_motion_fraction(*noise) == 0
    frames = make_sliding_square(2, step=30)
    assert compute_motion_fraction(*frames) == pytest.approx(2 * 16 * 16 / (64 * 48), rel=0.15)
