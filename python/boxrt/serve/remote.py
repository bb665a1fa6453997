"""Proxies that give Ray Serve's handles the interfaces of their deployments."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from ray.exceptions import RayActorError, RayTaskError

from boxrt.errors import GenerationError
from boxrt.serve.events import AcceptedEvent, JobEvent, ModelInfo
from boxrt.serve.schemas import VideoRequest

_log = logging.getLogger("ray.serve")
_RESPONSE_TIMEOUT_SECONDS = 30  # Ray would wait for ever for a replica to exist
_PROBE_SECONDS = 5


class ReplicaLost(GenerationError):
    """The replica that was handling a call died."""


class RemoteProxy:
    """Propagates each method's result, exception and cancellation."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def call(*arguments: object) -> Any:
            with _translate_ray_errors(getattr(self._handle, name).remote(*arguments)) as response:
                return await response

        return call


class RemoteWorkers:
    """Dispatches to any of a deployment's workers. A job whose replica dies is retried once."""

    def __init__(self, handle: Any, restart_seconds: float) -> None:
        self._proxy, self._streams = RemoteProxy(handle), handle.options(stream=True)
        self._restart_seconds = restart_seconds

    async def get_model_info(self) -> ModelInfo:
        model_info: ModelInfo = await self._proxy.get_model_info()
        return model_info

    async def check_health(self) -> None:
        await _await_with_timeout(_PROBE_SECONDS, self.get_model_info())

    async def render(self, video_request: VideoRequest) -> AsyncGenerator[JobEvent]:
        accepted = False
        # Only once, or a request that crashes a replica would crash each of them in turn.
        for is_retry, timeout in (False, _RESPONSE_TIMEOUT_SECONDS), (True, self._restart_seconds):
            try:
                async with aclosing(self._attempt(video_request, timeout)) as events:
                    async for event in events:
                        if not isinstance(event, AcceptedEvent):
                            yield event
                        elif not accepted:
                            accepted, video_request = (
                                True,
                                video_request.model_copy(update={"seed": event.seed}),
                            )
                            yield event
                return
            except ReplicaLost:
                if is_retry:
                    raise
                _log.warning("A worker died; retrying its job on another")

    async def _attempt(
        self, video_request: VideoRequest, timeout: float
    ) -> AsyncGenerator[JobEvent]:
        with _translate_ray_errors(self._streams.render.remote(video_request)) as stream:
            yield await _await_with_timeout(timeout, anext(stream))
            async for event in stream:
                yield event


@contextmanager
def _translate_ray_errors(response: Any) -> Iterator[Any]:
    try:
        yield response
    except RayTaskError as error:
        raise error.cause from error
    except RayActorError as error:
        raise ReplicaLost("the process that had this job died") from error
    except asyncio.CancelledError, GeneratorExit, GenerationError:
        response.cancel()
        raise


async def _await_with_timeout(seconds: float, awaitable: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return await awaitable
    except TimeoutError:
        raise GenerationError(f"no replica of the model answered in {seconds:g} seconds") from None
