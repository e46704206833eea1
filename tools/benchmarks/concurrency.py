"""An async stage that waits for 50 calls at once, beside a bare asyncio script that does."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from orchestrator import Omni

from .caller import check
from .program import toy
from .report import Row
from .toys import awaits
from .turns import medians

_AT_ONCE = 50


def run(quick: bool = False) -> Iterator[Row]:
    rounds, count = (1, 100) if quick else (5, 1000)
    prompts = [f"prompt {number}" for number in range(count)]

    def rate(side: Callable[[], list[str]]) -> float:
        began = perf_counter()
        values = side()
        seconds = perf_counter() - began
        check(values, prompts)
        return count / seconds

    with TemporaryDirectory() as folder:
        stage = toy("awaits", runtime={"max_concurrency": _AT_ONCE})
        (path := Path(folder, "pipeline.yaml")).write_text(json.dumps({"stage_args": [stage]}))
        with Omni(path) as omni:
            sides = [
                lambda: [out.value for out in omni.generate(prompts, use_tqdm=False)],
                lambda: asyncio.run(_bare(prompts)),
            ]
            ours, bare = medians(rounds, sides, rate).values()
    name = f"calls of 100 ms, {_AT_ONCE} at once"
    yield Row(name, "a second", ours, bare, "asyncio.gather and a semaphore", at_least=0.95)


async def _bare(prompts: list[str]) -> list[str]:
    places = asyncio.Semaphore(_AT_ONCE)

    async def call(prompt: str) -> str:
        async with places:
            return str(await awaits(prompt))

    return await asyncio.gather(*map(call, prompts))
