from contextlib import ExitStack

import pytest

from boxrt.serve.local import Server
from boxrt.serve.settings import Settings
from boxrt.serve.worker import ModelWorker
from support.clients import create_client


@pytest.fixture
def start_server(shapes):
    """Starts a real server on loopback, in this process. It is stopped after the test."""
    with ExitStack() as servers:

        def start(runtime=shapes, **overrides):
            settings = Settings(**{"model": "shapes"} | overrides)
            server = servers.enter_context(Server(settings, port=0))
            server.open(ModelWorker(runtime, settings))
            return server

        yield start


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def client(server):
    with create_client(server.url) as client:
        yield client
