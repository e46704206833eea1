"""Whether any cost grows faster than the work: with chunks, stages, replicas, requests or streams.

Each row is the cost of one unit of work at a large size, beside the same at a small one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from time import perf_counter

from . import toys
from .operations import PIPELINES
from .program import CHAIN, OURS, Side, Stages, start, toy
from .report import Median, Row
from .turns import Pace, cold_starts, in_turns, medians, running

# Ten times the work fits the processor's caches less well, and identical runs vary by 10%.
_FLAT = 1.3
_LINEAR = 1.5  # For short runs. A cost that is quadratic gives several times as much.
_REPEATER = Side("omni-run", "operations:Caller", main="operations")
_CROWD = Side("omni-run", "crowd:Crowd", main="crowd")
_RELAY = toy("Relay", "streaming.py", async_chunk=True)


def run(quick: bool = False) -> Iterator[Row]:
    for part in (chunks, stages, replicas, waiting, streams, repetitions, slow_stages):
        yield from part(quick)


def chunks(quick: bool = False) -> Iterator[Row]:
    source = toy("count_down")
    lines = {OURS: (OURS, [source, _RELAY]), CHAIN: (CHAIN, [source, toy("same")])}
    short, long = (100, 300) if quick else (1_000, 30_000)
    with running(lines) as programs:
        times = _pace(quick).race(programs, "stream")
        by_length = medians(
            1 if quick else 3,
            (short, long),
            lambda length: programs[OURS].ask("stream", length, long // length) * 1e6,
        )
    name = "chunks from one stage, through another, to the caller"
    ours, chain = times[OURS].inverse(), times[CHAIN].inverse()
    yield Row(name, "a second", ours, chain, CHAIN.name, at_least=0.1)
    yield _growth("time for each chunk", "µs", "in a stream", by_length)


def stages(quick: bool = False) -> Iterator[Row]:
    lines = {count: (OURS, [toy("same")] * count) for count in ((1, 2) if quick else (3, 30))}
    with running(lines) as programs:
        for name, trial in (("time for each visit", "load"), ("latency for each stage", "latency")):
            yield _growth(name, "µs", "stages", _each(_pace(quick).race(programs, trial), 1e6))
    times, memory = cold_starts(1 if quick else 3, lines)
    yield _growth("time to the first result, for each worker", "ms", "stages", _each(times, 1e3), 1)
    yield _growth("memory (PSS) for each worker", "MiB", "stages", _each(memory, 1), 1)


def replicas(quick: bool = False) -> Iterator[Row]:
    counts, pace = (1, 2 if quick else 32), _pace(quick)

    def lines(name: str) -> dict[int, tuple[Side, Stages]]:
        return {n: (OURS, _between(toy(name, runtime={"num_replicas": n}))) for n in counts}

    with running(lines("same")) as programs:
        for name, trial in (("time for each request", "load"), ("latency", "latency")):
            micros = {n: each.times(1e6) for n, each in pace.race(programs, trial).items()}
            yield _growth(name, "µs", "replicas", micros)
    with running(lines("waits")) as programs:
        times = pace.race(programs, "flood")
    rates = _each({n: each.inverse() for n, each in times.items()}, 1)
    name = f"requests for each replica of a stage that waits 20 ms, {counts[1]} replicas"
    yield Row(name, "a second", rates[counts[1]], rates[1], "1", at_least=0.9)


def waiting(quick: bool = False) -> Iterator[Row]:
    few, many = (300, 600) if quick else (1_000, 100_000)

    def measure(count: int) -> tuple[float, float]:
        with start(_CROWD) as program:  # A new process, to reset the memory peak.
            program.ask("waiting", 10, 1)
            before = program.peak_bytes()
            seconds = program.ask("waiting", count, 1)
            grown = program.peak_bytes() - before
            if count == few and not quick:  # One wave is too short to time.
                seconds = program.ask("waiting", count, 10)
            return seconds * 1e6, grown / count / 1024

    results = in_turns(1 if quick else 3, (few, many), measure)
    for at, (name, unit) in enumerate((("time", "µs"), ("orchestrator's memory", "KiB"))):
        figures = {count: Median(one[at] for one in each) for count, each in results.items()}
        yield _growth(f"{name} for each request", unit, "waiting", figures)


def streams(quick: bool = False) -> Iterator[Row]:
    few, many = (2, 4) if quick else (100, 1_000)
    source = toy("CountDown", "streaming.py", runtime={"max_batch_size": many})
    with start(_CROWD, [source, _RELAY]) as program:

        def measure(count: int) -> float:
            return program.ask("streams", count, 30, many // count) * 1e6

        measure(few)
        times = medians(1 if quick else 5, (few, many), measure)
    yield _growth("time for each chunk", "µs", "open streams", times)


def repetitions(quick: bool = False) -> Iterator[Row]:
    """The CPU time of each operation of the public API, when repeated ten times as often."""
    for pipeline, (line, operations) in enumerate(PIPELINES):
        times = defaultdict[int, dict[int, list[float]]](lambda: defaultdict(list))
        for _ in range(1 if quick else 3):
            with start(_REPEATER, line) as program:
                for at, operation in enumerate(operations):
                    few = 1 if quick else operation.few
                    program.ask("cpu_seconds", pipeline, at, few * operation.warm_up)
                    for count in (few, few * (2 if quick else 10)):
                        times[at][count].append(program.ask("cpu_seconds", pipeline, at, count))
        for at, operation in enumerate(operations):
            figures = {count: Median(each).times(1e6) for count, each in times[at].items()}
            yield _growth(f"CPU time for each {operation.name}", "µs", "times", figures, _LINEAR)


def slow_stages(quick: bool = False) -> Iterator[Row]:
    """Throughput with slow stages. They sleep, as for a GPU, so as not to compete for cores."""
    cases = {"stages that wait 1, 10 and 100 ms": ("waits", 100, [1, 10, 100])}
    cases |= {f"three stages that wait {ms} ms": ("waits", ms, [ms] * 3) for ms in (1, 10, 100)}
    cases |= {"one of three stages computes for 1 ms": ("computes", 1, [0, 1, 0])}
    for name, (function, slowest, times) in list(cases.items())[-1 if quick else 0 :]:
        line = [toy(function, engine_args={"ms": ms}) if ms else toy("same") for ms in times]
        yield _beside_its_own(name, line, function, slowest, quick)


def _beside_its_own(name: str, line: Stages, function: str, ms: int, quick: bool) -> Row:
    requests = (20 if quick else 1_000) // ms

    def alone() -> float:
        began = perf_counter()
        for _ in range(requests // 2):
            vars(toys)[function](None, ms)
        return (perf_counter() - began) / (requests // 2)

    with start(OURS, line) as program:
        program.ask("flood", max(2, requests // 5))
        trials = (lambda: program.ask("flood", requests), alone)
        ours, own = medians(1 if quick else 3, trials, lambda trial: 1 / trial()).values()
    return Row(f"requests, {name}", "a second", ours, own, "the slowest stage alone", at_least=0.95)


def _pace(quick: bool) -> Pace:
    return Pace(1, 0.01) if quick else Pace(5, 0.5)


def _between(stage: dict[str, object]) -> Stages:
    return [toy("same"), stage, toy("same")]


def _each(figures: Mapping[int, Median], scale: float) -> dict[int, Median]:
    return {count: figure.times(scale / count) for count, figure in figures.items()}


def _growth(
    name: str, unit: str, what: str, figures: Mapping[int, Median], bound: float = _FLAT
) -> Row:
    few, many = sorted(figures)
    return Row(f"{name}, {many:,} {what}", unit, figures[many], figures[few], f"{few:,}", bound)
