"""The runtime's CPU use while idle, and its memory after very many prompts."""

from __future__ import annotations

import time
from collections.abc import Iterator

from .program import MIB, OURS, start
from .report import Row

# The allocator, and how the threads interleave, move the peak a little between identical runs.
_ALLOCATOR_NOISE = 0.03


def run(quick: bool = False) -> Iterator[Row]:
    yield _idle(0.2 if quick else 10)
    yield _growth(1_000 if quick else 100_000)


def _idle(seconds: float) -> Row:
    with start(OURS) as ours:
        ours.ask("load", 1_000)
        if ours.has_torch():
            raise RuntimeError("a process has loaded torch for pass-through stages")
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
    with start(OURS) as ours:
        ours.ask("flood", prompts)
        return ours.peak_bytes() / MIB
