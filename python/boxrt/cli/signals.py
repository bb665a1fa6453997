"""Ctrl-C, SIGTERM and SIGHUP unwind a command, which removes its temporary files, and exit."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

_STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CLEANUP_SECONDS = 1.0  # for which a repeated signal does not interrupt the first one's cleanup
_REDELIVERY_SECONDS = 0.01


class _StopHandler:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.is_exiting = False
        self.previous_unraisable_hook = sys.unraisablehook
        self._cleanup_deadline = 0.0

    def handle_signal(self, number: int, frame: object) -> None:
        is_cleaning_up = self.is_exiting or sys.exception() is not None
        if is_cleaning_up and time.monotonic() < self._cleanup_deadline:
            return
        if self.is_exiting:  # probably waiting for a step, and an exception would be printed
            os._exit(128 + number)
        self.signal_number, self._cleanup_deadline = number, time.monotonic() + _CLEANUP_SECONDS
        raise KeyboardInterrupt

    def handle_unraisable(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Python prints and discards an interrupt that occurs in a finalizer, so send it again."""
        if unraisable.exc_type is KeyboardInterrupt and self.signal_number:
            self._cleanup_deadline = 0.0
            Timer(_REDELIVERY_SECONDS, os.kill, (os.getpid(), self.signal_number)).start()
        else:
            self.previous_unraisable_hook(unraisable)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Raise `KeyboardInterrupt` in the block, and exit with 128 plus the signal's number."""
    handler = _StopHandler()
    sys.unraisablehook = handler.handle_unraisable
    previous_handlers = {
        number: signal.signal(number, handler.handle_signal)
        for number in _STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    except BaseException as error:  # an extension module may convert an interrupt into any error
        has_succeeded = isinstance(error, SystemExit) and not error.code  # as a drained server has
        if handler.signal_number is None or has_succeeded:
            raise
        sys.exit(128 + handler.signal_number)
    finally:
        handler.is_exiting = True
        sys.unraisablehook = handler.previous_unraisable_hook
        if handler.signal_number is None:
            for number, previous_handler in previous_handlers.items():
                signal.signal(number, previous_handler)
