"""What the runtime costs: three toy stages, beside the same three in a hand-written pyzmq chain.

The sides take turns, so that a busy moment falls on both, and each figure is a median of rounds.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import TypeVar

from .program import MIB, Program, Side, start
from .report import Row

T = TypeVar("T")
_CHAIN = "pyzmq chain"
_TENSOR_STAGES = ("make_tensor", "same", "add_up")
# The allocator, and how the threads interleave, move the peak a little between like runs.
_ALLOCATOR_NOISE = 0.03


def run(quick: bool = False) -> Iterator[Row]:
    rounds = 1 if quick else 9
    yield from _small_requests(rounds, 10 if quick else 1)
    yield from _tensors(rounds, 3 if quick else 15)
    yield from _cold_starts(rounds)
    yield _idle(1 if quick else 10)
    yield _growth(1_000 if quick else 100_000)


def _in_turns(rounds: int, ours: Callable[[], T], peer: Callable[[], T]) -> tuple[list[T], list[T]]:
    results: tuple[list[T], list[T]] = ([], [])
    turns = [(ours, results[0]), (peer, results[1])]
    for _ in range(rounds):
        for measure, figures in turns:
            figures.append(measure())
        turns.reverse()
    return results


def _race(
    rounds: int, ours: Program, chain: Program, trial: str, *numbers: int
) -> tuple[float, float]:
    """Each side's seconds for a request, after a round of warming up."""
    our_times, chain_times = _in_turns(
        1 + rounds, lambda: ours.ask(trial, *numbers), lambda: chain.ask(trial, *numbers)
    )
    return median(our_times[1:]), median(chain_times[1:])


def _small_requests(rounds: int, divisor: int) -> Iterator[Row]:
    with start("ours") as ours, start("chain") as chain:
        for name, trial, requests, bound in (
            ("latency, one request in flight", "latency", 1_000, 4),
            ("time per request under load", "load", 20_000, 6),
        ):
            our_s, chain_s = _race(rounds, ours, chain, trial, requests // divisor)
            yield Row(name, "µs", our_s * 1e6, chain_s * 1e6, _CHAIN, at_most=bound)
        yield Row("requests under load", "a second", 1 / our_s, 1 / chain_s, _CHAIN)


def _tensors(rounds: int, requests: int) -> Iterator[Row]:
    peer = f"{_CHAIN}, a warm copy for each edge"
    with start("ours", _TENSOR_STAGES) as ours, start("chain", _TENSOR_STAGES) as chain:
        for mib, bound in ((1, None), (16, 1.5), (64, 1.5)):
            our_s, chain_s = _race(rounds, ours, chain, "tensor", requests, mib * MIB)
            name = f"{mib} MiB NumPy tensor: made, passed on, summed"
            yield Row(name, "ms", our_s * 1e3, chain_s * 1e3, peer, at_most=bound)


def _cold_starts(rounds: int) -> Iterator[Row]:
    ours, chain = _in_turns(rounds, lambda: _cold_start("ours"), lambda: _cold_start("chain"))
    for at, (name, unit, limit) in enumerate(
        (
            ("from a new interpreter to the first result", "ms", 1000),
            ("memory of all processes (PSS), none with torch", "MiB", 150),
        )
    ):
        our_figure = median(each[at] for each in ours)
        yield Row(name, unit, our_figure, median(each[at] for each in chain), _CHAIN)
        yield Row(name, unit, our_figure, limit, "the limit", at_most=1)


def _cold_start(side: Side) -> tuple[float, float]:
    """Milliseconds to the first result, and MiB in use then."""
    began = time.perf_counter()
    with start(side) as program:
        program.ask("latency", 1)
        seconds = time.perf_counter() - began
        if program.has_torch():
            raise RuntimeError(f"a process of {side!r} has loaded torch for pass-through stages")
        return seconds * 1e3, program.pss_bytes() / MIB


def _idle(seconds: int) -> Row:
    with start("ours") as ours:
        ours.ask("load", 1_000)
        before = ours.cpu_seconds()
        time.sleep(seconds)
        percent = 100 * (ours.cpu_seconds() - before) / seconds
    name = f"CPU of all processes over {seconds} idle s"
    return Row(name, "% of a core", percent, 1, "the limit", at_most=1)


def _growth(few: int) -> Row:
    return Row(
        f"orchestrator's peak memory, {10 * few:,} prompts from a generator",
        "MiB",
        _peak_mib(10 * few),
        _peak_mib(few),
        f"{few:,} prompts; {_ALLOCATOR_NOISE:.0%} is allowed for allocator noise",
        at_most=1 + _ALLOCATOR_NOISE,
    )


def _peak_mib(prompts: int) -> float:
    with start("ours") as ours:
        ours.ask("flood", prompts)
        return ours.peak_bytes() / MIB
