"""The HTTP response for a video, or for a byte range of it.

`FileResponse` handles ranges only for a local file, and under Ray the file is on another node.
"""

import re

from starlette.exceptions import HTTPException
from starlette.responses import Response

from boxrt.serve.job import Job
from boxrt.serve.results import Content
from boxrt.serve.schemas import MEDIA_TYPES

_RANGE_HEADER = re.compile(
    r"bytes=(?:(?P<first>[0-9]{1,18})-(?P<last>[0-9]{0,18})|-(?P<suffix>[0-9]{1,18}))",
    re.IGNORECASE,
)


def parse_range(header: str) -> slice | None:
    """Return None unless `header` is a single byte range. RFC 9110 lets a server ignore others."""
    if not (match := _RANGE_HEADER.fullmatch(header)):
        return None
    if match["suffix"]:
        length = int(match["suffix"])
        return slice(-length, None) if length else slice(0)
    return slice(int(match["first"]), int(match["last"]) + 1 if match["last"] else None)


def create_video_response(job: Job, content: Content, *, is_partial: bool = False) -> Response:
    headers = {
        "Accept-Ranges": "bytes",
        "Content-Disposition": f'inline; filename="{job.id}.{job.output_format}"',
        "X-Seed": job.seed,
    }
    if job.iou:
        headers["X-IoU"] = ", ".join(f"{iou:.3f}" for iou in job.iou)
    if is_partial:
        if not content.data:
            message = f"Range: it selects none of the video's {content.total_size} bytes"
            raise HTTPException(416, message, {"Content-Range": f"bytes */{content.total_size}"})
        headers["Content-Range"] = f"bytes {content.offset}-{content.end - 1}/{content.total_size}"
    status = 206 if is_partial else 200
    return Response(content.data, status, headers, MEDIA_TYPES[job.output_format])
