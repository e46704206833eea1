"""What the runtime costs: three toy stages, beside the same three in a hand-written pyzmq chain."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from . import contest
from .program import CHAIN, OURS, PASS_THROUGH, Side, toy
from .report import Row
from .turns import Pace, running

_TARGETS = contest.Targets(latency=3.3, load=0.36, tensors={1: None, 16: 1, 64: 0.85}, memory=1.7)
_ALONE = Side("the stages' own work, in one process", "alone:Alone")


def run(quick: bool = False) -> Iterator[Row]:
    small, large = (Pace(1, 0.02), Pace(1, 0)) if quick else (Pace(15, 0.25), Pace(15, 0.15))
    yield from contest.small_requests([CHAIN], small, _TARGETS)
    yield from _classes(small)
    yield from contest.tensors([CHAIN], large, _TARGETS)
    yield from contest.tensors([_ALONE], large, replace(_TARGETS, tensors={64: None}))
    yield from contest.starts([CHAIN], 1 if quick else 5, _TARGETS)


def _classes(pace: Pace) -> Iterator[Row]:
    """Throughput with `Stage` classes, which unlike functions need a `Request` for each call."""
    lines = {OURS: (OURS, [toy("Same", "streaming.py")] * 3), CHAIN: (CHAIN, PASS_THROUGH)}
    with running(lines) as programs:
        rates = {side: each.inverse() for side, each in pace.race(programs, "load").items()}
    yield from contest.beside("requests under load, with Stage classes", "a second", rates)
