"""The server in one process."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from threading import Thread
from typing import Self, cast

import uvicorn

from boxrt.serve.app import create_app
from boxrt.serve.connections import TimeoutProtocol, create_listener, format_url
from boxrt.serve.events import Worker
from boxrt.serve.job_manager import JobManager
from boxrt.serve.settings import Settings

_SHUTDOWN_TIMEOUT_SECONDS = 10
# Longer than proxies and clients keep an idle connection, or their next request may meet its close.
_KEEP_ALIVE_SECONDS = 75


class Server:
    """Serves from its own thread, so that the caller can load the model meanwhile."""

    def __init__(self, settings: Settings, host: str = "127.0.0.1", port: int = 8000) -> None:
        self._socket = create_listener(host, port, has_key=bool(settings.api_key))
        self.url = format_url(self._socket)
        self._settings, self._jobs = settings, JobManager(settings)
        protocol = partial(TimeoutProtocol, settings.upload_timeout_seconds)
        config = uvicorn.Config(
            create_app(self._jobs, settings),
            http=cast(type[asyncio.Protocol], protocol),
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = Thread(target=lambda: asyncio.run(self._serve()), name="boxrt-http")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._await(self._jobs.close())
        finally:
            self._http.should_exit = True
            self._thread.join()

    def open(self, worker: Worker) -> None:
        self._await(self._jobs.open(worker))

    def load_model(self) -> None:
        from boxrt.serve.worker import ModelWorker  # imports torch, which takes seconds

        self.open(ModelWorker.create(self._settings))

    def drain(self) -> None:
        self._await(self._jobs.drain())

    async def _serve(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await self._http.serve([self._socket])

    def _await(self, coroutine: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop.result()).result()
