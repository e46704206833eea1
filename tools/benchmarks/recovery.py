"""From `kill -9` of a worker that holds a request, to that request's result.

The stage has one replica, so the time includes starting a new worker. No worker can start faster
than an interpreter that imports zmq and msgspec, which is timed between the kills.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from .ours import Ours
from .report import Row

_PATIENCE_S = 60


def run(quick: bool = False) -> list[Row]:
    recoveries, floors = [], []
    with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        line = Ours(("same", "hold", "same"), folder, stack)
        for number in range(2 if quick else 15):
            recoveries.append(_recover(line, thread, os.path.join(folder, f"fifo{number}")))
            floors.append(_bare_start())
    name, ours = "from kill -9 of a worker to the retried result", median(recoveries) * 1e3
    return [
        Row(name, "ms", ours, median(floors) * 1e3, "Python starting, with zmq and msgspec"),
        Row(name, "ms", ours, 500, "the limit", at_most=1),
    ]


def _recover(line: Ours, thread: Executor, fifo: str) -> float:
    os.mkfifo(fifo)
    with open(fifo, "r+b", buffering=0) as news:
        result = thread.submit(line.one, fifo)
        if not select.select([news], [], [], _PATIENCE_S)[0]:
            raise RuntimeError("the request never reached the stage that holds it")
        os.unlink(fifo)
        victim, began = _holder(line), perf_counter()
        os.kill(victim, signal.SIGKILL)
    value = result.result(_PATIENCE_S)
    seconds = perf_counter() - began
    if value != [fifo, _holder(line)] or _holder(line) == victim:
        raise RuntimeError(f"expected the answer of a new worker to {fifo!r}, and got {value!r}")
    return seconds


def _holder(line: Ours) -> int:
    (worker,) = line.omni.status()["stages"][1]["workers"]
    return int(worker["pid"])


def _bare_start() -> float:
    began = perf_counter()
    command = [sys.executable, "-uc", "import zmq, msgspec; print()"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if not process.stdout.readline():
            raise RuntimeError("a bare interpreter could not import zmq and msgspec")
        return perf_counter() - began  # Its exit is no part of a start.
