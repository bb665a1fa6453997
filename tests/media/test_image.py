import io
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image

from boxrt.errors import InputError
from boxrt.media import fit_image, read_image

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def read_pixels(source):
    image = read_image(source)
    assert image.mode == "RGB"
    return np.asarray(image).tolist()


def test_all_source_types_give_identical_pixels(tmp_path):
    path = tmp_path / "noise.png"
    Image.fromarray(NOISE).save(path)
    for source in (path, str(path), Image.fromarray(NOISE), NOISE, np.asfortranarray(NOISE)):
        assert read_pixels(source) == NOISE.tolist()


def test_read_image_returns_copy():
    original = Image.new("RGB", (1, 1), "red")
    read_image(original).putpixel((0, 0), (0, 0, 0))
    assert original.getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    rotated = Image.new("RGB", (32, 16))
    rotated.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"phone{suffix}"
    rotated.save(path, exif=exif)
    with Image.open(path) as opened:
        for source in (path, opened, read_image(path)):
            upright = read_image(source)
            assert upright.size == (16, 32)
            assert [upright.getpixel((8, y))[0] for y in (4, 28)] == [255, 0]


def test_transparency_is_composited_over_white(tmp_path):
    rgba = np.uint8([[(255, 0, 0, 255), (0, 0, 0, 0), (0, 0, 255, 128)]])
    assert read_pixels(rgba) == [[[255, 0, 0], [255, 255, 255], [127, 127, 255]]]

    indexed = Image.frombytes("P", (2, 1), bytes([0, 1]))
    indexed.putpalette([0, 0, 0, 255, 0, 0])
    indexed.save(tmp_path / "indexed.png", transparency=0)
    assert read_pixels(tmp_path / "indexed.png") == [[[255, 255, 255], [255, 0, 0]]]


def test_cmyk_and_grayscale_are_converted_to_rgb():
    assert read_pixels(Image.new("CMYK", (1, 1), (0, 255, 255, 0))) == [[[255, 0, 0]]]
    assert read_pixels(np.uint8([[7]])) == read_pixels(np.uint8([[[7]]])) == [[[7, 7, 7]]]


def test_16_bit_grayscale_is_rescaled(tmp_path):
    path = tmp_path / "16-bit.png"
    Image.fromarray(np.uint16([[0, 257, 32896, 65535, 5]])).save(path, transparency=5)
    assert [red for red, _, _ in read_pixels(path)[0]] == [0, 1, 128, 255, 255]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (NOISE / 255, "the array is float64; scale it to 0..255"),
        (NOISE.transpose(2, 0, 1), "shape is (3, 48, 64)"),
        (NOISE[None], "shape is (1, 48, 64, 3)"),
        (NOISE[:0], "it is 64x0"),
        (Image.new("F", (1, 1)), "no defined value range"),
        (Image.new("I", (1, 1), 70_000), "no defined value range"),
        (Image.new("I", (1, 1), 255), "no defined value range"),
        ([1, 2], "expected a path, bytes, image or array, got [1, 2]"),
        ("https://example.invalid/a.png", "does not fetch URLs"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_image(source)


@pytest.mark.parametrize("name", ["photo.png", "photo.jpg"])
def test_read_error_includes_file_name(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(InputError, match=f"{name}: No such file"):
        read_image(path)
    path.write_text("<html>")
    with pytest.raises(InputError, match=f"{name}: it is corrupt or in an unsupported format"):
        read_image(path)
    Image.fromarray(NOISE).save(path)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(InputError, match=f"{name}: .*truncated"):
        read_image(path)


@pytest.mark.parametrize("side", [9_000, 20_000])
def test_oversized_image_is_rejected_before_decoding(tmp_path, side):
    path = tmp_path / "huge.pgm"
    path.write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(InputError, match="80,000,000 pixels"):
        read_image(path)


def test_image_of_target_size_is_unchanged():
    resized, crop = fit_image(Image.fromarray(NOISE), 64, 48)
    assert_array_equal(resized, NOISE, strict=True)
    assert crop == (0, 0, 1, 1)


@pytest.mark.parametrize(
    ("size", "expected_crop", "marker_box"),
    [
        ((400, 100), (0.25, 0, 0.75, 1), (100, 0, 200, 50)),
        ((200, 400), (0, 0.375, 1, 0.625), (0, 150, 100, 200)),
    ],
)
def test_center_crop_preserves_aspect_ratio(size, expected_crop, marker_box):
    image = Image.new("RGB", size)
    image.paste("white", marker_box)
    resized, crop = fit_image(image, 40, 20)
    top_left_quarter = np.zeros((20, 40, 3), bool)
    top_left_quarter[:10, :20] = True
    assert crop == expected_crop
    assert_array_equal(resized > 127, top_left_quarter)


def test_image_with_closed_file_is_rejected(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "noise.png")
    with Image.open(tmp_path / "noise.png") as image:
        pass
    with pytest.raises(InputError, match="closed"):
        read_image(image)


def test_bytes_are_restricted_to_upload_formats():
    def encode_as(format):
        Image.fromarray(NOISE).save(file := io.BytesIO(), format)
        return file.getvalue()

    assert np.array_equal(read_image(encode_as("PNG")), NOISE)
    with pytest.raises(InputError, match="corrupt or in an unsupported format"):
        read_image(encode_as("EPS"))
