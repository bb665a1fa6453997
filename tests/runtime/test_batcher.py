"""Long queues, with a stub in place of the model."""

from threading import Event

import numpy as np
import pytest

from boxrt import Cancelled, Video
from boxrt.runtime.batcher import Batcher
from boxrt.runtime.future import GenerationFuture

VIDEO = Video(np.zeros((1, 1, 1, 3), np.uint8), 8, 0)
TIMEOUT_SECONDS = 60


class StubRequest:
    step_count = 1

    def __init__(self, batch_key, accesses):
        self._batch_key, self._accesses = batch_key, accesses

    @property
    def batch_key(self):
        self._accesses.append(self)
        return self._batch_key


def count_accesses(queue_length, batch_size):
    """The number of times that the first five batches inspect any request."""
    accesses, counts, finished, batcher = [], [], Event(), Batcher()

    def run(batch, between_steps):
        between_steps()
        counts.append(len(accesses))
        for future in batch:
            future.complete(VIDEO)
        if len(counts) == 6:
            finished.set()

    cancel = Event()
    cancel.is_set = lambda: accesses.append(cancel)
    requests = [StubRequest(index % 3, accesses) for index in range(queue_length)]
    batcher.add([GenerationFuture(x, batch_size, None, cancel) for x in requests], run)
    assert finished.wait(TIMEOUT_SECONDS)
    batcher.close()
    return counts[5] - counts[0]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_work_per_batch_does_not_depend_on_the_queue_length(batch_size):
    assert count_accesses(200, batch_size) == count_accesses(1000, batch_size)


def test_cancellation_reaches_the_end_of_a_long_queue_during_one_batch():
    cancel, batcher, outcomes = Event(), Batcher(), []
    futures = [GenerationFuture(StubRequest(0, []), 1, None, None) for _ in range(300)]
    last = GenerationFuture(StubRequest(0, []), 1, None, cancel)

    def run(batch, between_steps):
        if batch == futures[:1]:
            cancel.set()
            for _ in range(3):
                between_steps()
            outcomes.append(last.done())
        batch[0].complete(VIDEO)

    batcher.add([*futures, last], run)
    assert isinstance(last.exception(TIMEOUT_SECONDS), Cancelled)
    batcher.close()
    assert outcomes == [True]
