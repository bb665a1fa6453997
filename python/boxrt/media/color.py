"""Conversion of ICC-tagged, wide-gamut and HDR pixels to sRGB."""

from contextlib import suppress
from fractions import Fraction
from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms
from PIL.ImageFilter import Color3DLUT

# Code points of ITU-T H.273, which FFmpeg and HEIF both use.
UNSPECIFIED = 2
_BT709, _BT2020, _DCI_P3, _DISPLAY_P3 = 1, 9, 11, 12
_SRGB, _PQ, _HLG = 13, 16, 18

_LUT_SIZE = 64  # Pillow accepts at most 65, and the colorspace filter needs even sides.
_WHITE_16_BIT = 65535
_HLG_TO_SDR = "scale=intent=perceptual:out_transfer=bt709:out_primaries=bt709"
_PQ_TO_HLG = "scale=intent=relative_colorimetric:out_transfer=arib-std-b67"
_SDR_TO_SRGB = "format=yuv444p12:color_spaces=bt709,colorspace=all=bt709:trc=srgb"


def apply_icc_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an L, RGB or CMYK image to sRGB."""
    if profile:
        # Like browsers, ignore a profile that is corrupt or describes another color model.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(
                image, BytesIO(profile), srgb, outputMode="RGB"
            ):
                return converted
    return image.convert("RGB")


def is_bt2020(primaries: int, transfer: int) -> bool:
    """HDR without tagged primaries has those of BT.2020."""
    return primaries == _BT2020 or (primaries == UNSPECIFIED and transfer in (_PQ, _HLG))


def apply_color_tags(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Convert an RGB image with the given H.273 `primaries` and `transfer` function to sRGB."""
    if is_bt2020(primaries, transfer):
        primaries = _BT2020
    elif primaries not in (_DCI_P3, _DISPLAY_P3):
        primaries = _BT709  # players display the primaries of standard definition as these
    if transfer == _PQ:
        # FFmpeg would tone-map PQ from 10,000 nits, which turns white gray. HLG peaks at 1,000.
        image, transfer = image.filter(_compute_lut(primaries, _PQ, _PQ_TO_HLG)), _HLG
    if transfer == _HLG:
        return image.filter(_compute_lut(primaries, _HLG, _HLG_TO_SDR))
    if primaries != _BT709:
        return image.filter(_compute_lut(primaries, _SRGB, _SDR_TO_SRGB))
    return image


@cache
def _compute_lut(primaries: int, transfer: int, filter_chain: str) -> Color3DLUT:
    """Sample an FFmpeg filter chain once per process, because initializing it can take seconds."""
    from av import VideoFrame
    from av.filter import Graph

    levels = np.linspace(0, _WHITE_16_BIT, _LUT_SIZE).round().astype(np.uint16)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    colors = np.stack([red, green, blue], axis=-1).reshape(_LUT_SIZE, -1, 3)
    frame = VideoFrame.from_ndarray(colors, format="rgb48le")
    frame.color_primaries, frame.color_trc = primaries, transfer
    graph = Graph()
    graph.link_nodes(
        graph.add_buffer(frame, time_base=Fraction(1)),
        *(graph.add(*spec.split("=", 1)) for spec in filter_chain.split(",")),
        graph.add("format", "rgb48le"),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    return Color3DLUT(_LUT_SIZE, graph.vpull().to_ndarray().ravel() / np.float32(_WHITE_16_BIT))
