"""A user's program like `caller`, with very many requests open at once on an `AsyncOmni`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from orchestrator import AsyncOmni

from . import toys
from .caller import check, serve
from .line import PIPELINE

_PATIENCE_S = 60


class Crowd:
    def __init__(self, stages: Sequence[str], folder: str, stack: ExitStack) -> None:
        self.omni = stack.enter_context(AsyncOmni(os.path.join(folder, PIPELINE)))
        self.loop = asyncio.new_event_loop()
        stack.callback(self.loop.close)

    async def ask(self, prompt: Any) -> Any:
        (output,) = [each async for each in self.omni.generate(prompt)]
        return output.value


def waiting(crowd: Crowd, requests: int, waves: int) -> float:
    """Time waves of requests. The engine is paused until a whole wave has been submitted."""

    async def wave() -> None:
        prompts = [f"prompt {n}" for n in range(requests)]
        await crowd.omni.pause_generation()
        results = asyncio.gather(*map(crowd.ask, prompts))
        while crowd.omni.status()["in_flight"] < requests and not results.done():
            await asyncio.sleep(0.001)
        await crowd.omni.resume_generation()
        check(await results, prompts)

    start = perf_counter()
    for _ in range(waves):
        crowd.loop.run_until_complete(wave())
    return (perf_counter() - start) / (requests * waves)


def streams(crowd: Crowd, count: int, chunks: int, waves: int) -> float:
    expected = list(toys.count_down(chunks))

    async def read() -> None:
        deltas: list[int] = []
        async for output in crowd.omni.generate([chunks, count], timeout=_PATIENCE_S):
            if output.finished:
                check((deltas, output.value), (expected, expected))
            else:
                deltas.append(output.delta)

    async def wave() -> None:
        await asyncio.gather(*(read() for _ in range(count)))

    start = perf_counter()
    for _ in range(waves):
        crowd.loop.run_until_complete(wave())
    return (perf_counter() - start) / (count * chunks * waves)


if __name__ == "__main__":
    serve(waiting, streams)
