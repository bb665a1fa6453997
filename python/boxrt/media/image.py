"""Decoding, cropping and resizing of input images."""

import os
import re
import reprlib
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from boxrt.errors import InputError
from boxrt.files import StrPath, expand_path
from boxrt.media.color import UNSPECIFIED, apply_color_tags, apply_icc_profile
from boxrt.media.file_type import describe_rejected_file
from boxrt.scene.values import Box

ImageSource = StrPath | bytes | Image.Image | NDArray[np.uint8]

MAX_PIXELS = 80_000_000

# Bytes are usually untrusted uploads, and Pillow runs external programs for some other formats.
UPLOAD_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")

_HEIC_BRAND = re.compile(rb".{4}ftyp(.{4})*he[iv][cmsx]", re.DOTALL)
_BRAND_LIST_BYTES = 64
_WHITE_IS_ZERO = 0  # a PhotometricInterpretation in TIFF
_WHITE_16_BIT = 65535
_REDUCING_GAP = 3  # A fast box filter first reduces the image to this multiple of the target size.


def read_image(source: ImageSource) -> Image.Image:
    """Return an upright 8-bit sRGB copy of a file, its bytes, a PIL image or uint8 array."""
    name = source if isinstance(source, str | os.PathLike) else "given"
    try:
        if isinstance(source, Image.Image):
            return _convert_to_upright_srgb(source)
        if isinstance(source, np.ndarray):
            return _convert_to_upright_srgb(_convert_array(source))
        if isinstance(source, bytes):
            return _read_file(BytesIO(source), UPLOAD_FORMATS)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"expected a path, bytes, image or array, got {reprlib.repr(source)}")
        if str(source).startswith(("http://", "https://")):
            raise InputError("boxrt does not fetch URLs; download it and give the file's path")
        with expand_path(source).open("rb") as file:
            return _read_file(file if file.seekable() else BytesIO(file.read()))
    except InputError as error:
        cause = str(error)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        cause = f"it has more than {MAX_PIXELS:,} pixels; scale it down"
    except MemoryError:
        cause = "decoding it needs more memory than is available; scale it down"
    except Exception as error:  # each decoder reports corrupt data with its own exception types
        detail = " ".join(str(error).split()) or type(error).__name__
        cause = getattr(error, "strerror", None) or f"the file is damaged ({detail})"
    raise InputError(f"cannot read the image {name}: {cause}")


def compute_center_crop(image_size: tuple[int, int], width: int, height: int) -> Box:
    """Return the largest centered region with the aspect ratio `width / height`, as fractions."""
    relative_aspect = (image_size[0] * height) / (image_size[1] * width)
    left, top = (1 - min(1, 1 / relative_aspect)) / 2, (1 - min(1, relative_aspect)) / 2
    return left, top, 1 - left, 1 - top


def fit_image(
    image: Image.Image, width: int, height: int, crop: Box | None = None
) -> tuple[NDArray[np.uint8], Box]:
    """Crop an RGB image, by default centrally to the video's aspect ratio, and resize it.

    Returns the pixels [height, width, 3], and the crop region as xyxy fractions.
    """
    left, top, right, bottom = crop or compute_center_crop(image.size, width, height)
    region = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    resized = image.resize((width, height), Image.Resampling.LANCZOS, region, _REDUCING_GAP)
    return np.array(resized), (left, top, right, bottom)


def _read_file(file: BinaryIO, formats: tuple[str, ...] | None = None) -> Image.Image:
    is_heic = _HEIC_BRAND.match(file.read(_BRAND_LIST_BYTES))
    file.seek(0)
    try:
        image = _open_heic(file) if is_heic else Image.open(file, formats=formats)
    except UnidentifiedImageError:
        raise InputError(f"{describe_rejected_file(file)}; save it as PNG or JPEG") from None
    return _convert_to_upright_srgb(image)


def _open_heic(file: BinaryIO) -> Image.Image:
    """Bypasses `Image.open`, because registering the plugin would affect the host program."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise InputError(f"it is HEIC ({error}); run: pip install pillow-heif") from None
    return HeifImageFile(file)  # type: ignore[no-untyped-call]


def _convert_array(array: NDArray[np.uint8]) -> Image.Image:
    if array.dtype != np.uint8:
        raise InputError(f"the array is {array.dtype}; scale it to 0..255 and convert it to uint8")
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"the array's shape is {array.shape}; expected [height, width] "
            "or [height, width, channels] with 1, 3 or 4 channels"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _convert_to_upright_srgb(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(
            f"it is {image.width}x{image.height}; resize it to between 1 and {MAX_PIXELS:,} pixels"
        )
    try:
        image.load()
    except AssertionError:  # Pillow asserts that the file is open.
        raise InputError(
            "its file was closed before the pixels were read; give the file's path"
        ) from None
    result = _convert_to_srgb(image)
    # Pillow fails to rewrite malformed EXIF, and stale metadata would be applied a second time.
    result.info = {}
    result.getexif()[ExifTags.Base.Orientation] = _read_orientation(image)
    ImageOps.exif_transpose(result, in_place=True)
    return result


def _read_orientation(image: Image.Image) -> object:
    with suppress(Exception):  # like browsers, use the stored orientation if the EXIF is corrupt
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    """Return a new RGB image, with transparency composited over white."""
    profile, tags = image.info.get("icc_profile"), image.info.get("nclx_profile", {})
    if image.mode.startswith(("I", "F")):
        image = _convert_16_bit_to_8_bit(image)
    color_mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    srgb = apply_color_tags(
        apply_icc_profile((rgba or image).convert(color_mode), profile),
        tags.get("color_primaries", UNSPECIFIED),
        tags.get("transfer_characteristics", UNSPECIFIED),
    )
    return Image.composite(srgb, Image.new("RGB", srgb.size, "white"), rgba) if rgba else srgb


def _convert_16_bit_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale grayscale values, which Pillow's conversion would clip at 255."""
    values = np.asarray(image)
    # Mode I stores both 8-bit and 16-bit images, so only a value above 255 identifies the range.
    is_range_unknown = image.mode == "I" and (
        values.min() < 0 or not 255 < values.max() <= _WHITE_16_BIT
    )
    if is_range_unknown or image.mode == "F":
        raise InputError("its 32-bit pixels have no defined value range; save it with 8 or 16 bits")
    # Pillow applies these two tags only to TIFFs of at most 8 bits.
    tiff_tags = getattr(image, "tag_v2", {})
    white = min(_WHITE_16_BIT, 2 ** tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        values = white - values
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
