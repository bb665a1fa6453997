"""Receives a request's body within the server's size and time limits, and validates it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request

from boxrt.errors import InputError
from boxrt.serve.fields import parse_fields
from boxrt.serve.settings import Settings
from boxrt.validation import translate_validation_errors

_MIN_BYTES_PER_SECOND = 1024
# Few threads, because each competes for the GIL with the event loop that answers /health.
_executor = ThreadPoolExecutor(2, "boxrt-request")


async def run_cpu_bound[Result](function: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(_executor.submit(function))


async def read_body[Schema: BaseModel](
    request: Request, schema_class: type[Schema], settings: Settings
) -> Schema:
    body, content_type = await _receive(request, settings), request.headers.get("content-type", "")
    return await run_cpu_bound(
        lambda: _validate(parse_fields(body, content_type, settings.max_scene_mib), schema_class)
    )


def build_openapi_body(schema_class: type[BaseModel]) -> dict[str, Any]:
    """OpenAPI cannot infer the schema from `read_body`."""
    schema = {"schema": schema_class.model_json_schema()}
    return {"requestBody": {"content": {"multipart/form-data": schema}, "required": True}}


async def _receive(request: Request, settings: Settings) -> bytes:
    """Each chunk extends the deadline by its size, so sending a byte at a time also times out."""
    _check_size(int(request.headers.get("content-length", 0)), settings)
    body, loop, timeout = BytesIO(), asyncio.get_running_loop(), settings.upload_timeout_seconds
    deadline = loop.time() + timeout
    try:
        async with asyncio.timeout_at(deadline) as timer:
            async for chunk in request.stream():
                _check_size(body.tell() + len(chunk), settings)
                body.write(chunk)
                deadline = min(deadline + len(chunk) / _MIN_BYTES_PER_SECOND, loop.time() + timeout)
                timer.reschedule(deadline)
    except TimeoutError:
        message = f"the upload stalled for {timeout:g} seconds after {body.tell():,} bytes"
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return body.getvalue()


def _check_size(byte_count: int, settings: Settings) -> None:
    if byte_count > settings.max_upload_mib * 2**20:
        message = f"a request may contain at most {settings.max_upload_mib} MiB; send less"
        raise HTTPException(413, message)


def _validate[Schema: BaseModel](fields: dict[str, object], schema_class: type[Schema]) -> Schema:
    for name in fields:
        if name not in schema_class.model_fields:
            raise InputError(
                f"{name[:40]!r} is not a field; use {', '.join(schema_class.model_fields)}"
            )
    with translate_validation_errors():
        return schema_class.model_validate(fields)
