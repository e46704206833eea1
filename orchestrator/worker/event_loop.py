"""The event loop of an async stage. Only a worker that has such a stage imports this module.

Clients such as httpx's belong to the loop on which they were first used, so a process has one loop
for all its stages, and never closes it. A worker process runs it on its main thread, which has also
imported the stage. In the user's process, whose threads are not ours to occupy, inline stages and
`run_stage` share a loop on a thread of its own.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

# For `asyncio.to_thread`, started as needed. The default, four more than there are cores, would
# quietly override `max_concurrency`.
_MAX_THREADS = 1024
_creating = threading.Lock()


def call(function: Callable[[], Any], *, inline: bool) -> Any:
    """Call a plain or async function inside the running loop, and wait for its result."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            value = function()
            return await value if inspect.iscoroutine(value) else value, None
        except BaseException as error:  # Left to asyncio, a `SystemExit` would stop the loop.
            return None, error

    with _creating:
        loop = _loop(inline, os.getpid())
    future = asyncio.run_coroutine_threadsafe(outcome(), loop)
    try:
        if not inline:
            loop.run_until_complete(asyncio.wrap_future(future, loop=loop))
        value, error = future.result()
    finally:
        future.cancel()  # If a signal has ended the wait.
    if isinstance(error, asyncio.CancelledError):
        raise RuntimeError("it was cancelled") from error
    if error is not None:
        raise error
    return value


@cache
def _loop(inline: bool, pid: int) -> asyncio.AbstractEventLoop:
    """Cached by `pid` too, as a forked child does not inherit the loop's thread."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS, "asyncio"))

    def run_for_ever() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # From a task that a stage has started.
                loop.run_forever()

    if inline:
        threading.Thread(target=run_for_ever, name="omni-asyncio", daemon=True).start()
    return loop
