"""A user's program that repeats each operation of the public API, and the stages that it runs.

A trial is `trial(omni, count)`. The figure is the CPU time of the program and its workers
together, for each of the `count` repetitions, so other work on the machine matters little.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any, NamedTuple

from orchestrator import AsyncOmni, Companion, LoRARequest, Omni, Output, Request, Stage

from .caller import check, serve
from .line import PIPELINE

_ARRAY_BYTES = 70_000  # Just enough to travel in shared memory.


# Stages and hooks.


class Controlled(Stage):
    """Answers with its input, and has every method that a control calls."""

    def process(self, request: Request) -> Any:
        return request.input

    def ping(self, *arguments: Any, **keywords: Any) -> None:
        pass

    add_lora = remove_lora = sleep = wake_up = ping


def make_items(order: Any) -> Any:
    kind, count = order
    if kind == "arrays":
        import numpy

        return [numpy.zeros(_ARRAY_BYTES, numpy.uint8) for _ in range(count)]
    return Output(["x"] * count, meta={"ids": list(range(count))} if kind == "meta" else {})


def size(value: Any) -> int:
    return len(value)


def companions_of(prompt: dict[str, Any], params: Any) -> list[Companion]:
    return [Companion("x", f"role{number}") for number in range(prompt["companions"])]


# Trials on `Omni`.


def _values(omni: Any, prompts: Iterable[Any]) -> list[Any]:
    return [output.value for output in omni.generate(prompts, use_tqdm=False)]


def calls(omni: Omni, count: int) -> None:
    for number in range(count):
        check(_values(omni, [number]), [number])


def prompts(omni: Omni, count: int) -> None:
    check(len(_values(omni, ["x"] * count)), count)


def streams(omni: Omni, count: int) -> None:
    for _ in range(count):
        check([output.value for output in omni.stream(1)], [[1], [1]])


def chunks(omni: Omni, count: int) -> None:
    check(sum(not output.finished for output in omni.stream(count)), count)


def sessions(omni: Omni, count: int) -> None:
    for _ in range(count):
        with omni.session() as session:
            check(_values(session, ["x"]), ["x"])


def statuses(omni: Omni, count: int) -> None:
    for _ in range(count):
        check(omni.status()["in_flight"], 0)


def snapshots(omni: Omni, count: int) -> None:
    for _ in range(count):
        _values(omni, ["x"])
        check(len(omni.metrics()["stages"]), 2)


def rpcs(omni: Omni, count: int) -> None:
    for number in range(count):
        omni.collective_rpc("ping", replay=f"key {number}")
    for number in range(count):
        omni.forget_replay(f"key {number}")


def adapters(omni: Omni, count: int) -> None:
    for number in range(1, count + 1):
        omni.add_lora(LoRARequest(f"adapter {number}", number, os.getcwd()))
    for number in range(1, count + 1):
        check(omni.remove_lora(number), True)


def sleeps(omni: Omni, count: int) -> None:
    for _ in range(count):
        omni.sleep()
        omni.wake_up()


def pauses(omni: Omni, count: int) -> None:
    for _ in range(count):
        omni.pause_generation()
        omni.resume_generation()


def _items(kind: str) -> Callable[[Omni, int], None]:
    def trial(omni: Omni, count: int) -> None:
        check(len(_values(omni, [{"prompt": (kind, count)}])[0]), count)

    return trial


def items_of_the_prompt(omni: Omni, count: int) -> None:
    check(_values(omni, [{"prompt": ["x"] * count}]), [[1] * count])


def items_before_a_join(omni: Omni, count: int) -> None:
    """The other branch is large enough to be held back at the join."""
    large = {"prompt": ["x"] * count + [bytes(2**26)]}
    check(_values(omni, [large]), [2])


def companions(omni: Omni, count: int) -> None:
    check(_values(omni, [{"prompt": "x", "companions": count}]), ["x"])


def parents(omni: Omni, count: int) -> None:
    check(_values(omni, [{"prompt": "x", "companions": 1}] * count), ["x"] * count)


# Trials on `AsyncOmni`, where all the repetitions are under way at once.


async def _last(source: Any, prompt: Any, *args: Any, **keywords: Any) -> Any:
    """The value of the request's last output, or the code of its error."""
    output = [each async for each in source.generate(prompt, *args, **keywords)][-1]
    return output.value if output.error is None else output.error.code


async def _until_in_flight(omni: AsyncOmni, count: int) -> None:
    while omni.status()["in_flight"] < count:
        await asyncio.sleep(0.001)


async def requests(omni: AsyncOmni, count: int) -> None:
    check(await asyncio.gather(*(_last(omni, "x") for _ in range(count))), ["x"] * count)


async def prompt_chunks(omni: AsyncOmni, count: int) -> None:
    async def pieces() -> AsyncIterator[str]:
        for _ in range(count):
            yield "x"

    check(await _last(omni, pieces()), "x" * count)


async def aborts(omni: AsyncOmni, count: int) -> None:
    await omni.pause_generation()
    results = asyncio.gather(*(_last(omni, "x", str(number)) for number in range(count)))
    await _until_in_flight(omni, count)
    for number in range(count):
        await omni.abort(str(number))
    check(await results, ["aborted"] * count)
    await omni.resume_generation()


async def timeouts(omni: AsyncOmni, count: int) -> None:
    await omni.pause_generation()
    results = await asyncio.gather(*(_last(omni, "x", timeout=0.05) for _ in range(count)))
    check(results, ["timeout"] * count)
    await omni.resume_generation()


def _waiting_sessions(on_position: Callable[[int], None] | None) -> Callable[..., Any]:
    async def visit(omni: AsyncOmni) -> None:
        async with omni.session(on_position=on_position) as session:
            check(await _last(session, "x"), "x")

    async def trial(omni: AsyncOmni, count: int) -> None:
        await asyncio.gather(*(visit(omni) for _ in range(count)))

    return trial


async def open_sessions(omni: AsyncOmni, count: int) -> None:
    """Sessions are dealt to the two replicas in turn, so every other one keeps one replica busy."""
    async with AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(omni.session()) for _ in range(2 * count)]
        check(await asyncio.gather(*(_last(each, "x") for each in opened[::2])), ["x"] * count)
        await omni.pause_generation()
        held = asyncio.gather(*(_last(each, "x") for each in opened))
        await _until_in_flight(omni, len(opened))
    check(await held, ["aborted"] * len(opened))
    await omni.resume_generation()


async def steps(omni: AsyncOmni, count: int) -> None:
    async with omni.session() as session:
        await requests(session, count)  # type: ignore[arg-type]


async def concurrent_rpcs(omni: AsyncOmni, count: int) -> None:
    await asyncio.gather(*(omni.collective_rpc("ping") for _ in range(count)))


async def concurrent_adapters(omni: AsyncOmni, count: int) -> None:
    numbers = range(1, count + 1)
    await asyncio.gather(*(omni.add_lora(LoRARequest(str(n), n, os.getcwd())) for n in numbers))
    check(await asyncio.gather(*map(omni.remove_lora, numbers)), [True] * count)


class Operation(NamedTuple):
    name: str
    trial: Callable[..., Any]
    few: int  # And ten times as many.
    warm_up: int = 1  # In multiples of `few`.


def _stage(name: str, file: str = "operations", **keys: Any) -> dict[str, Any]:
    return {"stage_type": f"{__package__}.{file}:{name}", **keys}


_SAME = _stage("same", "toys")
_FOR_EACH = _stage("size", for_each=True)
_RELAY = _stage("Relay", "streaming", async_chunk=True)
_JOIN = _stage("size", engine_input_source=[0, 1])
_BESIDE = _SAME | {"name": "beside", "engine_input_source": []}
_EXPAND = {"prompt_expand_func": _stage("companions_of")["stage_type"]}

PIPELINES: list[tuple[list[dict[str, Any]], list[Operation]]] = [
    (
        [_stage("Controlled"), _SAME],
        [
            Operation("`generate` call", calls, 300),
            Operation("prompt of one `generate` call", prompts, 10_000),
            Operation("session, one after another", sessions, 200),
            Operation("`status` call", statuses, 1_000),
            Operation("`metrics` call", snapshots, 50),
            Operation("`collective_rpc` with a `replay` key of its own", rpcs, 200),
            Operation("`add_lora` and `remove_lora`", adapters, 100),
            Operation("`sleep` and `wake_up`", sleeps, 10),
            Operation("pause and resume", pauses, 300),
        ],
    ),
    (
        [_stage("count_down", "toys"), _RELAY],
        [Operation("`stream` call", streams, 200), Operation("chunk of a stream", chunks, 3_000)],
    ),
    (
        [_stage("make_items"), _FOR_EACH],
        [
            Operation("item of a `for_each`", _items("plain"), 2_000),
            Operation("item, with a `meta` as long as the list", _items("meta"), 2_000),
            Operation("item that is an array in shared memory", _items("arrays"), 500, warm_up=10),
        ],
    ),
    ([_FOR_EACH], [Operation("item of the prompt itself", items_of_the_prompt, 2_000)]),
    (
        [_FOR_EACH, _BESIDE, _JOIN | {"name": "join"}],
        [Operation("item that a join waits for", items_before_a_join, 5_000)],
    ),
    ([_SAME, _BESIDE, _JOIN], [Operation("request with a join", prompts, 2_000)]),
    (
        [_SAME | _EXPAND, _SAME | {"name": "reader"}],
        [
            Operation("companion of one request", companions, 1_000),
            Operation("request with a companion", parents, 1_000),
        ],
    ),
    (
        [_stage("Controlled", runtime={"num_replicas": 2})],
        [
            Operation("concurrent request", requests, 1_000),
            Operation("abort", aborts, 500),
            Operation("timeout", timeouts, 1_000),
            Operation("open session with a step", open_sessions, 200),
            Operation("queued step of one session", steps, 300),
            Operation("concurrent `collective_rpc`", concurrent_rpcs, 300),
            Operation("concurrent `add_lora` and `remove_lora`", concurrent_adapters, 50),
        ],
    ),
    (
        [_RELAY | {"runtime": {"max_sessions": 2}}],
        [
            Operation("chunk of a streamed prompt", prompt_chunks, 1_000),
            Operation("waiting session", _waiting_sessions(None), 300),
            Operation("waiting session with `on_position`", _waiting_sessions(lambda _: None), 300),
        ],
    ),
]


class Caller:
    def __init__(self, stages: Sequence[str], folder: str, stack: ExitStack) -> None:
        self.path, self.stack = os.path.join(folder, PIPELINE), stack
        self.omni: Omni | AsyncOmni | None = None


def cpu_seconds(caller: Caller, pipeline: int, operation: int, count: int) -> float:
    trial = PIPELINES[pipeline][1][operation].trial
    is_async = inspect.iscoroutinefunction(trial)
    if caller.omni is None:
        caller.omni = AsyncOmni(caller.path) if is_async else Omni(caller.path)
        caller.stack.enter_context(caller.omni)
    stages = caller.omni.status()["stages"]
    pids = [os.getpid(), *(worker["pid"] for stage in stages for worker in stage["workers"])]
    before = _cpu_time(pids)
    if is_async:
        asyncio.run(trial(caller.omni, count))
    else:
        trial(caller.omni, count)
    return (_cpu_time(pids) - before) / count


def _cpu_time(pids: list[int]) -> float:
    """From Linux's clock for each process, as /proc counts only in hundredths of a second."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


if __name__ == "__main__":
    serve(cpu_seconds)
