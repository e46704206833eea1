"""Sends a prompt that arrives in chunks, such as a microphone's audio, to the engine.

A `PromptStreamer` takes the place of the request's event sink. It passes all events on to the
caller except `window` events, which say how much of the stream the first stages have consumed. The
first `window` event means that they are ready, and only then does it start to read the iterator.
It never gets more than `WINDOW` units ahead of them.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any

from orchestrator.engine import commands
from orchestrator.engine.client import EngineClient
from orchestrator.scheduler.interface import EncodedValue, RequestEvent, Submission
from orchestrator.wire.messages import WINDOW, chunk_units


class PromptStreamer:
    def __init__(
        self,
        engine: EngineClient,
        request: Submission,
        chunks: Iterator[Any] | AsyncIterator[Any],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        """An async iterator is read on `loop`. Without one, and otherwise, a thread reads."""
        self._engine = engine
        self._request, self._sink = request, request.sink
        self._chunks, self._loop = chunks, loop
        self._sent = self._consumed = 0
        self._started = self._ended = False
        self._wake: Callable[[], object] = lambda: None

    def push(self, events: list[RequestEvent]) -> None:
        """Called on the engine's thread."""
        for event in events:
            self._ended |= event.last
            if event.kind == "window":
                self._consumed = event.done
                if not self._started:
                    self._start()
        with suppress(RuntimeError):  # The caller's event loop has closed.
            self._wake()
        if events := [event for event in events if event.kind != "window"]:
            self._sink(events)

    def _start(self) -> None:
        self._started = True
        try:
            if self._loop is None or isinstance(self._chunks, Iterator):
                threading.Thread(target=self._read, name="omni-prompt", daemon=True).start()
            else:
                self._loop.call_soon_threadsafe(self._start_task, self._chunks)
        except RuntimeError as error:  # No thread can start, or the caller's event loop has closed.
            self._fail(error)

    def _start_task(self, chunks: AsyncIterator[Any]) -> None:
        self._task = asyncio.create_task(self._read_async(chunks))

    def _read(self) -> None:
        if not isinstance(self._chunks, Iterator):
            return asyncio.run(self._read_async(self._chunks))
        room = threading.Event()
        self._wake = room.set
        try:
            for chunk in self._chunks:
                self._send(chunk)
                while self._is_ahead():
                    room.wait()
                    room.clear()
                if self._ended:
                    return None
            self._engine.post(commands.prompt_chunk(self._request, None))
        except BaseException as error:
            self._fail(error)

    async def _read_async(self, chunks: AsyncIterator[Any]) -> None:
        room, loop, task = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        self._wake = lambda: loop.call_soon_threadsafe(task.cancel if self._ended else room.set)
        if self._ended:  # The request ended before this task began.
            return
        try:
            async for chunk in chunks:
                self._send(chunk)
                await asyncio.sleep(0)  # An iterator that never waits must not starve the loop.
                while self._is_ahead():
                    await room.wait()
                    room.clear()
                if self._ended:
                    return
            self._engine.post(commands.prompt_chunk(self._request, None))
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)

    def _is_ahead(self) -> bool:
        return not self._ended and self._sent - self._consumed >= WINDOW

    def _send(self, chunk: Any) -> None:
        payload, leases = self._engine.pack(chunk, "chunk")
        self._sent += chunk_units(size := payload.size)
        self._engine.post(commands.prompt_chunk(self._request, EncodedValue(payload, size, leases)))

    def _fail(self, error: BaseException) -> None:
        message = f"reading the streamed prompt raised {type(error).__name__}: {error}"
        self._engine.post(commands.abort([self._request], "invalid_request", message))
