"""State that a forked child does not inherit."""

import os
from collections.abc import Callable


class ProcessLocal[Value]:
    """Like `threading.local`, for processes.

    A fork copies queues and held locks, but not the threads that would serve or release them.
    """

    def __init__(self, create_value: Callable[[], Value]) -> None:
        self._create_value = create_value
        self._values: dict[int, Value] = {}

    def get(self) -> Value:
        if (pid := os.getpid()) not in self._values:
            self._values.setdefault(pid, self._create_value())  # atomic, if two threads get here
        return self._values[pid]
