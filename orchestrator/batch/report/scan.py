"""One pass over `results.jsonl`: counts all of it, and picks the rows that the page can hold."""

from __future__ import annotations

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random
from statistics import fmean, median
from typing import Any

import msgspec

from orchestrator.batch.output.files import parse_or_none
from orchestrator.batch.report.rows import label, make_row
from orchestrator.batch.report.schema import ResultError, ResultLine, ResultMetrics

_BUCKETS = 32
_Kind = tuple[str, int | None]  # An error's code and stage.


@dataclass(frozen=True)
class ReportLimits:
    rows: int = 50_000  # The first results are all listed. After them, only failures are.
    failures: int = 20_000  # Of each kind, so that a flood of one does not hide a rare one.
    rare: int = 20  # Failures of each kind that are listed however large the page has grown.
    text_bytes: int = 48 * 2**20  # If the first rows take more, each is cut to an equal share.
    page_bytes: int = 96 * 2**20
    row_characters: int = 200_000
    timed: int = 20_000  # The charts are drawn from a random sample of about this many results.


class ResultScan:
    def __init__(self, expected: int, file_bytes: int, limits: ReportLimits) -> None:
        self._limits = limits
        listed = max(1, min(expected, limits.rows))
        roomy = file_bytes * listed / max(expected, 1) <= limits.text_bytes
        share = limits.row_characters if roomy else limits.text_bytes // listed
        self._characters = min(share, limits.row_characters)
        self._chance = limits.timed / max(expected, 1)
        self._size = self._lines = self._unreadable = self._first = self._dropped = 0
        self._failed, self._listed = Counter[_Kind](), Counter[_Kind]()
        self._latencies = array("d")
        self._times: dict[int, list[array[float]]]  # By stage: wait, compute, transfer.
        self._times = defaultdict(lambda: [array("d") for _ in range(3)])

    def rows(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The JSON of each row to list."""
        limits, draw = self._limits, Random(0).random
        for text in lines:
            if (line := parse_or_none(text, ResultLine)) is None:
                self._unreadable += bool(text.strip())
                continue
            # Three quarters of the page, so that later failures have room.
            listed = self._lines < limits.rows and self._size < 0.75 * limits.page_bytes
            self._lines += 1
            self._first += listed
            if line.error is not None:
                listed = self._count_failure(line.error, listed)
            elif line.reason is not None:
                self._dropped += 1
            elif draw() < self._chance:
                self._time(line.metrics)
            if listed:
                row = script_json(make_row(line, self._characters))
                self._size += len(row)
                yield row

    def totals(self) -> dict[str, Any]:
        return {
            "ok": self._lines - self._failed.total() - self._dropped,
            "dropped": self._dropped,
            "failed": self._failed.total(),
            "unreadable": self._unreadable,
            "first": self._first,
            "failures": [
                {"code": kind[0], "stage": kind[1], "count": count, "listed": self._listed[kind]}
                for kind, count in self._failed.most_common()
            ],
            "timed": len(self._latencies),
            "latency": _histogram(self._latencies) if self._latencies else {},
            "times": [
                {"stage": stage, "phases": [_spread(each) for each in phases]}
                for stage, phases in self._times.items()
            ],
        }

    def _count_failure(self, error: ResultError, first: bool) -> bool:
        """Count a failure by its kind, and return whether the page lists it."""
        kind, limits = (label(error.code), error.stage_id), self._limits
        self._failed[kind] += 1
        most = limits.failures if self._size < limits.page_bytes else limits.rare
        listed = first or self._listed[kind] < most
        self._listed[kind] += listed
        return listed

    def _time(self, metrics: ResultMetrics) -> None:
        if metrics.latency_ms is not None:
            self._latencies.append(metrics.latency_ms)
        for each in metrics.stages:
            for phase, ms in zip(self._times[each.stage_id], each.phases(), strict=True):
                phase.append(ms)


def script_json(value: Any) -> bytes:
    """JSON that can stand inside a script element: without `<`, nothing in it can end one."""
    try:
        text = msgspec.json.encode(value)
    except UnicodeEncodeError:  # A lone surrogate.
        text = json.dumps(msgspec.to_builtins(value)).encode()
    return text.replace(b"<", rb"\u003c")


def _spread(values: array[float]) -> dict[str, Any]:
    p95 = sorted(values)[round(0.95 * (len(values) - 1))]
    return {"mean": fmean(values), "p50": median(values), "p95": p95}


def _histogram(values: array[float]) -> dict[str, Any]:
    low, high = min(values), max(values)
    counts = [0] * (_BUCKETS if high > low else 1)
    for value in values:
        counts[min(int((value - low) / (high - low or 1) * _BUCKETS), _BUCKETS - 1)] += 1
    return _spread(values) | {"low": low, "high": high, "counts": counts}
