"""`/metrics`: the server's own figures, and each engine's, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from orchestrator.server.capacity import Capacity
from orchestrator.server.health import SERVING, health_of
from orchestrator.server.jobs import JobStore
from orchestrator.server.models import ModelRegistry

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# For each stage: the series, its key in `metrics()`, and its help.
_COUNTERS = (
    ("busy_seconds", "busy_s", "Time in the stage's code, over all its replicas."),
    ("restarts", "restarts", "Workers that were started again."),
    ("input_bytes", "bytes_in", "Bytes that it read."),
    ("output_bytes", "bytes_out", "Bytes that it wrote."),
    ("input_tokens", "tokens_in", "Tokens that it read."),
    ("output_tokens", "tokens_out", "Tokens that it wrote."),
)
_GAUGES = (
    ("queued", "queued", "Requests that wait for the stage."),
    ("running", "running", "Requests that its workers hold."),
    ("shared_bytes", "shared_bytes", "Shared memory that its outputs take."),
)
_HISTOGRAMS = (
    ("wait_seconds", "wait_ms", "A request's wait for the stage."),
    ("compute_seconds", "compute_ms", "A request's time in the stage."),
    ("transfer_seconds", "transfer_ms", "The time to move a request's input and output."),
    ("first_chunk_seconds", "first_chunk_ms", "The time to a stream's first chunk."),
    ("batch_size", "batch_size", "How many requests ran together with each."),
)
_WORKER_STATES = ("starting", "ready", "stuck", "sleeping", "dead")
_Figures = dict[str, Any]


class PrometheusMetrics:
    def __init__(self, models: ModelRegistry, capacity: Capacity, jobs: JobStore) -> None:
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

    def count(self, route: str, status: int, seconds: float) -> None:
        """By the route's pattern: a client's own paths would make series without end."""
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
        yield GaugeMetricFamily("omni_jobs", "Video jobs that are kept.", len(self._jobs))
        yield GaugeMetricFamily("omni_job_bytes", "The size of their files.", self._jobs.bytes)
        ready = GaugeMetricFamily("omni_ready", "1 if the model serves.", labels=["model"])
        for model in self._models:
            ready.add_metric([model.name], health_of(model)["status"] in SERVING)
        yield ready
        engines = {model.name: model.omni for model in self._models if model.loaded}
        figures = {name: omni.metrics() for name, omni in engines.items()}
        statuses = {name: omni.status() for name, omni in engines.items()}
        yield from _pipelines(figures, statuses)
        yield from _stages(figures)
        yield _workers(statuses)


def _pipelines(figures: dict[str, _Figures], statuses: dict[str, _Figures]) -> Iterator[Metric]:
    model = ["model"]
    ended = CounterMetricFamily("omni_requests", "By how they ended.", labels=[*model, "outcome"])
    latency = HistogramMetricFamily(
        "omni_request_duration_seconds", "From a prompt to its last output.", labels=model
    )
    in_flight = GaugeMetricFamily("omni_requests_in_flight", "Not ended yet.", labels=model)
    shared = GaugeMetricFamily("omni_shared_bytes", "Shared memory in use.", labels=model)
    sessions = GaugeMetricFamily("omni_sessions", "Open or waiting.", labels=[*model, "state"])
    for name, found in figures.items():
        for outcome, count in {"ok": 0, **found["requests"]["outcomes"]}.items():
            ended.add_metric([name, outcome], count)
        _add_spread(latency, [name], found["requests"], "latency_ms")
        in_flight.add_metric([name], found["requests"]["in_flight"])
        shared.add_metric([name], found["shared_bytes"])
        for state, count in statuses[name]["sessions"].items():
            sessions.add_metric([name, state], count)
    yield from (ended, latency, in_flight, shared, sessions)


def _stages(figures: dict[str, _Figures]) -> Iterator[Metric]:
    names = ["model", "stage"]
    rows = [([name, row["name"]], row) for name, each in figures.items() for row in each["stages"]]
    ended = CounterMetricFamily(
        "omni_stage_requests", "Requests that the stage ended.", labels=[*names, "outcome"]
    )
    for labels, row in rows:
        ended.add_metric([*labels, "ok"], row["completed"])
        ended.add_metric([*labels, "failed"], row["failed"])
    yield ended
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for name, key, text in table:
            family = kind(f"omni_stage_{name}", text, labels=names)
            for labels, row in rows:
                family.add_metric(labels, row[key])
            yield family
    for name, key, text in _HISTOGRAMS:
        spreads = HistogramMetricFamily(f"omni_stage_{name}", text, labels=names)
        for labels, row in rows:
            _add_spread(spreads, labels, row, key)
        yield spreads


def _workers(statuses: dict[str, _Figures]) -> Metric:
    labels = ["model", "stage", "state"]
    family = GaugeMetricFamily("omni_stage_workers", "Workers by state.", labels=labels)
    for name, status in statuses.items():
        for stage in status["stages"]:
            states = [worker["state"] for worker in stage["workers"]]
            for state in _WORKER_STATES:
                family.add_metric([name, stage["name"], state], states.count(state))
    return family


def _add_spread(family: HistogramMetricFamily, labels: list[str], row: _Figures, key: str) -> None:
    spread, unit = row[key], 1000 if key.endswith("_ms") else 1
    buckets = [(repr(float(f"{bound / unit:g}")), count) for bound, count in spread["buckets"]]
    family.add_metric(labels, [*buckets, ("+Inf", spread["count"])], spread["sum"] / unit)
