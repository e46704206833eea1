"""What all tasks and requests add up to. They come in bulk, which is what makes this cheap."""

from __future__ import annotations

from collections import Counter
from itertools import compress
from operator import add, sub
from typing import Any

from orchestrator.metrics.figures import WIDTH, Account, decoded, ratio
from orchestrator.metrics.histogram import COUNTS, Histogram
from orchestrator.scheduler.state import BatchStats


class StageTotals:
    def __init__(self) -> None:
        self._wait, self._compute, self._transfer = Histogram(), Histogram(), Histogram()
        self._first_chunk, self._batch = Histogram(), Histogram(COUNTS)
        self._sums = Counter[str]()
        self._decode_s = self._audio_s = self._audio_compute_s = 0.0

    def add(self, flat: list[Any], stride: int) -> None:
        """`flat` has entries end to end. Slices make columns of it, with no Python for a task."""
        compute, transfer, queued, ended, bytes_in, bytes_out, firsts, details = (
            flat[column::WIDTH] for column in range(1, 9)
        )
        count = len(compute)
        self._add_times(compute, transfer, list(map(sub, ended, queued)), stride)
        self._sums.update(bytes_in=sum(bytes_in), bytes_out=sum(bytes_out))
        if any(firsts):
            self._first_chunk.add([*map(sub, filter(None, firsts), compress(queued, firsts))])
        batches = [each.batched / each.calls for each in filter(None, details) if each.calls]
        self._batch.add(batches)
        self._batch.add_sample([1], count - len(batches), count - len(batches))
        for start in compress(range(0, len(flat), WIDTH), details) if any(details) else ():
            self._count(Account(*flat[start : start + WIDTH]))

    def add_legs(self, legs: list[BatchStats], stride: int) -> None:
        compute, transfer, spent = list[float](), list[float](), list[float]()
        for leg in legs:
            compute += leg.compute
            transfer += leg.transfer
            spent += [leg.ended - leg.queued] * len(leg.compute)
            self._sums["bytes_in"] += sum(leg.bytes_in)
            self._sums["bytes_out"] += sum(leg.bytes_out)
        self._add_times(compute, transfer, spent, stride)
        self._batch.add_sample([1], len(compute), len(compute))

    def _add_times(
        self, compute: list[float], transfer: list[float], spent: list[float], stride: int
    ) -> None:
        count, computed, moved = len(compute), sum(compute), sum(transfer)
        self._compute.add_sample(compute[::stride], count, computed)
        self._transfer.add_sample(transfer[::stride], count, moved)
        waits = map(sub, spent[::stride], map(add, compute[::stride], transfer[::stride]))
        self._wait.add_sample(list(waits), count, sum(spent) - computed - moved)

    def _count(self, task: Account) -> None:
        assert task.detail is not None
        self._sums["tokens_in"] += task.detail.tokens_in or 0
        if task.detail.tokens_out:
            tokens, seconds = decoded(task)
            self._sums["tokens_out"] += task.detail.tokens_out
            self._sums["decoded"] += tokens
            self._decode_s += seconds
        if task.detail.audio_s:
            self._audio_s += task.detail.audio_s
            self._audio_compute_s += task.compute

    def describe(self) -> dict[str, Any]:
        sums = self._sums
        return {
            "visits": self._compute.count,
            **{key: sums[key] for key in ("bytes_in", "bytes_out", "tokens_in", "tokens_out")},
            "tokens_per_s": ratio(sums["decoded"], self._decode_s),
            "audio_s": round(self._audio_s, 3),
            "real_time_factor": ratio(self._audio_compute_s, self._audio_s),
            "wait_ms": self._wait.describe(),
            "compute_ms": self._compute.describe(),
            "transfer_ms": self._transfer.describe(),
            "first_chunk_ms": self._first_chunk.describe(),
            "batch_size": self._batch.describe(),
        }


class RequestTotals:
    def __init__(self) -> None:
        self.latency = Histogram()
        self.failures = Counter[str]()

    def describe(self) -> dict[str, Any]:
        outcomes = {"ok": self.latency.count - self.failures.total(), **self.failures}
        return {"outcomes": outcomes, "latency_ms": self.latency.describe()}
