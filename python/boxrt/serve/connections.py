"""The listening socket, and the timeout of the connections that it accepts."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from boxrt.errors import InputError
from boxrt.serve.auth import is_loopback


def create_listener(host: str, port: int, *, has_key: bool) -> socket.socket:
    if not (has_key or is_loopback(host)):
        raise InputError(
            f"host: other machines can reach {host!r}, so it needs an API key; set BOXRT_API_KEY"
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # asyncio sets this only on sockets that it made. Without it each reply can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class TimeoutProtocol(H11Protocol):
    """Closes a connection that stalls where neither uvicorn nor the application would notice.

    That is before the end of its headers, or within the body of a request already rejected.
    """

    def __init__(self, timeout_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout_seconds = timeout_seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._start_timer()

    def shutdown(self) -> None:
        """uvicorn would wait for an unfinished upload, which can no longer become a job."""
        if self.cycle is not None and self.cycle.more_body:
            self.transport.close()
        else:
            super().shutdown()

    def _start_timer(self) -> None:
        """uvicorn cancels this timer when data arrives or the connection closes."""
        self.timeout_keep_alive_task = self.loop.call_later(
            self._timeout_seconds, self.transport.close
        )
