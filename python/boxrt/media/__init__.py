"""Image and video decoding, video encoding and box overlays."""

from boxrt.media.encoders import check_output
from boxrt.media.image import ImageSource, fit_image, read_image

__all__ = ["ImageSource", "check_output", "fit_image", "read_image"]
