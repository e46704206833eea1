"""What the metrics that are always on cost, and what following the summary's advice gains.

The product has no switch for its metrics, so the other side has them taken out here: the clock in
each worker, and the scheduler's accounts, the recorder and the sampler in the orchestrator. Both
sides run `overhead`'s load, in turns.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, cast

from orchestrator import Omni

from . import caller, toys
from .program import Program
from .report import Row

_WITHOUT = "the same, with the metrics taken out"


def run(quick: bool = False) -> Iterator[Row]:
    yield from _cost(*((1, 1_000) if quick else (41, 10_000)))
    yield from _advice(12 if quick else 200)


def _cost(rounds: int, requests: int) -> Iterator[Row]:
    with _start("with") as ours, _start("without") as bare:
        times: dict[Program, list[float]] = {ours: [], bare: []}
        for side in times:
            side.ask("load", requests)
        before = {side: side.cpu_seconds() for side in times}
        for turn in range(rounds):
            for side in (ours, bare) if turn % 2 else (bare, ours):
                times[side].append(side.ask("load", requests))
        cpu = [(side.cpu_seconds() - before[side]) / rounds / requests * 1e6 for side in times]
    rate, bare_rate = (1 / median(each) for each in times.values())
    name = "requests under load, with metrics"
    yield Row(name, "a second", rate, bare_rate, _WITHOUT, at_least=0.9)
    yield Row("CPU of all processes for each of them", "µs", cpu[0], cpu[1], _WITHOUT)


def _advice(requests: int) -> Iterator[Row]:
    for name, what in (("waits", "waits 20 ms"), ("computes", "computes for 20 ms")):
        with TemporaryDirectory() as folder:
            path = _write(folder, [f"{toys.__file__}:{each}" for each in ("same", name, "same")])
            before, advice = _timed(path, requests, [])
            if advice["name"] != name:
                raise RuntimeError(f"the summary does not name {name!r}: {advice['text']}")
            after, _ = _timed(path, requests, advice["set"])
        settings = " ".join(f"--set {each}" for each in advice["set"]) or "no advice"
        title = f"{requests} prompts, one stage that {what}, with {settings}"
        bound = 0.8 if advice["set"] else None  # One core leaves nothing to advise.
        yield Row(title, "s", after, before, "before the advice", at_most=bound)


def _timed(path: str, requests: int, overrides: list[str]) -> tuple[float, dict[str, Any]]:
    prompts = list(map(str, range(requests)))
    with Omni(path, overrides=overrides) as omni:
        began = time.perf_counter()
        values = [out.value for out in omni.generate(prompts, use_tqdm=False)]
        seconds = time.perf_counter() - began
        if values != prompts:
            raise RuntimeError(f"expected the prompts back, and got {values}")
        return seconds, omni.metrics()["bottleneck"]


def _write(folder: str, stages: list[str]) -> str:
    path = Path(folder, "pipeline.yaml")
    path.write_text(json.dumps({"stage_args": [{"stage_type": each} for each in stages]}))
    return str(path)


@contextmanager
def _start(side: str) -> Iterator[Program]:
    command = [sys.executable, "-m", __name__, side]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        yield Program(process)


def _take_out_metrics() -> None:
    from orchestrator.metrics.recorder import Recorder
    from orchestrator.metrics.sampler import Sampler
    from orchestrator.scheduler import batching, reports

    assert "_record" in vars(batching)
    vars(batching)["_record"] = lambda *_: []
    parts = [(reports, "_record"), (Recorder, "add_stats"), (Recorder, "add_events")]
    for owner, name in (*parts, (Sampler, "refresh")):
        assert name in vars(owner)
        setattr(owner, name, "".format)


def _serve(side: str) -> None:
    file = Path(toys.__file__)
    if side == "without":
        _take_out_metrics()
        file = file.with_name("unmetered.py")
    with TemporaryDirectory() as folder, Omni(_write(folder, [f"{file}:same"] * 3)) as omni:

        def many(prompts: list[str]) -> list[str]:
            return [output.value for output in omni.generate(prompts, use_tqdm=False)]

        for command in sys.stdin:
            seconds = caller.load(cast(Any, SimpleNamespace(many=many)), int(command.split()[1]))
            (output,) = omni.generate(["counted?"], use_tqdm=False)
            if len(output.metrics["stages"]) != (3 if side == "with" else 0):
                raise RuntimeError(f"the side {side} metrics has {output.metrics}")
            print(seconds, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
