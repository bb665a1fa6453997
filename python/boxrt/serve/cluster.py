"""The server as a Ray Serve application.

All ingresses share one job manager, so a job can be polled through any of them.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self, cast

import ray
from fastapi import FastAPI
from pydantic import PositiveInt
from ray import serve
from starlette.exceptions import HTTPException

from boxrt.errors import InputError
from boxrt.serve.app import create_app
from boxrt.serve.connections import create_listener, format_url
from boxrt.serve.job_manager import JobManager
from boxrt.serve.remote import RemoteProxy, RemoteWorkers
from boxrt.serve.settings import Settings
from boxrt.validation import translate_validation_errors

_APPLICATION_NAME = "boxrt"
_SHUTDOWN_POLL_SECONDS = 0.1
_MAX_ONGOING_REQUESTS = 10_000  # the job manager bounds the work, and polls must not queue


class ClusterSettings(Settings):
    replicas: PositiveInt = 1
    ingresses: PositiveInt = 2
    cpus_per_replica: PositiveInt = 1


def _is_server_error(record: logging.LogRecord) -> bool:
    """Ray would log a traceback for each 400, 404 and 429."""
    return not (record.exc_info and isinstance(record.exc_info[1], HTTPException | InputError))


class Model:
    """Imports torch only in the replica's process."""

    def __init__(self, settings: Settings) -> None:
        from boxrt.serve.worker import ModelWorker

        logging.getLogger("ray.serve").addFilter(_is_server_error)
        self._worker = ModelWorker.create(settings)
        self.get_model_info, self.render = self._worker.get_model_info, self._worker.render

    async def check_health(self) -> None:
        """Ray replaces a replica in which this raises."""
        await self._worker.check_health()


class Board(JobManager):
    async def __init__(self, settings: Settings, models: Any) -> None:  # type: ignore[misc]
        super().__init__(settings)
        logging.getLogger("ray.serve").addFilter(_is_server_error)
        # In the background, so that the probes are answered while the models load.
        workers = RemoteWorkers(models, settings.stall_seconds)
        self._opening = asyncio.create_task(self.open(workers))

    async def check_health(self) -> None:
        if self._opening.done():
            self._opening.result()

    async def __del__(self) -> None:
        await self.close()


class Ingress:
    def __init__(self, settings: Settings, job_manager: Any) -> None:
        self._settings, self._job_manager = settings, job_manager

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(cast(JobManager, RemoteProxy(self._job_manager)), self._settings)


class Cluster:
    """Runs the application on the current Ray cluster, or on a new one if there is none.

    Ray's own shutdown closes the HTTP proxy before it notifies any replica. Only the process that
    starts the shutdown can therefore drain the jobs while clients can still download them.
    """

    def __init__(self, settings: ClusterSettings, host: str, port: int) -> None:
        self._application, self._exit_stack = _bind_deployments(settings), ExitStack()
        with create_listener(host, port, has_key=True) as listener:  # Ray's proxy binds it again
            self.url = format_url(listener)
            self._http_options = {"host": host, "port": listener.getsockname()[1]}

    def __enter__(self) -> Self:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        with ExitStack() as stack:
            ray.init(include_dashboard=False)
            stack.callback(ray.shutdown)
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler kills the cluster
            if serve.status().proxies:  # Ray would ignore the address, and stop every application
                raise InputError(
                    "Ray Serve is already running on this cluster; stop it with `serve shutdown`, "
                    "or deploy boxrt.serve.cluster:build to it"
                )
            serve.start(http_options=self._http_options)
            stack.callback(serve.shutdown)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def load_model(self) -> None:
        serve.run(self._application, name=_APPLICATION_NAME)

    def drain(self) -> None:
        job_manager = serve.get_deployment_handle(Board.__name__, _APPLICATION_NAME)
        try:
            job_manager.drain.remote().result()
        finally:  # after an interrupt, Ray would wait for the remaining jobs' requests
            job_manager.close.remote().result()


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """`arguments` are the fields of `ClusterSettings`."""
    with translate_validation_errors():
        settings = ClusterSettings(**{"api_key": os.environ.get("BOXRT_API_KEY"), **arguments})
    return _bind_deployments(settings)


def _bind_deployments(settings: ClusterSettings) -> serve.Application:
    if not settings.api_key:
        raise InputError("api_key: Ray listens on every interface, so set BOXRT_API_KEY")

    def deployment(deployment_class: Any, replicas: int, **resources: float) -> Any:
        return serve.deployment(
            deployment_class,
            num_replicas=replicas,
            max_ongoing_requests=_MAX_ONGOING_REQUESTS,
            graceful_shutdown_timeout_s=settings.stall_seconds,  # a replica finishes its jobs
            graceful_shutdown_wait_loop_s=_SHUTDOWN_POLL_SECONDS,
            ray_actor_options={"num_cpus": 0} | resources,
            logging_config={"enable_access_log": False},
        )

    gpus = 0 if settings.device == "cpu" else 1
    models = deployment(Model, settings.replicas, num_cpus=settings.cpus_per_replica, num_gpus=gpus)
    job_manager = deployment(Board, 1).bind(settings, models.bind(settings))
    ingress = deployment(serve.ingress()(Ingress), settings.ingresses)
    application: serve.Application = ingress.bind(settings, job_manager)
    return application
