"""What all visits and requests add up to. They come in bulk, which is what makes this cheap."""

from __future__ import annotations

from collections import Counter
from typing import Any

from orchestrator.metrics.figures import decoded, ratio
from orchestrator.metrics.histogram import COUNTS, Histogram
from orchestrator.wire.messages import Usage


class StageTotals:
    def __init__(self) -> None:
        self._wait, self._compute, self._transfer = Histogram(), Histogram(), Histogram()
        self._first_chunk, self._batch = Histogram(), Histogram(COUNTS)
        self._sums = Counter[str]()
        self._decode_s = self._audio_s = self._audio_compute_s = 0.0

    def add(self, visits: list[Usage], stride: int) -> None:
        self._wait.add([v.ended - v.queued - v.compute - v.transfer for v in visits], stride)
        self._compute.add([v.compute for v in visits], stride)
        self._transfer.add([v.transfer for v in visits], stride)
        self._sums["bytes_in"] += sum([v.bytes_in for v in visits])
        self._sums["bytes_out"] += sum([v.bytes_out for v in visits])
        rich = [
            v
            for v in visits
            if v.calls or v.first_chunk or v.tokens_in or v.tokens_out or v.audio_s
        ]
        self._batch.repeat(1, len(visits) - len(rich))
        self._add_rich(rich)

    def _add_rich(self, visits: list[Usage]) -> None:
        """Those that shared a batch, or had chunks, tokens or sound."""
        self._batch.add([v.batched / v.calls if v.calls else 1 for v in visits])
        self._first_chunk.add([v.first_chunk - v.queued for v in visits if v.first_chunk])
        for visit in visits:
            if visit.tokens_in:
                self._sums["tokens_in"] += visit.tokens_in
            if visit.tokens_out:
                tokens, seconds = decoded(visit)
                self._sums["tokens_out"] += visit.tokens_out
                self._sums["decoded"] += tokens
                self._decode_s += seconds
            if visit.audio_s:
                self._audio_s += visit.audio_s
                self._audio_compute_s += visit.compute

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
