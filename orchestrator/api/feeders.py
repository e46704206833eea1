"""Pumps a prompt that arrives in chunks, as a microphone's does, into the engine.

A feeder stands between the engine and the caller's sink, and takes the `window` events that pace
it. It reads nothing until the first, which says that the stages are ready for the stream.
"""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.connectors.writers import PayloadWriter
from orchestrator.engine.loop import Engine
from orchestrator.scheduler.interface import (
    EncodedValue,
    RequestEvent,
    Submission,
)
from orchestrator.wire.messages import WINDOW, chunk_units

if TYPE_CHECKING:
    import asyncio


class Feeder:
    def __init__(
        self,
        engine: Engine,
        connector: PayloadWriter,
        request: Submission,
        chunks: Iterator[Any] | AsyncIterator[Any],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._engine = engine
        self._connector = connector
        self._request = request
        self._sink = request.sink
        self._chunks = chunks
        self._loop = loop
        self._sent = 0
        self._acked: int | None = None
        self._over = False
        self._wake: Callable[[], object] = lambda: None
        request.sink = self

    def push(self, events: list[RequestEvent]) -> None:
        for event in events:
            if event.kind == "window":
                first, self._acked = self._acked is None, event.done
                if first:
                    self._begin()
            self._over |= event.last
        with suppress(RuntimeError):  # The caller's event loop has closed.
            self._wake()
        if events := [event for event in events if event.kind != "window"]:
            self._sink.push(events)

    def _begin(self) -> None:
        import asyncio

        target: Callable[[], object]
        if isinstance(self._chunks, Iterator):
            target = partial(self._pump, self._chunks)
        elif self._loop is None:
            target = partial(asyncio.run, self._pump_async(self._chunks))
        else:
            pump = self._pump_async(self._chunks)
            try:
                asyncio.run_coroutine_threadsafe(pump, self._loop)
            except RuntimeError as error:
                pump.close()
                self._fail(error)
            return
        try:
            threading.Thread(target=target, name="omni-feeder", daemon=True).start()
        except RuntimeError as error:  # This is the engine's thread, which it must not end.
            self._fail(error)

    def _pump(self, chunks: Iterator[Any]) -> None:
        room = threading.Event()
        self._wake = room.set
        try:
            for chunk in chunks:
                self._send(chunk)
                while self._ahead():
                    room.wait()
                    room.clear()
                if self._over:
                    return
            self._post(None)
        except BaseException as error:
            self._fail(error)

    async def _pump_async(self, chunks: AsyncIterator[Any]) -> None:
        import asyncio

        room, loop, task = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        self._wake = lambda: loop.call_soon_threadsafe(task.cancel if self._over else room.set)
        if self._over:  # It ended before this task began.
            return
        try:
            async for chunk in chunks:
                self._send(chunk)
                await asyncio.sleep(0)  # An iterator that never waits must not starve the loop.
                while self._ahead():
                    await room.wait()
                    room.clear()
                if self._over:
                    return
            self._post(None)
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)

    def _ahead(self) -> bool:
        return not self._over and self._sent - (self._acked or 0) >= WINDOW

    def _send(self, chunk: Any) -> None:
        payload, leases = self._connector.pack(chunk, "chunk")
        self._sent += chunk_units(size := payload.size)
        self._post(EncodedValue(payload, size, leases))

    def _post(self, chunk: EncodedValue | None) -> None:
        self._engine.post(lambda now: self._engine.scheduler.on_prompt_chunk(self._request, chunk))

    def _fail(self, error: BaseException) -> None:
        message = f"reading the streamed prompt raised {type(error).__name__}: {error}"
        abort = self._engine.scheduler.abort
        self._engine.post(lambda now: abort(self._request, "invalid_request", message))
