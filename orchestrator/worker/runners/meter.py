"""Charges a worker's time to its requests. One clock runs, and each reading starts the next lap."""

from __future__ import annotations

from time import monotonic, perf_counter
from typing import Any

from orchestrator.wire.messages import Load, Usage, UsageDetail
from orchestrator.wire.values import Audio, Output

_MOST_SPANS = 20_000  # Of one task, which may be an endless stream.


class Meter:
    def __init__(self, load: Load) -> None:
        self._traced = load.traced
        self._lap = perf_counter()
        self._offset = monotonic() - self._lap + load.clock

    def begin(self) -> None:
        self._lap = perf_counter()

    def computed(self, usage: Usage) -> None:
        start, self._lap = self._lap, perf_counter()
        usage.compute += self._lap - start
        if self._traced:
            self._span(usage, "compute", start)

    def moved(self, usage: Usage, kind: str = "transfer") -> None:
        start, self._lap = self._lap, perf_counter()
        usage.transfer += self._lap - start
        if self._traced:
            self._span(usage, kind, start)

    def shared(self, usages: list[Usage]) -> None:
        """A batch or a step has run."""
        start, self._lap = self._lap, perf_counter()
        for usage in usages:
            usage.compute += self._lap - start
            detail = usage.detail or _detail(usage)
            detail.calls += 1
            detail.batched += len(usages)
            if self._traced:
                self._span(usage, "compute", start)

    def _span(self, usage: Usage, kind: str, start: float) -> None:
        detail = _detail(usage)
        detail.spans = spans = detail.spans or []
        if len(spans) < _MOST_SPANS:
            spans.append((kind, start + self._offset, self._lap + self._offset))


def count_output(usage: Usage, made: Output | Audio, given: Any) -> None:
    """Note the tokens and the sound that an output or a chunk tells of."""
    value, meta = (made.value, made.meta) if isinstance(made, Output) else (made, {})
    detail = _detail(usage)
    if isinstance(value, Audio):
        detail.audio_s = (detail.audio_s or 0.0) + _seconds(value)
    elif isinstance(given, Audio):
        detail.audio_s = _seconds(given)
    told = meta["usage"] if isinstance(meta.get("usage"), dict) else meta
    several = meta["outputs"] if isinstance(meta.get("outputs"), list) else [meta]
    listed = [each.get("token_ids") for each in several if isinstance(each, dict)]
    counted = sum(len(each) for each in listed if isinstance(each, list | tuple))
    detail.tokens_in = _count(told.get("prompt_tokens")) or detail.tokens_in
    detail.tokens_out = _count(told.get("completion_tokens")) or counted or detail.tokens_out


def _detail(usage: Usage) -> UsageDetail:
    usage.detail = detail = usage.detail or UsageDetail()
    return detail


def _seconds(audio: Audio) -> float:
    return float(len(audio.samples) / audio.sample_rate)


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None
