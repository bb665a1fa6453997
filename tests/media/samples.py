"""Generated colors, ICC profiles and corrupt files."""

import struct

import numpy as np

SRGB_COLORS = np.uint8([(200, 60, 50), (70, 170, 80), (60, 90, 200), (220, 200, 70)])

_SRGB_TO_DISPLAY_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]
_LINEAR_P3 = ((SRGB_COLORS / 255 + 0.055) / 1.055) ** 2.4 @ np.transpose(_SRGB_TO_DISPLAY_P3)
DISPLAY_P3_COLORS = np.uint8(np.rint(255 * (1.055 * _LINEAR_P3 ** (1 / 2.4) - 0.055)))

_D50 = 0.9642, 1.0, 0.8249


def make_quadrants(colors, width=64, height=64):
    return colors.reshape(2, 2, -1).repeat(height // 2, 0).repeat(width // 2, 1)


def sample_quadrants(image):
    pixels = np.asarray(image).astype(int)
    height, width, _ = pixels.shape
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2].reshape(4, 3)


def corrupt_bytes(content, count):
    """Yield seeded mutations: truncated, with a run of zeros, and with random bytes."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        start = int(rng.integers(len(content)))
        yield content[:start]
        yield content[:start] + bytes(32) + content[start + 32 :]
        mutated = np.frombuffer(content, np.uint8).copy()
        mutated[rng.integers(len(content), size=3)] = rng.integers(256, size=3)
        yield mutated.tobytes()


def make_display_p3_profile():
    srgb_curve = b"para" + struct.pack(">4xH2x", 3)
    srgb_curve += _pack_fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    primaries = {
        b"rXYZ": _pack_xyz(0.5151, 0.2412, -0.0011),
        b"gXYZ": _pack_xyz(0.2920, 0.6922, 0.0419),
        b"bXYZ": _pack_xyz(0.1571, 0.0666, 0.7841),
    }
    curves = dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], srgb_curve)
    return _pack_profile(b"mntrRGB XYZ ", primaries | curves)


def make_linear_gray_profile():
    return _pack_profile(b"mntrGRAYXYZ ", {b"kTRC": b"curv" + bytes(8)})


def make_neutral_cmyk_profile():
    """Any ink at full coverage has a lightness of 0, and a chroma of 0."""
    identity, matrix = bytes(range(256)), _pack_fixed(*np.eye(3).ravel())
    lab_grid = bytes([255, 128, 128] + [0, 128, 128] * 15)
    table = b"mft1" + struct.pack(">4x3Bx", 4, 3, 2) + matrix
    return _pack_profile(b"prtrCMYKLab ", {b"A2B0": table + identity * 4 + lab_grid + identity * 3})


def _pack_fixed(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _pack_xyz(*values):
    return b"XYZ " + bytes(4) + _pack_fixed(*values)


def _pack_profile(class_and_color_spaces, tags):
    tags = tags | {b"wtpt": _pack_xyz(*_D50)}
    offset, table = 132 + 12 * len(tags), struct.pack(">I", len(tags))
    for signature, content in tags.items():
        table += signature + struct.pack(">II", offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x", offset, 0x02100000, class_and_color_spaces, b"acsp")
    return (header + _pack_fixed(*_D50)).ljust(128, b"\0") + table + b"".join(tags.values())
