"""The requests that wait for a runtime's worker. No operation's cost grows with their number."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from itertools import islice

from boxrt.runtime.future import GenerationFuture


class RequestQueue:
    """Not thread-safe. It uses `OrderedDict`, as a dict's first key is slow to find after pops."""

    def __init__(self) -> None:
        self._by_age = OrderedDict[GenerationFuture, None]()
        self._by_last_poll = OrderedDict[GenerationFuture, None]()
        self._by_batch_key = defaultdict[Hashable, OrderedDict[GenerationFuture, None]](OrderedDict)

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, future: GenerationFuture) -> None:
        self._by_age[future] = self._by_last_poll[future] = None
        self._by_batch_key[future.request.batch_key][future] = None

    def remove(self, future: GenerationFuture) -> None:
        key = future.request.batch_key
        del self._by_age[future], self._by_last_poll[future], self._by_batch_key[key][future]
        if not self._by_batch_key[key]:
            del self._by_batch_key[key]

    def pop_batch(self) -> list[GenerationFuture]:
        """Remove the oldest request, and the next compatible ones that each `batch_size` allows."""
        oldest = next(iter(self._by_age))
        batch: list[GenerationFuture] = []
        max_size = oldest.batch_size
        for future in self._by_batch_key[oldest.request.batch_key]:
            if len(batch) < future.batch_size:
                batch.append(future)
                max_size = min(max_size, future.batch_size)
            if len(batch) == max_size:
                break
        for future in batch:
            self.remove(future)
        return batch

    def select_for_polling(self, max_count: int) -> list[GenerationFuture]:
        """Return the requests that were selected least recently."""
        futures = list(islice(self._by_last_poll, max_count))
        for future in futures:
            self._by_last_poll.move_to_end(future)
        return futures
