"""A socket's messages, and its end."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets import CloseCode

from orchestrator.server.errors import ApiError
from orchestrator.server.http.responses import encode

_CLOSE_CODES = {
    None: CloseCode.NORMAL_CLOSURE,
    "idle": CloseCode.NORMAL_CLOSURE,
    "draining": CloseCode.GOING_AWAY,
    "overloaded": CloseCode.TRY_AGAIN_LATER,
    "sleeping": CloseCode.TRY_AGAIN_LATER,
}


class ClientDisconnected(Exception):
    """The client has disconnected."""


class Socket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def receive(self) -> str | bytes:
        await asyncio.sleep(0)  # Messages that have all arrived must not starve the others.
        event = await self._websocket.receive()
        if event["type"] == "websocket.disconnect":
            raise ClientDisconnected
        text: str | None = event.get("text")
        return event["bytes"] if text is None else text

    async def send(self, kind: str, /, **members: Any) -> None:
        """It waits while the message before is still unsent."""
        text = encode({"type": kind, **members}).decode()
        try:
            await self._websocket.send_text(text)
        except (WebSocketDisconnect, RuntimeError):  # The latter, once the socket is closing.
            raise ClientDisconnected from None
        await asyncio.sleep(0)

    async def close(self, error: ApiError | None) -> None:
        code = _CLOSE_CODES.get(error.code if error else None, CloseCode.INTERNAL_ERROR)
        with suppress(ClientDisconnected, WebSocketDisconnect, RuntimeError):
            await self.send("closed", **(error.body() if error else {"error": None}))
            await self._websocket.close(code)
