"""`/v1/sessions`: accepts WebSockets, and holds the limits that all of them share."""

from __future__ import annotations

from starlette.websockets import WebSocket

from orchestrator.server.errors import overloaded
from orchestrator.server.sessions.handler import SessionHandler
from orchestrator.server.sessions.protocol import SessionSocket
from orchestrator.server.sessions.uploads import UploadBudget
from orchestrator.server.settings import Settings

_SUBPROTOCOL = "omni-run"


class SessionEndpoint:
    def __init__(self, settings: Settings) -> None:
        self._sockets, self._limit = 0, settings.max_sockets
        self._budget = UploadBudget(settings.max_upload_bytes)

    async def serve(self, websocket: WebSocket) -> None:
        offered = _SUBPROTOCOL in websocket.scope["subprotocols"]
        await websocket.accept(_SUBPROTOCOL if offered else None)
        # Refuse only after accepting, since a browser hides the reason for a refused handshake.
        if self._sockets >= self._limit:
            full = overloaded(f"The server is full (--max-sockets {self._limit}). Try again later.")
            await SessionSocket(websocket).close(full)
            return
        self._sockets += 1
        try:
            await SessionHandler(websocket, self._budget).serve()
        finally:
            self._sockets -= 1
