"""One request's figures, worked out only when somebody reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from orchestrator.config.graph import StageSpec
from orchestrator.wire.messages import UsageDetail

_PLAIN = UsageDetail()


class Account(msgspec.Struct, gc=False):
    """What a task took. Times are seconds, on the orchestrator's clock.

    The scheduler keeps these fields as a tuple, which costs a third as much to make and to add up.
    """

    position: int = 0
    compute: float = 0.0
    transfer: float = 0.0
    queued: float = 0.0
    ended: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0
    first_chunk: float | None = None
    detail: UsageDetail | None = None
    request_id: str = ""
    worker: int = 0  # Its epoch.


WIDTH = len(Account.__struct_fields__)


def request_metrics(
    born: float, at: float, position: int, usage: Sequence[Any], stages: Sequence[StageSpec]
) -> dict[str, Any]:
    """As they stood when the stage at `position` gave an output, `at` that time."""
    figures: dict[str, Any] = {"latency_ms": _ms(at - born)}
    by_stage: dict[int, list[Account]] = {}
    for start in range(0, len(usage), WIDTH):
        if (task := Account(*usage[start : start + WIDTH])).ended <= at:
            by_stage.setdefault(task.position, []).append(task)
    if firsts := [each.first_chunk for each in by_stage.get(position, ()) if each.first_chunk]:
        figures["first_chunk_ms"] = _ms(min(firsts) - born)
    figures["stages"] = [
        _together(tasks, stages[place]) if len(tasks) > 1 else of_task(tasks[0], stages[place])
        for place, tasks in sorted(by_stage.items())
    ]
    return figures


def of_task(task: Account, spec: StageSpec) -> dict[str, Any]:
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


def waited(task: Account) -> float:
    """All of a task's time in which no worker did anything for it."""
    return max(0.0, task.ended - task.queued - task.compute - task.transfer)


def decoded(task: Account) -> tuple[int, float]:
    """Tokens, and the seconds that they took. In a stream the first, with the prefill, is out."""
    tokens, first = (task.detail or _PLAIN).tokens_out or 0, task.first_chunk
    if tokens > 1 and first is not None and task.ended > first:
        return tokens - 1, task.ended - first
    return tokens, task.compute


def ratio(amount: float, per: float) -> float | None:
    return round(amount / per, 4) if per > 0 else None


def _together(tasks: list[Account], spec: StageSpec) -> dict[str, Any]:
    """Items or companions. Their work adds up, and their waits, which overlap, do not."""
    details, summed = [each.detail or _PLAIN for each in tasks], UsageDetail()
    whole = Account(queued=min(each.queued for each in tasks), detail=summed)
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
