"""Color profiles, HEIC, malformed metadata and corrupt files."""

import struct
import sys
from io import BytesIO

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from boxrt.errors import InputError
from boxrt.media import read_image
from media.samples import (
    DISPLAY_P3_COLORS,
    SRGB_COLORS,
    corrupt_bytes,
    make_display_p3_profile,
    make_linear_gray_profile,
    make_neutral_cmyk_profile,
    make_quadrants,
    sample_quadrants,
)

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")  # it warns of each corrupt tag

UPRIGHT = make_quadrants(SRGB_COLORS, 48, 64)
EXIF_PREFIX = b"Exif\0\0II*\0"


def encode_image(image, format, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    file = BytesIO()
    if format == "HEIF":
        encoder_options = {"preset": "ultrafast"}
        heif = pytest.importorskip("pillow_heif").from_pillow(image)
        heif.save(file, quality=90, enc_params=encoder_options, **options)
    else:
        is_lossy = format in ("JPEG", "WEBP", "AVIF")
        image.save(file, format, **options | ({"quality": 95} if is_lossy else {}))
    return file.getvalue()


@pytest.fixture
def read_file(tmp_path):
    """Read a file by its path, and check that its bytes and a second read give the same."""

    def read(content):
        (path := tmp_path / "image").write_bytes(content)
        image = read_image(path)
        assert_array_equal(read_image(content), image)
        assert_array_equal(read_image(image), image)
        return image

    return read


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_orientation_is_applied_despite_a_tag_of_the_wrong_type(read_file, format):
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_resolution = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = EXIF_PREFIX + struct.pack("<IH", 8, 2) + orientation + text_resolution + bytes(4)
    image = read_file(encode_image(np.rot90(UPRIGHT), format, exif=exif))
    assert image.size == (48, 64)
    assert_allclose(sample_quadrants(image), SRGB_COLORS, atol=4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [EXIF_PREFIX + b"\x08", b"Exif\0\0not a TIFF header"])
def test_unreadable_exif_is_ignored(read_file, format, exif):
    image = read_file(encode_image(UPRIGHT, format, exif=exif, dpi=(72, 72)))
    assert_allclose(sample_quadrants(image), SRGB_COLORS, atol=4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
def test_display_p3_profile_is_applied(read_file, format):
    pixels = make_quadrants(DISPLAY_P3_COLORS)
    image = read_file(encode_image(pixels, format, icc_profile=make_display_p3_profile()))
    assert_allclose(sample_quadrants(image), SRGB_COLORS, atol=4)


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_profile_is_applied_with_a_palette_or_transparency(read_file, mode):
    image = Image.fromarray(make_quadrants(DISPLAY_P3_COLORS)).quantize(4)
    image.info["transparency"] = image.getpixel((0, 0))
    content = encode_image(image.convert(mode), "PNG", icc_profile=make_display_p3_profile())
    assert_allclose(sample_quadrants(read_file(content)), [[255] * 3, *SRGB_COLORS[1:]], atol=2)


@pytest.mark.parametrize(
    ("mode", "color", "profile", "expected"),
    [
        ("L", 128, make_linear_gray_profile(), 188),
        ("LA", (128, 255), make_linear_gray_profile(), 188),
        ("I;16", 32896, make_linear_gray_profile(), 188),
        ("CMYK", (128, 0, 0, 0), make_neutral_cmyk_profile(), 119),  # a lightness of 50
        ("RGB", (128, 128, 128), make_linear_gray_profile(), 128),
        ("RGB", (128, 128, 128), make_display_p3_profile()[:140], 128),
    ],
    ids=["gray", "gray-alpha", "gray-16", "cmyk", "mismatched", "truncated"],
)
def test_profile_is_applied_if_it_is_valid_for_the_mode(read_file, mode, color, profile, expected):
    content = encode_image(Image.new(mode, (2, 2), color), "TIFF", icc_profile=profile)
    assert_allclose(sample_quadrants(read_file(content)), expected, atol=2)


def test_16_bit_tiff_with_white_as_zero_is_inverted(read_file):
    gray = Image.fromarray(np.uint16([[0, 63], [191, 255]]) * 257)
    tag = struct.pack("<HHI", ExifTags.Base.PhotometricInterpretation, 3, 1)
    content = encode_image(gray, "TIFF").replace(tag + b"\1", tag + b"\0")
    assert sample_quadrants(read_file(content))[:, 0].tolist() == [255, 192, 64, 0]


def test_12_bit_tiff_is_rescaled(read_file):
    tag = struct.pack("<HHI", ExifTags.Base.BitsPerSample, 3, 1)
    white = encode_image(Image.new("I;16", (2, 2), 65535), "TIFF")
    assert_array_equal(read_file(white.replace(tag + b"\x10", tag + b"\x0c")), 255)


def test_tiled_and_rotated_heic_is_upright_and_registers_no_plugin(read_file, monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio registers it in other tests
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = np.rot90(make_quadrants(DISPLAY_P3_COLORS, 96, 128))
    options = {"exif": exif.tobytes(), "tile_size": 64, "icc_profile": make_display_p3_profile()}
    image = read_file(encode_image(stored, "HEIF", **options))
    assert image.size == (96, 128)
    assert_allclose(sample_quadrants(image), SRGB_COLORS, atol=4)
    assert "HEIF" not in Image.OPEN


def test_heic_color_tags_are_applied(read_file):
    tags = {"color_primaries": 12, "transfer_characteristics": 13}
    image = read_file(encode_image(make_quadrants(DISPLAY_P3_COLORS), "HEIF", **tags))
    assert_allclose(sample_quadrants(image), SRGB_COLORS, atol=4)


def test_heic_decoder_is_needed_only_for_heic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert read_image(encode_image(UPRIGHT, "AVIF")).size == (48, 64)
    with pytest.raises(InputError, match=r"it is HEIC .* pip install pillow-heif"):
        read_image(b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic")


def test_avif_with_zeroed_pixel_data_is_reported_as_damaged():
    header, marker, pixels = encode_image(UPRIGHT, "AVIF").partition(b"mdat")
    with pytest.raises(InputError, match="the file is damaged"):
        read_image(header + marker + bytes(len(pixels)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%PDF-1.4\n", r"unsupported format \(PDF"),
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', r"unsupported format \(SVG"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", r"unsupported format \(JXL: JPEG XL"),
        (b"\0\0\0\x14ftypqt  \0\0\2\0qt  ", r"unsupported format \(MOV"),
        (bytes(500), "unsupported format; save it"),
        (b"", "it is empty"),
    ],
    ids=["pdf", "svg", "jxl", "mov", "zeros", "empty"],
)
def test_unsupported_format_is_named(content, message):
    with pytest.raises(InputError, match=message):
        read_image(content)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "HEIF"])
def test_mutated_image_is_read_or_raises_input_error(format):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 72})
    options = {"exif": exif.tobytes(), "icc_profile": make_display_p3_profile()}
    rejected_count = 0
    for content in corrupt_bytes(encode_image(UPRIGHT[::4, ::4], format, **options), 10):
        try:
            assert read_image(content).mode == "RGB"
        except InputError:
            rejected_count += 1
    assert rejected_count > 0
