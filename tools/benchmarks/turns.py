"""Measures systems in alternating rounds, so that background load affects all of them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from .program import MIB, Program, Side, Stages, start
from .report import Median

K = TypeVar("K")
T = TypeVar("T")


def in_turns(rounds: int, sides: Iterable[K], measure: Callable[[K], T]) -> dict[K, list[T]]:
    """Measure each side once in every round, rotating which goes first."""
    results: dict[K, list[T]] = {side: [] for side in sides}
    order = list(results)
    for _ in range(rounds):
        for side in order:
            results[side].append(measure(side))
        order.append(order.pop(0))
    return results


def medians(rounds: int, sides: Iterable[K], measure: Callable[[K], float]) -> dict[K, Median]:
    return {side: Median(each) for side, each in in_turns(rounds, sides, measure).items()}


@contextmanager
def running(lines: Mapping[K, tuple[Side, Stages]]) -> Iterator[dict[K, Program]]:
    with ExitStack() as stack:
        programs = {}
        for key, (side, stages) in lines.items():
            programs[key] = program = stack.enter_context(start(side, stages))
            with program.turn():
                program.ask("ready")
        yield programs


@dataclass(frozen=True)
class Pace:
    rounds: int
    turn_s: float

    def race(self, programs: Mapping[K, Program], trial: str, *numbers: int) -> dict[K, Median]:
        """Seconds per request. Speeds differ a hundredfold, so each side runs for `turn_s`."""
        counts = {key: self._warm_up(each, trial, *numbers) for key, each in programs.items()}

        def measure(key: K) -> float:
            with programs[key].turn():
                return programs[key].ask(trial, counts[key], *numbers)

        return medians(self.rounds, programs, measure)

    def _warm_up(self, program: Program, trial: str, *numbers: int) -> int:
        """Warm the program up, and return how many requests take about `turn_s`."""
        with program.turn():
            program.ask(trial, count := 3, *numbers)
            while count * (seconds := program.ask(trial, count, *numbers)) < self.turn_s / 3:
                count *= 3
        return max(3, round(self.turn_s / seconds))


def cold_starts(
    rounds: int, lines: Mapping[K, tuple[Side, Stages]]
) -> tuple[dict[K, Median], dict[K, Median]]:
    """The seconds from a new interpreter to the first result, and the MiB in use then."""

    def measure(key: K) -> tuple[float, float]:
        began = time.perf_counter()
        with start(*lines[key]) as program:
            program.ask("latency", 1)
            return time.perf_counter() - began, program.pss_bytes() / MIB

    results = in_turns(rounds, lines, measure)
    return (
        {key: Median(seconds for seconds, _ in each) for key, each in results.items()},
        {key: Median(mib for _, mib in each) for key, each in results.items()},
    )
