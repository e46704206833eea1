"""`/v1/sessions`, and what all its sockets share. The gate has checked the origin and the key."""

from __future__ import annotations

import asyncio
from collections import defaultdict

from starlette.websockets import WebSocket

from orchestrator.server.errors import overloaded
from orchestrator.server.sessions.handler import Client
from orchestrator.server.sessions.socket import Socket
from orchestrator.server.sessions.uploads import UploadBudget
from orchestrator.server.settings import Settings

_SUBPROTOCOL = "omni-run"


class Lobby:
    def __init__(self, settings: Settings) -> None:
        self._sockets, self._most = 0, settings.max_sockets
        self._budget = UploadBudget(settings.max_upload_bytes)
        self._doors = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def receive(self, websocket: WebSocket) -> None:
        offered = _SUBPROTOCOL in websocket.scope["subprotocols"]
        await websocket.accept(_SUBPROTOCOL if offered else None)
        # After accepting, since a browser hides the reason for a refused handshake.
        if self._sockets >= self._most:
            full = overloaded(f"The server is full (--max-sockets {self._most}). Try again later.")
            await Socket(websocket).close(full)
            return
        self._sockets += 1
        try:
            await Client(websocket, self._budget, self._doors).serve()
        finally:
            self._sockets -= 1
