"""Takes in what the scheduler accounts for, on the loop's thread."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from itertools import islice, starmap
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.config.graph import Pipeline
from orchestrator.metrics.figures import Account
from orchestrator.metrics.stats_log import StatsLog
from orchestrator.metrics.timeline import Timeline
from orchestrator.metrics.totals import RequestTotals, StageTotals
from orchestrator.scheduler.state import BatchStats, Event, Request

if TYPE_CHECKING:
    from orchestrator.engine.workers.replicas import Replica

_BULK = 2048  # How many are added up at a time: that stops the loop for under a millisecond.
# Sorting every value into a bucket would cost a flood of tiny requests 3% of its speed.
_FLOOD_S = 0.25  # For a whole bulk.
_FLOOD_STRIDE = 11  # A prime, so that it does not fall into step with batches.


class Wishes(NamedTuple):
    """The files that the user has asked for, as absolute paths."""

    log_stats: str | None = None  # A folder.
    trace: str | None = None


class Recorder:
    def __init__(self, pipeline: Pipeline, wishes: Wishes = Wishes()) -> None:  # noqa: B008
        self._stages = [StageTotals() for _ in pipeline.stages]
        self._requests = RequestTotals()
        # What is yet to be added up: each stage's accounts end to end, its legs, and their number.
        self._flat: list[list[Any]] = [[] for _ in pipeline.stages]
        self._legs: list[list[BatchStats]] = [[] for _ in pipeline.stages]
        self._visits = 0
        self._latencies: list[float] = []
        self._added_at = monotonic()
        self._live: Mapping[str, Request] = {}
        self._active_s = 0.0
        self._counted = 0.0  # The time up to which that has been counted,
        self._idle = True  # and whether nothing was in flight then.
        self._log = self._timeline = None
        with ExitStack() as closers:
            if wishes.log_stats is not None:
                self._log = closers.enter_context(closing(StatsLog(pipeline, wishes.log_stats)))
            if wishes.trace is not None:
                self._timeline = closers.enter_context(closing(Timeline(pipeline, wishes.trace)))
            self._closers = closers.pop_all()

    def watch(
        self, live: Mapping[str, Request], workers: Mapping[int, Replica], end: Callable[[], None]
    ) -> None:
        """Learn where the requests in flight are, and the workers by epoch. `close` calls `end`."""
        self._live = live
        self._closers.callback(end)
        if self._timeline is not None:
            self._timeline.workers = workers

    def take(
        self,
        usage: list[tuple[Any, ...]],
        events: list[Event],
        legs: list[tuple[BatchStats, list[Request]]],
    ) -> None:
        """Runs at each turn of the loop that has any. It empties `usage` and `legs`."""
        if self._log is not None:
            in_convoys = [leg.account_of(x.order, x.id) for leg, some in legs for x in some]
            self._log.add(starmap(Account, usage + in_convoys))
        if self._timeline is not None:  # A traced worker's answers are never brief.
            self._timeline.add(starmap(Account, usage), events, self._live)
        if usage:
            for entry in usage:
                self._flat[entry[0]].extend(entry)
            self._visits += len(usage)
            usage.clear()
        if legs:
            for leg, requests in legs:
                self._legs[leg.position].append(leg)
                self._visits += len(requests)
            legs.clear()
        if events:
            self._note(events)
        if self._visits >= _BULK or len(self._latencies) >= _BULK:
            self._add_up(_FLOOD_STRIDE if monotonic() - self._added_at < _FLOOD_S else 1)

    def _note(self, events: list[Event]) -> None:
        latencies = self._latencies
        for event in events:
            if event.last:
                latencies.append(event.at - event.request.born)
                if event.error is not None:
                    self._requests.failures[event.error.code] += 1
                elif event.kind == "refused":
                    self._requests.failures["invalid_request"] += 1
        since = self._began([event.request for event in events]) if self._idle else self._counted
        self._counted = max(events[-1].at, since)
        self._active_s += self._counted - since
        self._idle = not self._live

    def _began(self, requests: list[Request]) -> float:
        """When the pipeline stopped being idle, if these have been in flight since."""
        requests += islice(self._live.values(), 1)
        return max(self._counted, min([request.born for request in requests]))

    def count_invalid(self, now: float) -> None:
        """A prompt was turned away before it reached the scheduler."""
        self._requests.latency.add([0.0])
        self._requests.failures["invalid_request"] += 1

    def _add_up(self, stride: int) -> None:
        for totals, flat, legs in zip(self._stages, self._flat, self._legs, strict=True):
            if flat:
                totals.add(flat, stride)
                flat.clear()
            if legs:
                totals.add_legs(legs, stride)
                legs.clear()
        self._requests.latency.add(self._latencies, stride)
        self._latencies.clear()
        self._visits, self._added_at = 0, monotonic()

    def describe(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The totals of the requests, and of each stage."""
        self._add_up(stride=1)
        return self._requests.describe(), [totals.describe() for totals in self._stages]

    def active_s(self, now: float) -> float:
        """For how long there has been a request in flight."""
        if not self._live:
            return self._active_s
        return self._active_s + now - (self._began([]) if self._idle else self._counted)

    def close(self) -> None:
        self._closers.close()
