"""The user's program, for either side: it times requests, and checks every result.

It runs in an interpreter of its own. Each line of input names a trial and its numbers, and each
line of output is the seconds that a request took in that trial.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING, Any

from . import toys

if TYPE_CHECKING:
    from .chain import Chain
    from .ours import Ours

_stamps = count(1)


def latency(line: Chain | Ours, requests: int) -> float:
    return _one_by_one(line, [(f"prompt {n}", f"prompt {n}") for n in range(requests)])


def tensor(line: Chain | Ours, requests: int, size: int) -> float:
    stamps = [next(_stamps) for _ in range(requests)]
    return _one_by_one(line, [([size, n], toys.expected_sum(size, n)) for n in stamps])


def load(line: Chain | Ours, requests: int) -> float:
    prompts = [f"prompt {n}" for n in range(requests)]
    start = perf_counter()
    values = line.many(prompts)
    seconds = perf_counter() - start
    for value, prompt in zip(values, prompts, strict=True):
        _check(value, prompt)
    return seconds / requests


def flood(line: Chain | Ours, requests: int) -> float:
    """Keeps nothing for each request, so that any growth in memory is the pipeline's."""
    start, seen, squares = perf_counter(), 0, 0
    for index, value in line.lazily(f"prompt {n:09}" for n in range(requests)):
        _check(value, f"prompt {index:09}")
        seen += 1
        squares += index * index
    _check((seen, squares), (requests, sum(n * n for n in range(requests))))
    return (perf_counter() - start) / requests


def _one_by_one(line: Chain | Ours, cases: list[tuple[Any, Any]]) -> float:
    times = []
    for prompt, expected in cases:
        start = perf_counter()
        value = line.one(prompt)
        times.append(perf_counter() - start)
        _check(value, expected)
    return sorted(times)[len(times) // 2]


def _check(value: Any, expected: Any) -> None:
    if value != expected:
        raise RuntimeError(f"expected {expected!r}, and got {value!r}")


_TRIALS: dict[str, Callable[..., float]] = {f.__name__: f for f in (latency, tensor, load, flood)}


def _serve(side: str, folder: str, *stages: str) -> None:
    line: Chain | Ours
    with ExitStack() as stack:
        # Neither side pays for the other's imports.
        if side == "ours":
            from .ours import Ours

            line = Ours(stages, folder, stack)
        else:
            from .chain import Chain

            line = Chain(stages, folder, stack)
        for command in sys.stdin:
            trial, *numbers = command.split()
            print(_TRIALS[trial](line, *map(int, numbers)), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
