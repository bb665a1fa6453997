"""Colors and corrupt files, through both annotation and a dataset's own clips."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import Interpolation
from numpy.testing import assert_allclose

from annotation.synthetic_videos import make_sliding_square, write_test_video
from boxrt.annotation.clip_extraction import extract_clips
from boxrt.annotation.settings import AnnotationSettings
from boxrt.annotation.source import SourceError
from boxrt.data.folder import FolderData
from boxrt.errors import InputError
from media.samples import (
    DISPLAY_P3_COLORS,
    SRGB_COLORS,
    corrupt_bytes,
    make_quadrants,
    sample_quadrants,
)

# H.273 code points
BT709, BT601, BT2020, DISPLAY_P3, PQ, HLG = 1, 6, 9, 12, 16, 18


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"version": 1, "caption": "a", "objects": []}))
    return tmp_path / "a.mp4"


def read_annotated_frames(path):
    return [clip.to_rgb() for clip in extract_clips(path, AnnotationSettings(num_frames=2))]


def read_dataset_frames(path):
    return FolderData(path.parent)[0].frames


def read_first_frames(path):
    return read_annotated_frames(path)[0][0], read_dataset_frames(path)[0]


def write_still_video(path, pixels, matrix, pix_fmt="yuv420p", dst_color_range="MPEG", **tags):
    """Convert with `matrix`, but store only `tags`."""
    frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
        format=pix_fmt,
        dst_colorspace=matrix,
        dst_color_range=dst_color_range,
        interpolation=Interpolation.POINT | Interpolation.ACCURATE_RND,
    )
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 4, {"qp": "0", "preset": "ultrafast"})
        frame.colorspace = 2
        layout = {"width": frame.width, "height": frame.height, "pix_fmt": pix_fmt}
        for name, value in (layout | tags).items():
            setattr(stream.codec_context, name, value)
        for frame.pts in range(2):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


@pytest.mark.parametrize(
    ("size", "matrix", "options"),
    [
        ((1280, 720), "ITU709", {}),
        ((720, 1280), "ITU709", {}),
        ((1280, 536), "ITU709", {}),
        ((720, 576), "ITU601", {}),
        ((360, 640), "ITU601", {}),
        ((1280, 64), "ITU601", {"colorspace": BT601}),
    ],
)
def test_matrix_follows_the_tags_or_else_the_size(path, size, matrix, options):
    write_still_video(path, make_quadrants(SRGB_COLORS, *size), matrix, **options)
    annotated_frame, dataset_frame = read_first_frames(path)
    assert_allclose(sample_quadrants(annotated_frame), SRGB_COLORS, atol=1)
    assert_allclose(sample_quadrants(dataset_frame), SRGB_COLORS, atol=3)  # default rounding


def test_full_range_is_read(path):
    pixels = make_quadrants(np.uint8([[0] * 3, [8] * 3, [247] * 3, [255] * 3]))
    write_still_video(path, pixels, "ITU709", dst_color_range="JPEG", color_range=2)
    for frame in read_first_frames(path):
        assert_allclose(frame, pixels, atol=1)


def test_wide_gamut_is_converted_to_srgb(path):
    tags = {"colorspace": BT709, "color_primaries": DISPLAY_P3, "color_trc": BT709}
    write_still_video(path, make_quadrants(DISPLAY_P3_COLORS), "ITU709", **tags)
    for frame in read_first_frames(path):
        assert_allclose(sample_quadrants(frame), SRGB_COLORS, atol=4)


def test_hdr_is_tone_mapped(path):
    """One test for both transfer functions, which share a lookup table that is slow to compute."""
    for transfer, percentages, middle_gray, white in [
        (HLG, [10, 25, 38, 50, 65, 75, 85, 100], 38, 75),
        (PQ, [10, 25, 38, 50, 58, 65, 70, 75], 38, 58),
    ]:
        bars = [[round(2.55 * percentage)] * 3 for percentage in percentages]
        pixels = np.uint8([[*bars, (150, 90, 90)]]).repeat(16, 0).repeat(16, 1)
        tags = {"colorspace": BT2020, "color_primaries": BT2020, "color_trc": transfer}
        write_still_video(path, pixels, "BT2020", "yuv420p10le", **tags)
        for frame in read_first_frames(path):
            *grays, (red, green, _) = frame[8, 8::16].astype(int)
            assert np.diff(grays, axis=0).min() >= 3
            assert np.ptp(grays, axis=1).max() <= 2
            assert 60 <= grays[percentages.index(middle_gray)][0] <= 150
            assert 160 <= grays[percentages.index(white)][0] <= 248
            # The same color has more saturated RGB values in BT.709 than in BT.2020.
            assert red > 1.1 * 150 / 90 * green


def test_mp4_truncated_between_frames_is_rejected(path):
    write_test_video(path, make_sliding_square(16), options={"movflags": "+faststart"})
    with av.open(path) as container:
        offset = container.streams.video[0].index_entries[12].pos
    path.write_bytes(path.read_bytes()[:offset])
    for read in read_annotated_frames, read_dataset_frames:
        with pytest.raises(InputError, match="it is truncated"):
            read(path)


def test_concealed_decoding_error_is_rejected(path):
    write_test_video(path, np.random.default_rng(0).integers(0, 256, (4, 48, 64, 3), np.uint8))
    with av.open(path) as container:
        offset = container.streams.video[0].index_entries[1].pos + 500
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(500))
    with pytest.raises(InputError, match="after frame 0, it is damaged"):
        read_dataset_frames(path)


def test_implausible_duration_or_pixel_aspect_is_rejected(path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(20)

    write_test_video(path, make_sliding_square(4), configure_stream=set_pixel_aspect)
    with pytest.raises(SourceError, match="pixel aspect ratio is 20"):
        read_annotated_frames(path)
    write_test_video(path, make_sliding_square(3), timestamps=[0, 1, 3700])
    with pytest.raises(SourceError, match="lasts more than 3600 s"):
        next(extract_clips(path, AnnotationSettings()))


def test_singular_display_matrix_is_ignored(path):
    expected = read_first_frames(write_test_video(path, make_sliding_square(4)))
    identity = np.array([1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()
    path.write_bytes(path.read_bytes().replace(identity, bytes(32) + identity[32:]))
    assert_allclose(read_first_frames(path), expected)


def test_unsupported_format_is_named(path):
    write_test_video(path, make_sliding_square(4))
    path.write_bytes(path.read_bytes().replace(b"avc1", b"abcd").replace(b"avcC", b"abcd"))
    with pytest.raises(SourceError, match="codec of this QuickTime / MOV file is unsupported"):
        read_annotated_frames(path)
    path.write_text("<!DOCTYPE html><html>")
    with pytest.raises(SourceError, match=r"unsupported format \(HTML"):
        read_annotated_frames(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
def test_mutated_video_is_read_or_raises_input_error(path, suffix):
    original = write_test_video(path.with_suffix(suffix), make_sliding_square(4)).read_bytes()
    rejected_count = 0
    for content in corrupt_bytes(original, 5):
        path.write_bytes(content)
        for read, error in (read_annotated_frames, SourceError), (read_dataset_frames, InputError):
            try:
                assert read(path)[0].dtype == np.uint8
            except error:
                rejected_count += 1
    assert rejected_count > 0
