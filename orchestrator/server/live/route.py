"""`/v1/sessions`. The gate has checked the caller's origin and key."""

from __future__ import annotations

import asyncio
from collections import defaultdict

from fastapi import APIRouter
from starlette.websockets import WebSocket

from orchestrator.server.errors import overloaded
from orchestrator.server.live.client import Client
from orchestrator.server.live.transport import Socket
from orchestrator.server.live.uploads import Budget
from orchestrator.server.settings import Settings

SUBPROTOCOL = "omni-run"


def make_router(settings: Settings) -> APIRouter:
    router, budget, clients = APIRouter(), Budget(settings.max_upload_bytes), set[Client]()
    doors = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def sessions(websocket: WebSocket) -> None:
        offered = SUBPROTOCOL in websocket.scope["subprotocols"]
        await websocket.accept(SUBPROTOCOL if offered else None)
        # After accepting, since a browser hides the reason for a refused handshake.
        if len(clients) >= (most := settings.max_sockets):
            full = overloaded(f"The server is full (--max-sockets {most}). Try again later.")
            await Socket(websocket).close(full)
            return
        clients.add(client := Client(websocket, budget, doors))
        try:
            await client.serve()
        finally:
            clients.remove(client)

    router.add_websocket_route("/v1/sessions", sessions)
    return router
