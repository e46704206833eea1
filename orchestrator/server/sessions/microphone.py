"""Turns the audio that a client sends into the chunks of a streamed prompt."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

import anyio
import numpy as np

from orchestrator.media.files import Charge
from orchestrator.server.errors import ApiError
from orchestrator.wire.merge import merge
from orchestrator.wire.values import Audio


class Microphone:
    """Takes mono 16-bit PCM, split anywhere. Buffering it makes tiny messages cheap."""

    def __init__(self, sample_rate: int, charge: Charge, stall_timeout: float) -> None:
        self.failure: ApiError | None = None
        self._rate = sample_rate
        self._charge = charge
        self._stall_timeout = stall_timeout
        self._buffer = bytearray()
        self._ended = False
        self._changed = asyncio.Event()

    def add(self, data: bytes) -> None:
        if self._ended:  # The client may have sent it before it learnt that the step was over.
            return
        try:
            self._charge(2 * len(data))
        except ApiError as error:
            self.end(error)
        else:
            self._buffer += data
            self._changed.set()

    def end(self, failure: ApiError | None = None) -> None:
        if not self._ended:
            self._ended, self.failure = True, failure
            self._changed.set()

    def discard(self) -> None:
        self.end()
        self._buffer.clear()

    def silence(self) -> Audio:
        return Audio(np.zeros(0, np.float32), self._rate)

    async def chunks(self) -> AsyncIterator[Audio]:
        """Yields at least one chunk, so that a stage which collects them always gets `Audio`."""
        heard = False
        while True:
            if self.failure is not None:
                raise self.failure
            if count := min(len(self._buffer) // 2, self._rate):
                samples, heard = np.frombuffer(self._buffer[: 2 * count], "<i2"), True
                del self._buffer[: 2 * count]
                yield Audio(samples, self._rate)
            elif self._ended:
                break
            else:
                await self._wait()
        if not heard:
            yield self.silence()

    async def whole(self) -> Audio:
        sound: Audio = merge([chunk async for chunk in self.chunks()])
        return sound

    async def _wait(self) -> None:
        self._changed.clear()
        with anyio.move_on_after(self._stall_timeout):
            await self._changed.wait()
        if not self._changed.is_set():
            message = "The microphone's sound stopped with no end_input (--stall-timeout)."
            self.end(ApiError(408, "stalled", message))
