"""From `kill -9` of a worker that holds a request, to that request's result.

The stage has one replica, so the time includes starting a new worker. The floor is the start of
an interpreter that imports msgspec and pyzmq, as a worker must.
"""

from __future__ import annotations

import subprocess
import sys
from time import perf_counter

from .program import OURS, start, toy
from .report import Row
from .turns import medians

NAME = "from kill -9 of a worker to the retried result"
STAGES = [toy("same"), toy("hold"), toy("same")]


def run(quick: bool = False) -> list[Row]:
    with start(OURS, STAGES) as program:
        trials = [lambda: program.ask("recover"), _bare_start]
        program.ask("ready")
        ours, floor = medians(2 if quick else 15, trials, lambda trial: trial() * 1e3).values()
    return [
        Row(NAME, "ms", ours, floor, "Python starting, with msgspec and pyzmq"),
        Row(NAME, "ms", ours, 500, "the limit", at_most=1),
    ]


def _bare_start() -> float:
    began = perf_counter()
    command = [sys.executable, "-uc", "import msgspec, zmq; print()"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if not process.stdout.readline():
            raise RuntimeError("a bare interpreter could not import msgspec and pyzmq")
        return perf_counter() - began  # Don't count the time that it takes to exit.
