"""Runs a server in the main thread until a signal stops it."""

import logging
import os
import signal
import time
from contextlib import AbstractContextManager, suppress
from threading import Timer
from typing import Any, Protocol

_log = logging.getLogger("boxrt.serve")
_EXIT_TIMEOUT_SECONDS = 1


class Service(AbstractContextManager[object], Protocol):
    """Entering it starts to listen. Leaving it cancels the jobs and removes their files."""

    url: str

    def load_model(self) -> None: ...

    def drain(self) -> None: ...


def serve_until_stopped(service: Service) -> None:
    """SIGTERM and Ctrl-C drain the queue. Only a further Ctrl-C cancels the remaining jobs."""
    _set_handler(signal.default_int_handler, "SIGINT", "SIGTERM", "SIGHUP")
    with suppress(KeyboardInterrupt), service:
        try:
            _log.info("Listening on %s, and loading the model", service.url)
            service.load_model()
            with suppress(KeyboardInterrupt):
                _log.info("Ready. The box editor is at %s", service.url)
                while True:
                    time.sleep(1)
            _set_handler(signal.SIG_IGN, "SIGTERM", "SIGHUP")
            _log.info("Finishing the accepted jobs; Ctrl-C cancels them")
            service.drain()
        finally:  # no signal may interrupt the removal of the files
            _set_handler(signal.SIG_IGN, "SIGINT", "SIGTERM", "SIGHUP")
    # The interpreter would wait for a cancelled job's thread, and one step can take minutes.
    timer = Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()


def _set_handler(handler: Any, *signal_names: str) -> None:
    """Skips a signal that is ignored, as SIGHUP is under nohup, or that the system lacks."""
    for number in signal.Signals:
        if number.name in signal_names and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)
