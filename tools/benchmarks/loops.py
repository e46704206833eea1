"""What a round of a loop costs, beside the same two toy stages in a row."""

from __future__ import annotations

from collections.abc import Iterator

from .program import OURS, toy
from .report import Row
from .turns import Pace, running

_AT_MOST = 1.2


def run(quick: bool = False) -> Iterator[Row]:
    pace = Pace(1, 0.02) if quick else Pace(15, 0.25)
    repeat = {"from": 0, "until": toy("is_unmarked")["stage_type"], "max_rounds": 3}
    # With one round, both sides have the same processes and tasks, and differ only by `until`.
    for name, first, rounds in (("one", "same", 1), ("three", "mark_twice", 3)):
        lines = {
            "loop": (OURS, [toy(first), toy("same", repeat=repeat)]),
            "row": (OURS, [toy(first), toy("same")] * rounds),
        }
        with running(lines) as programs:
            for trial, how in (("latency", "one request in flight"), ("load", "under load")):
                times = pace.race(programs, trial)
                loop, row = (times[side].times(1e6 / rounds) for side in ("loop", "row"))
                beside = f"{2 * rounds} stages in a row"
                yield Row(
                    f"a round, in a loop of {name}, {how}",
                    "µs",
                    loop,
                    row,
                    beside,
                    at_most=_AT_MOST,
                )
