"""What the report reads of `run.json` and of a line of `results.jsonl`."""

from __future__ import annotations

from typing import Any

import msgspec


class StageTotals(msgspec.Struct):
    stage_id: int
    name: str = ""
    replicas: int = 1
    completed: int = 0
    failed: int = 0
    busy_s: float = 0.0
    restarts: int = 0
    utilization: float | None = None
    tokens_per_s: float | None = None
    real_time_factor: float | None = None


class Bottleneck(msgspec.Struct):
    text: str = ""


class Summary(msgspec.Struct):
    prompts: int = 0
    resumed: int = 0
    skipped_lines: int = 0
    elapsed_s: float = 0.0
    stages: list[StageTotals] = []
    bottleneck: Bottleneck | None = None


class Run(msgspec.Struct):
    name: str = "omni-run"
    pipeline: Any = None
    settings: Any = None
    kept_despite: list[str] = []
    summary: Summary | None = None


class Error(msgspec.Struct, gc=False):
    code: str
    message: str = ""
    stage_id: int | None = None


class Verdict(msgspec.Struct, gc=False):
    """All that is needed of a line that is only counted."""

    index: int
    error: Error | None = None


class Entry(msgspec.Struct):
    stage_id: int | None = None
    value: Any = None
    path: str | None = None


class StageTimes(msgspec.Struct, gc=False):
    stage_id: int
    wait_ms: float | None = None
    compute_ms: float | None = None
    transfer_ms: float | None = None


class Metrics(msgspec.Struct):
    latency_ms: float | None = None
    stages: list[StageTimes] = []


class Line(msgspec.Struct):
    index: int
    id: str = ""
    prompt: Any = None
    error: Error | None = None
    outputs: list[Entry] = []
    extra: dict[str, Any] = {}
    metrics: Metrics = msgspec.field(default_factory=Metrics)
