"""`log_stats`: a JSONL file for each stage, with a line for each task."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing

import msgspec

from orchestrator.config.graph import Pipeline, StageSpec
from orchestrator.metrics.figures import of_task
from orchestrator.metrics.files import BackgroundWriter
from orchestrator.scheduler.stats import TaskStats


class StatsLog:
    def __init__(self, pipeline: Pipeline, folder: str, closers: ExitStack) -> None:
        self._stages = pipeline.stages
        self._encode = msgspec.json.Encoder().encode_lines
        self._files = [closers.enter_context(closing(_open(folder, s))) for s in self._stages]

    def add(self, tasks: Iterable[TaskStats]) -> None:
        to_wall_clock = time.time() - time.monotonic()
        lines: dict[int, list[object]] = {}
        for task in tasks:
            line = {"time": round(task.ended + to_wall_clock, 3), "request_id": task.request_id}
            line |= of_task(task, self._stages[task.position])
            lines.setdefault(task.position, []).append(line)
        for position, some in lines.items():
            self._files[position].write(self._encode(some))


def _open(folder: str, spec: StageSpec) -> BackgroundWriter:
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", spec.name)[:64]
    path = os.path.join(folder, f"stage-{spec.stage_id}-{name}.jsonl")
    writer = BackgroundWriter("log_stats", path, os.O_APPEND)
    if _is_torn(path):
        writer.write(b"\n")
    return writer


def _is_torn(path: str) -> bool:
    """Whether an earlier run was killed, or ran out of room, in the middle of a line."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"
    except OSError:  # It is empty.
        return False
