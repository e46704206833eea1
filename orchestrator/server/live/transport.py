"""A socket's messages, and the limits on it that only uvicorn's protocol object can set."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from orchestrator.server.errors import ApiError
from orchestrator.server.responses import encode
from orchestrator.server.settings import Settings

_NORMAL, _GOING_AWAY, _SERVER_ERROR, _TRY_LATER = 1000, 1001, 1011, 1013
_CLOSE_CODES = {"idle": _NORMAL, "draining": _GOING_AWAY}
_CLOSE_CODES |= dict.fromkeys(("overloaded", "sleeping"), _TRY_LATER)
_UNFINISHED = 4  # In multiples of `max_body`: all sockets' messages that are still coming in.
_SMALL = 2**20  # A message this small may always come in.


class Gone(Exception):
    """The client has disconnected."""


class Socket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def receive(self) -> str | bytes:
        await asyncio.sleep(0)  # Messages that have all arrived must not starve the others.
        event = await self._websocket.receive()
        if event["type"] == "websocket.disconnect":
            raise Gone
        text: str | None = event.get("text")
        return event["bytes"] if text is None else text

    async def send(self, kind: str, /, **members: Any) -> None:
        """It waits while the message before is still unsent."""
        text = encode({"type": kind, **members}).decode()
        try:
            await self._websocket.send_text(text)
        except (WebSocketDisconnect, RuntimeError):  # The latter, once the socket is closing.
            raise Gone from None
        await asyncio.sleep(0)

    async def close(self, error: ApiError | None) -> None:
        code = _NORMAL if error is None else _CLOSE_CODES.get(error.code, _SERVER_ERROR)
        with suppress(Gone, WebSocketDisconnect, RuntimeError):
            await self.send("closed", **(error.body() if error else {"error": None}))
            await self._websocket.close(code)


class Limited(WebSocketsSansIOProtocol):
    """Drops a client that stops reading, or whose large message finds no room."""

    settings: Settings
    unfinished = 0  # Bytes, over all sockets of this class.
    _own_unfinished = 0
    _timer: asyncio.TimerHandle | None = None

    @classmethod
    def under(cls, settings: Settings) -> type[Limited]:
        return type(cls.__name__, (cls,), {"settings": settings})

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that any byte left unsent starts the timer.

    def connection_lost(self, exc: Exception | None) -> None:
        self._count(-self._own_unfinished)
        if self._timer is not None:
            self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._count(len(data))
        crowded = self.unfinished > _UNFINISHED * self.settings.max_body
        if crowded and self._own_unfinished > _SMALL:
            self.conn.fail(_TRY_LATER, "too many large messages are coming in")
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.transport.abort()
        else:
            super().data_received(data)

    def send_receive_event_to_app(self) -> None:
        self._count(-self._own_unfinished)
        super().send_receive_event_to_app()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._timer is not None:
            self._timer.cancel()

    def _count(self, size: int) -> None:
        self._own_unfinished += size
        type(self).unfinished += size

    def _check_reader(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:  # Pings may have added to it.
            self.transport.abort()
        else:
            patience = self.settings.stall_timeout
            self._timer = self.loop.call_later(patience, self._check_reader, unsent)
