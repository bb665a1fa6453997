"""A request, its resolved settings, its preview, and the resulting video."""

from boxrt.request.request import Request
from boxrt.request.video import Video

__all__ = ["Request", "Video"]
