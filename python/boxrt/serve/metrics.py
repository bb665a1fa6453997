"""The job manager's Prometheus metrics."""

from collections.abc import Callable
from typing import Literal, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

Outcome = Literal["completed", "failed", "cancelled", "invalid", "queue_full"]

_BUCKET_SECONDS = (0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 900)


class Metrics:
    def __init__(self, count_jobs: Callable[[str], int]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._outcomes = Counter(
            "boxrt_jobs", "Jobs by how they ended.", ["outcome"], registry=registry
        )
        for outcome in get_args(Outcome):
            self._outcomes.labels(outcome)
        for status in "queued", "in_progress":
            gauge = Gauge(
                f"boxrt_jobs_{status}", f"Jobs whose status is {status}.", registry=registry
            )
            gauge.set_function(lambda status=status: count_jobs(status))  # type: ignore[misc]
        self.waits = Histogram(
            "boxrt_wait_seconds",
            "Until a job's first step.",
            buckets=_BUCKET_SECONDS,
            registry=registry,
        )
        self.latencies = Histogram(
            "boxrt_job_seconds", "Until a job's video.", buckets=_BUCKET_SECONDS, registry=registry
        )

    def count(self, outcome: Outcome) -> None:
        self._outcomes.labels(outcome).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)
