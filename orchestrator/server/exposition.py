"""`/metrics`: the server's own figures, and each engine's, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from starlette.types import Scope

from orchestrator.server.capacity import Capacity
from orchestrator.server.jobs import Jobs
from orchestrator.server.models import Registry

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Exposition:
    def __init__(self, models: Registry, capacity: Capacity, jobs: Jobs) -> None:
        self._models, self._capacity, self._jobs = models, capacity, jobs
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._answers = Counter(
            "omni_http_requests",
            "HTTP requests by route and status. 499 is a client that left.",
            ("route", "status"),
            registry=registry,
        )
        self._durations = Histogram(
            "omni_http_request_duration_seconds",
            "From a request's headers to the end of its answer.",
            ("route",),
            registry=registry,
            buckets=_BUCKETS,
        )
        self._series: dict[tuple[str, int], tuple[Any, Any]] = {}

    def count(self, scope: Scope, status: int, seconds: float) -> None:
        """By the route's pattern: a client's own paths would make series without end."""
        route = scope["route"].path if "route" in scope else "none"
        if (series := self._series.get((route, status))) is None:
            series = self._answers.labels(route, status), self._durations.labels(route)
            self._series[route, status] = series
        series[0].inc()
        series[1].observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        capacity = self._capacity
        yield GaugeMetricFamily("omni_http_requests_held", "Requests in hand.", capacity.requests)
        yield GaugeMetricFamily("omni_http_held_bytes", "What they brought.", capacity.bytes)
        yield GaugeMetricFamily("omni_jobs", "Video jobs that are kept.", len(list(self._jobs)))
        yield GaugeMetricFamily("omni_job_bytes", "The size of their files.", self._jobs.bytes)
