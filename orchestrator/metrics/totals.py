"""What the tasks of one stage add up to. They are added in bulk, which keeps this cheap."""

from __future__ import annotations

from collections import Counter
from operator import add, sub
from typing import Any

from orchestrator.metrics.figures import decoded, ratio
from orchestrator.metrics.histogram import COUNTS, Histogram
from orchestrator.scheduler.stats import BatchStats, TaskStats


class StageTotals:
    def __init__(self) -> None:
        self._wait, self._compute, self._transfer = Histogram(), Histogram(), Histogram()
        self._first_chunk, self._batch = Histogram(), Histogram(COUNTS)
        self._sums = Counter[str]()
        self._decode_s = self._audio_s = self._audio_compute_s = 0.0

    def add(self, stats: list[BatchStats], stride: int) -> None:
        """The histograms of times look at one task in `stride`."""
        compute, transfer, spent = list[float](), list[float](), list[float]()
        first_chunks, batch_sizes = list[float](), list[float]()
        bytes_in, bytes_out = list[int](), list[int]()
        for each in stats:
            compute += each.compute
            transfer += each.transfer
            spent += [each.ended - each.queued] * len(each.compute)
            bytes_in += each.bytes_in
            bytes_out += each.bytes_out
            if each.first_chunk:
                first_chunks.append(each.first_chunk - each.queued)
            if each.detail is not None:
                self._add_detail(each.row(each.first_order))
                if each.detail.calls:
                    batch_sizes.append(each.detail.batched / each.detail.calls)
        self._sums.update(bytes_in=sum(bytes_in), bytes_out=sum(bytes_out))
        count, computed, moved = len(compute), sum(compute), sum(transfer)
        self._compute.add_sample(compute[::stride], count, computed)
        self._transfer.add_sample(transfer[::stride], count, moved)
        waits = map(sub, spent[::stride], map(add, compute[::stride], transfer[::stride]))
        self._wait.add_sample(list(waits), count, sum(spent) - computed - moved)
        self._first_chunk.add(first_chunks)
        self._batch.add(batch_sizes)
        alone = count - len(batch_sizes)
        self._batch.add_sample([1], alone, alone)

    def _add_detail(self, task: TaskStats) -> None:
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
