"""Takes the scheduler's stats and events, on the loop's thread, for the totals and the files."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from time import monotonic
from typing import Any, NamedTuple

from orchestrator.config.graph import Pipeline
from orchestrator.metrics.histogram import Histogram
from orchestrator.metrics.stats_log import StatsLog
from orchestrator.metrics.timeline import DescribeWorker, Timeline
from orchestrator.metrics.totals import StageTotals
from orchestrator.scheduler.interface import RequestEvent
from orchestrator.scheduler.stats import BatchStats

_BULK = 2048  # How many are added up at a time: that stops the loop for about a millisecond.
# When a whole bulk arrives within this time, only a sample of it is sorted into the histograms'
# buckets, since sorting all would cost 3% of the throughput. Counts and sums stay exact.
_FLOOD_S = 0.25
_FLOOD_STRIDE = 11  # A prime, so that the sample does not fall into step with batches.


class MetricsFiles(NamedTuple):
    """The files that the user has asked for, as absolute paths."""

    log_stats: str | None = None  # A folder.
    trace: str | None = None


class Recorder:
    def __init__(
        self, pipeline: Pipeline, files: MetricsFiles, describe_worker: DescribeWorker
    ) -> None:
        self._stages = [StageTotals() for _ in pipeline.stages]
        self._latency = Histogram()
        self._not_ok = Counter[str]()  # By error code, or "dropped".
        # What has yet to be added up: the stats by stage, their number of tasks, and latencies.
        self._stats: list[list[BatchStats]] = [[] for _ in pipeline.stages]
        self._tasks = 0
        self._latencies: list[float] = []
        self._added_at = monotonic()
        self._log = self._timeline = None
        with ExitStack() as closers:
            if files.log_stats is not None:
                self._log = StatsLog(pipeline, files.log_stats, closers)
            if files.trace is not None:
                self._timeline = Timeline(pipeline, files.trace, describe_worker)
                closers.callback(self._timeline.close)
            self.close = closers.pop_all().close

    def add_stats(self, stats: list[BatchStats]) -> None:
        self._add_up_if_due()
        if self._log is not None:
            self._log.add(task for each in stats for task in each.rows())
        if self._timeline is not None:
            self._timeline.add_stats(stats)
        for each in stats:
            self._stats[each.position].append(each)
            self._tasks += len(each.compute)

    def add_events(self, events: list[RequestEvent]) -> None:
        if self._timeline is not None:
            self._timeline.add_events(events)
        latencies = self._latencies
        for event in events:
            if event.last:
                latencies.append(event.at - event.request.submitted_at)
                if event.error is not None:
                    self._not_ok[event.error.code] += 1
                elif event.kind == "dropped":
                    self._not_ok["dropped"] += 1
                elif event.kind == "refused":
                    self._not_ok["invalid_request"] += 1
        self._add_up_if_due()

    def count_invalid(self) -> None:
        """A prompt was refused before it reached the scheduler."""
        self._latency.add([0.0])
        self._not_ok["invalid_request"] += 1

    def describe(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The totals of the requests, and of each stage."""
        self._add_up(stride=1)
        outcomes = {"ok": self._latency.count - self._not_ok.total(), **self._not_ok}
        requests = {"outcomes": outcomes, "latency_ms": self._latency.describe()}
        return requests, [totals.describe() for totals in self._stages]

    def _add_up_if_due(self) -> None:
        if self._tasks >= _BULK or len(self._latencies) >= _BULK:
            self._add_up(_FLOOD_STRIDE if monotonic() - self._added_at < _FLOOD_S else 1)

    def _add_up(self, stride: int) -> None:
        for totals, stats in zip(self._stages, self._stats, strict=True):
            totals.add(stats, stride)
            stats.clear()
        self._latency.add(self._latencies, stride)
        self._latencies.clear()
        self._tasks, self._added_at = 0, monotonic()
