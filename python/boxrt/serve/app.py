"""The web application: the authenticated API, health probes, the editor, and JSON errors."""

from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import boxrt
from boxrt.errors import GenerationError, InputError
from boxrt.serve.api import create_editor_api_routes, create_video_routes
from boxrt.serve.auth import Authenticator
from boxrt.serve.job_manager import JobManager, create_unavailable_error
from boxrt.serve.settings import Settings

_EDITOR = Path(__file__).with_name("editor")
# Not from `mimetypes`, which on some systems reports scripts as plain text.
_EDITOR_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_EDITOR_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; media-src blob:; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(jobs: JobManager, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="boxrt",
        version=boxrt.__version__,
        docs_url=None,  # these two pages load scripts from a CDN
        redoc_url=None,
    )
    authenticator = Authenticator(settings)
    for routes in (
        create_video_routes(jobs, settings, authenticator),
        create_editor_api_routes(jobs, settings),
        _create_metrics_route(jobs),
    ):
        app.include_router(routes, dependencies=[Depends(authenticator)])
    app.include_router(_create_probe_routes(jobs))
    app.include_router(_create_editor_routes(), include_in_schema=False)
    _add_error_handlers(app)
    return app


def _create_metrics_route(jobs: JobManager) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await jobs.export_metrics(), media_type=CONTENT_TYPE_LATEST)

    return routes


def _create_probe_routes(jobs: JobManager) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> dict[str, str]:
        await jobs.check_service()
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> dict[str, str]:
        await jobs.check_ready()
        return {"status": "ready"}

    return routes


def _create_editor_routes() -> APIRouter:
    routes = APIRouter()
    files = {path.name: path for path in _EDITOR.iterdir() if path.suffix in _EDITOR_TYPES}

    @routes.get("/")
    async def page() -> Response:
        return await part("index.html")

    @routes.get("/editor/{name}")
    async def part(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        media_type = _EDITOR_TYPES[files[name].suffix]
        return FileResponse(files[name], headers=_EDITOR_HEADERS, media_type=media_type)

    return routes


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        return _create_error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(InputError)
    @app.exception_handler(ClientDisconnect)
    async def handle_input_error(_: Request, error: Exception) -> Response:
        return _create_error_response(400, str(error))

    @app.exception_handler(GenerationError)
    async def handle_generation_error(request: Request, error: GenerationError) -> Response:
        return await handle_http_error(request, create_unavailable_error(str(error)))

    @app.exception_handler(RequestValidationError)
    async def handle_query_error(_: Request, error: RequestValidationError) -> Response:
        return _create_error_response(
            400, "; ".join(f"{x['loc'][-1]}: {x['msg']}" for x in error.errors())
        )

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_: Request, error: Exception) -> Response:
        return _create_error_response(500, "the server's log has the cause")


def _create_error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    code = HTTPStatus(status).name.lower()
    return JSONResponse({"error": {"code": code, "message": message}}, status, headers)
