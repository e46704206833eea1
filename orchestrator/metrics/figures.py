"""One request's figures, worked out only when somebody reads them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.config.graph import StageSpec
from orchestrator.scheduler.stats import TaskStats
from orchestrator.wire.messages import UsageDetail

_PLAIN = UsageDetail()


def request_metrics(
    submitted_at: float,
    at: float,
    position: int,
    tasks: Iterable[TaskStats],
    stages: Sequence[StageSpec],
) -> dict[str, Any]:
    """A request's figures as of time `at`, when the stage at `position` gave an output."""
    figures: dict[str, Any] = {"latency_ms": _ms(at - submitted_at)}
    by_stage: dict[int, list[TaskStats]] = {}
    for task in tasks:
        if task.ended <= at:
            by_stage.setdefault(task.position, []).append(task)
    if firsts := [each.first_chunk for each in by_stage.get(position, ()) if each.first_chunk]:
        figures["first_chunk_ms"] = _ms(min(firsts) - submitted_at)
    figures["stages"] = [
        _of_tasks(own, stages[place]) if len(own) > 1 else of_task(own[0], stages[place])
        for place, own in sorted(by_stage.items())
    ]
    return figures


def of_task(task: TaskStats, spec: StageSpec) -> dict[str, Any]:
    detail = task.detail or _PLAIN
    figures: dict[str, Any] = {
        "stage_id": spec.stage_id,
        "wait_ms": _ms(waited(task)),
        "compute_ms": _ms(task.compute),
        "transfer_ms": _ms(task.transfer),
        "bytes_in": task.bytes_in,
        "bytes_out": task.bytes_out,
        "batch_size": round(detail.batched / detail.calls, 2) if detail.calls else 1,
    }
    if task.first_chunk is not None:
        figures["first_chunk_ms"] = _ms(task.first_chunk - task.queued)
    if detail.tokens_in is not None:
        figures["tokens_in"] = detail.tokens_in
    if detail.tokens_out is not None:
        figures["tokens_out"] = detail.tokens_out
        figures["tokens_per_s"] = ratio(*decoded(task))
    if detail.audio_s is not None:
        figures["audio_s"] = round(detail.audio_s, 3)
        figures["real_time_factor"] = ratio(task.compute, detail.audio_s)
    return figures


def waited(task: TaskStats) -> float:
    """All of a task's time in which no worker did anything for it."""
    return max(0.0, task.ended - task.queued - task.compute - task.transfer)


def decoded(task: TaskStats) -> tuple[int, float]:
    """Tokens, and the seconds that they took. A stream's first, with the prefill, is left out."""
    tokens, first = (task.detail or _PLAIN).tokens_out or 0, task.first_chunk
    if tokens > 1 and first is not None and task.ended > first:
        return tokens - 1, task.ended - first
    return tokens, task.compute


def ratio(amount: float, per: float) -> float | None:
    return round(amount / per, 4) if per > 0 else None


def _of_tasks(tasks: list[TaskStats], spec: StageSpec) -> dict[str, Any]:
    """One stage's items, companions or attempts. Their work adds up, but their waits overlap."""
    details, summed = [each.detail or _PLAIN for each in tasks], UsageDetail()
    whole = TaskStats(queued=min(each.queued for each in tasks), detail=summed)
    for name in ("compute", "transfer", "bytes_in", "bytes_out"):
        setattr(whole, name, sum(getattr(each, name) for each in tasks))
    for name in ("tokens_in", "tokens_out", "audio_s"):
        told = [value for each in details if (value := getattr(each, name)) is not None]
        setattr(summed, name, sum(told) if told else None)
    summed.calls = sum(each.calls or 1 for each in details)
    summed.batched = sum(each.batched or 1 for each in details)
    whole.first_chunk = min((each.first_chunk for each in tasks if each.first_chunk), default=None)
    figures = of_task(whole, spec) | {"visits": len(tasks)}
    figures["wait_ms"] = _ms(min(map(waited, tasks)))
    if rates := [decoded(each) for each in tasks if each.detail and each.detail.tokens_out]:
        figures["tokens_per_s"] = ratio(*map(sum, zip(*rates, strict=True)))
    return figures


def _ms(seconds: float) -> float:
    return int(seconds * 1e6 + 0.5) / 1000  # A fifth of the time that `round` takes.
