"""Three toy stages in omni-run and in other sides: the rows that `overhead` and `peers` share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .program import MIB, OURS, PASS_THROUGH, Side, Stages, toy
from .report import Median, Row
from .turns import Pace, cold_starts, running

_TENSOR_STAGES = [toy("make_tensor"), toy("same"), toy("add_up")]


@dataclass(frozen=True)
class Targets:
    """Upper bounds on omni-run's figure divided by the other side's; `load` is a lower bound."""

    latency: float | None
    load: float
    tensors: Mapping[int, float | None] = field(default_factory=dict)  # By MiB.
    first_result: float | None = None
    memory: float | None = None


def small_requests(
    others: Sequence[Side], pace: Pace, targets: Targets, only_under_load: Sequence[Side] = ()
) -> Iterator[Row]:
    with running(_lines([*others, *only_under_load], PASS_THROUGH)) as programs:
        times = pace.race({side: programs[side] for side in (OURS, *others)}, "latency")
        micros = {side: each.times(1e6) for side, each in times.items()}
        yield from beside("latency, one request in flight", "µs", micros, at_most=targets.latency)
        rates = {side: each.inverse() for side, each in pace.race(programs, "load").items()}
        yield from beside("requests under load", "a second", rates, at_least=targets.load)


def tensors(others: Sequence[Side], pace: Pace, targets: Targets) -> Iterator[Row]:
    with running(_lines(others, _TENSOR_STAGES)) as programs:
        for mib, bound in targets.tensors.items():
            times = pace.race(programs, "tensor", mib * MIB)
            name = f"{mib} MiB NumPy tensor: made, passed on, summed"
            yield from beside(name, "ms", in_ms(times), at_most=bound)


def starts(others: Sequence[Side], rounds: int, targets: Targets) -> Iterator[Row]:
    times, memory = cold_starts(rounds, _lines(others, PASS_THROUGH))
    name = "from a new interpreter to the first result"
    yield from beside(name, "ms", in_ms(times), at_most=targets.first_result)
    yield from beside("memory of all processes (PSS)", "MiB", memory, at_most=targets.memory)


def in_ms(times: Mapping[Side, Median]) -> dict[Side, Median]:
    return {side: each.times(1e3) for side, each in times.items()}


def beside(
    name: str, unit: str, figures: Mapping[Side, Median], **bounds: float | None
) -> Iterator[Row]:
    for side, figure in figures.items():
        if side != OURS:
            yield Row(name, unit, figures[OURS], figure, side.name, **bounds)


def _lines(others: Sequence[Side], stages: Stages) -> dict[Side, tuple[Side, Stages]]:
    return {side: (side, stages) for side in (OURS, *others)}
