"""One pass over `results.jsonl`: counts all of it, and picks the rows that the page can hold."""

from __future__ import annotations

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import msgspec

from orchestrator.batch.output.files import parse_or_none
from orchestrator.batch.report.rows import label, make_row
from orchestrator.batch.report.schema import ResultError, ResultLine, ResultMetrics, ResultStatus

_BUCKETS = 32
_MOST_KINDS = 200  # Of failure, and of stage. Only a file that we did not write has more.
_Kind = tuple[str, int | None]  # An error's code and stage.


@dataclass(frozen=True)
class ReportLimits:
    rows: int = 50_000
    """So many of the first results are listed. After them, only failures are."""
    failures: int = 20_000
    """The most of one kind to list after those, so that a flood does not hide a rare kind."""
    rare: int = 20
    """So many of each kind are listed however large the page has grown."""
    text_bytes: int = 48 * 2**20
    """Where the first rows take more than this, each gets an equal share for its texts."""
    page_bytes: int = 96 * 2**20
    row_characters: int = 200_000
    timed: int = 20_000
    """The charts are drawn from a random sample of about this many results."""


class ResultScan:
    def __init__(self, expected: int, file_bytes: int, limits: ReportLimits) -> None:
        self._limits = limits
        listed = max(1, min(expected, limits.rows))
        roomy = file_bytes * listed / max(expected, 1) <= limits.text_bytes
        share = limits.row_characters if roomy else limits.text_bytes // listed
        self._characters = min(share, limits.row_characters)
        self._chance = limits.timed / max(expected, 1)
        self._size = self._lines = self._unreadable = self._first = 0
        self._failed, self._listed = Counter[_Kind](), Counter[_Kind]()
        self._latencies = array("d")
        self._times = defaultdict[int, tuple["array[float]", ...]](_three_arrays)

    def rows(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The JSON of each row to list."""
        limits, draw = self._limits, Random(0).random
        for text in lines:
            # Three quarters of the page, so that later failures have room.
            first = self._lines < limits.rows and self._size < 0.75 * limits.page_bytes
            timed = draw() < self._chance and len(self._latencies) < 2 * limits.timed
            line = (
                parse_or_none(text, ResultLine)
                if first or timed
                else parse_or_none(text, ResultStatus)
            )
            if line is None:
                self._unreadable += bool(text.strip())
                continue
            self._lines += 1
            self._first += first
            if line.error is not None:
                first |= self._count_failure(line.error, first)
            elif timed and isinstance(line, ResultLine):
                self._time(line.metrics)
            if first and (
                whole := line if isinstance(line, ResultLine) else parse_or_none(text, ResultLine)
            ):
                row = script_json(make_row(whole, self._characters))
                self._size += len(row)
                yield row

    def totals(self) -> dict[str, Any]:
        return {
            "ok": self._lines - self._failed.total(),
            "failed": self._failed.total(),
            "unreadable": self._unreadable,
            "first": self._first,
            "failures": [
                {"code": kind[0], "stage": kind[1], "count": count, "listed": self._listed[kind]}
                for kind, count in self._failed.most_common()
            ],
            "timed": len(self._latencies),
            "latency": _spread(self._latencies) | _histogram(self._latencies),
            "times": [
                {"stage": stage, "phases": [_spread(each) for each in phases]}
                for stage, phases in self._times.items()
            ],
        }

    def _count_failure(self, error: ResultError, first: bool) -> bool:
        """Returns whether to list it."""
        kind, limits = (label(error.code), error.stage_id), self._limits
        if kind not in self._failed and len(self._failed) >= _MOST_KINDS:
            kind = "other", None
        self._failed[kind] += 1
        most = limits.failures if self._size < limits.page_bytes else limits.rare
        listed = first or self._listed[kind] < most
        self._listed[kind] += listed
        return listed

    def _time(self, metrics: ResultMetrics) -> None:
        if metrics.latency_ms is not None:
            self._latencies.append(metrics.latency_ms)
        for each in metrics.stages:
            if each.stage_id in self._times or len(self._times) < _MOST_KINDS:
                wait, compute, transfer = self._times[each.stage_id]
                wait.append(each.wait_ms or 0)
                compute.append(each.compute_ms or 0)
                transfer.append(each.transfer_ms or 0)


def script_json(value: Any) -> bytes:
    """JSON that can stand inside a script element: without `<`, nothing in it can end one."""
    try:
        text = msgspec.json.encode(value)
    except UnicodeEncodeError:  # A lone surrogate.
        text = json.dumps(msgspec.to_builtins(value)).encode()
    return text.replace(b"<", rb"\u003c")


def _three_arrays() -> tuple[array[float], ...]:
    return array("d"), array("d"), array("d")


def _spread(values: array[float]) -> dict[str, Any]:
    if not values:
        return {}
    ranked, last = sorted(values), len(values) - 1
    middle = (ranked[last // 2] + ranked[(last + 1) // 2]) / 2
    return {"mean": sum(ranked) / len(ranked), "p50": middle, "p95": ranked[round(0.95 * last)]}


def _histogram(values: array[float]) -> dict[str, Any]:
    if not values:
        return {}
    low, high = min(values), max(values)
    counts = [0] * (_BUCKETS if high > low else 1)
    for value in values:
        counts[min(int((value - low) / (high - low or 1) * _BUCKETS), _BUCKETS - 1)] += 1
    return {"low": low, "high": high, "counts": counts}
