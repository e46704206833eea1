"""Charges a worker's time to its tasks, like a stopwatch: each reading ends one lap."""

from __future__ import annotations

from time import monotonic, perf_counter
from typing import Any

from orchestrator.wire.messages import MAX_COUNT, Load, Usage, UsageDetail
from orchestrator.wire.values import Audio, Output
from orchestrator.worker.runners.task import Task

_MAX_SPANS = 20_000  # For one task, which may be an endless stream.


class Meter:
    def __init__(self, load: Load) -> None:
        self.now = perf_counter()  # The latest reading, at which the current lap began.
        self._traced = load.traced
        self._to_orchestrator_time = monotonic() - self.now + load.clock

    def restart(self) -> None:
        """Begin a lap, and charge the time before it to nobody."""
        self.now = perf_counter()

    def computed(self, usage: Usage) -> None:
        """The lap was spent in the stage's code or its hooks."""
        now = perf_counter()
        usage.compute += now - self.now
        if self._traced:
            self._add_span(usage, "compute", now)
        self.now = now

    def transferred(self, usage: Usage, kind: str = "transfer") -> None:
        """The lap was spent decoding or encoding."""
        now = perf_counter()
        usage.transfer += now - self.now
        if self._traced:
            self._add_span(usage, kind, now)
        self.now = now

    def computed_together(self, tasks: list[Task]) -> None:
        """The lap was a batch or a step. Each of its tasks is charged all of it."""
        now = perf_counter()
        for task in tasks:
            task.usage.compute += now - self.now
            detail = task.usage.detail or _detail(task.usage)
            detail.calls += 1
            detail.batched += len(tasks)
            if self._traced:
                self._add_span(task.usage, "compute", now)
        self.now = now

    def _add_span(self, usage: Usage, kind: str, end: float) -> None:
        detail, offset = _detail(usage), self._to_orchestrator_time
        detail.spans = spans = detail.spans or []
        if len(spans) < _MAX_SPANS:
            spans.append((kind, self.now + offset, end + offset))


def count_output(usage: Usage, output: Output | Audio, request_input: Any) -> None:
    """Record the token counts and the seconds of sound of an output or a chunk."""
    output = output if isinstance(output, Output) else Output(output)
    value, meta = output.value, output.meta
    if not isinstance(meta, dict) or not isinstance(output.params, dict):
        raise TypeError("the meta and params of an Output must be dicts")
    detail = _detail(usage)
    if isinstance(value, Audio):
        detail.audio_s = (detail.audio_s or 0.0) + len(value.samples) / value.sample_rate
    elif isinstance(request_input, Audio):
        detail.audio_s = len(request_input.samples) / request_input.sample_rate
    stated = meta["usage"] if isinstance(meta.get("usage"), dict) else meta
    choices = meta["outputs"] if isinstance(meta.get("outputs"), list) else [meta]
    token_ids = [each.get("token_ids") for each in choices if isinstance(each, dict)]
    counted = sum(len(each) for each in token_ids if isinstance(each, list | tuple))
    detail.tokens_in = _count(stated.get("prompt_tokens")) or detail.tokens_in
    detail.tokens_out = _count(stated.get("completion_tokens")) or counted or detail.tokens_out


def _detail(usage: Usage) -> UsageDetail:
    usage.detail = detail = usage.detail or UsageDetail()
    return detail


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < MAX_COUNT else None
