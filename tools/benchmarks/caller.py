"""The user's program, for every side: it times requests, and checks every result.

It runs in an interpreter of its own. Each line of input names a trial and its numbers, and each
line of output is the seconds that a request, or a chunk, took in that trial.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from itertools import count
from threading import Thread
from time import perf_counter
from typing import Any

from . import toys
from .line import Line

_stamps = count(1)


def latency(line: Line, requests: int) -> float:
    return _one_by_one(line, [(f"prompt {n}", f"prompt {n}") for n in range(requests)])


def tensor(line: Line, requests: int, size: int) -> float:
    stamps = [next(_stamps) for _ in range(requests)]
    return _one_by_one(line, [([size, n], toys.expected_sum(size, n)) for n in stamps])


def load(line: Line, requests: int) -> float:
    prompts = [f"prompt {n}" for n in range(requests)]
    start = perf_counter()
    values = line.many(prompts)
    seconds = perf_counter() - start
    for value, prompt in zip(values, prompts, strict=True):
        check(value, prompt)
    return seconds / requests


def flood(line: Line, requests: int) -> float:
    """Seconds between results under load. The time to fill the pipeline does not count.

    It keeps nothing for each request, so that any growth in memory is the pipeline's.
    """
    first, seen, squares = 0.0, 0, 0
    for index, value in line.lazily(f"prompt {n:09}" for n in range(requests)):
        first = first or perf_counter()
        check(value, f"prompt {index:09}")
        seen += 1
        squares += index * index
    seconds = perf_counter() - first
    check((seen, squares), (requests, sum(n * n for n in range(requests))))
    return seconds / (requests - 1)


def stream(line: Line, chunks: int, streams: int = 1) -> float:
    expected = list(toys.count_down(chunks))
    start = perf_counter()
    for _ in range(streams):
        check(list(line.stream(chunks)), expected)
    return (perf_counter() - start) / (chunks * streams)


def recover(line: Line) -> float:
    """From `kill -9` of the worker that holds a request, to that request's result."""
    fifo, kills = os.path.join(os.environ["TMPDIR"], "holder"), []

    def kill() -> None:
        with open(fifo) as news:
            victim = int(news.read())
        os.unlink(fifo)
        kills.append((victim, perf_counter()))
        os.kill(victim, signal.SIGKILL)

    os.mkfifo(fifo)
    Thread(target=kill, daemon=True).start()
    echo, worker = line.one(fifo)
    ended = perf_counter()
    ((victim, began),) = kills
    check((echo, worker == victim), (fifo, False))
    return ended - began


def _one_by_one(line: Line, cases: list[tuple[Any, Any]]) -> float:
    times = []
    for prompt, expected in cases:
        start = perf_counter()
        value = line.one(prompt)
        times.append(perf_counter() - start)
        check(value, expected)
    return sorted(times)[len(times) // 2]


def check(value: Any, expected: Any) -> None:
    if value != expected:
        raise RuntimeError(f"expected {expected!r:.200}, and got {value!r:.200}")


def serve(*trials: Callable[..., float]) -> None:
    by_name = {trial.__name__: trial for trial in trials} | {"ready": lambda _: 0.0}
    side, folder, *stages = sys.argv[1:]
    module, _, name = side.partition(":")  # Import only the side that is measured.
    with open(os.dup(1), "w") as answers, ExitStack() as stack:
        os.dup2(2, 1)  # Keep what a side prints out of our answers on standard output.
        line = vars(import_module(f".{module}", __package__))[name](stages, folder, stack)
        for command in sys.stdin:
            trial, *numbers = command.split()
            print(by_name[trial](line, *map(int, numbers)), file=answers, flush=True)


if __name__ == "__main__":
    serve(latency, tensor, load, flood, stream, recover)
