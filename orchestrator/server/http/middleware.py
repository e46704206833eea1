"""The one way in. It checks the caller, finds room, reads the body, and ends abandoned work.

Room is found before the body is read, so that the excess under overload costs no memory.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from time import monotonic

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from orchestrator.server.capacity import Reservation
from orchestrator.server.errors import ApiError, to_api_error, too_large
from orchestrator.server.http.auth import Guards
from orchestrator.server.http.responses import error_response
from orchestrator.server.http.routing import Routes
from orchestrator.server.settings import Settings
from orchestrator.server.state import (
    ARRIVED,
    BODY,
    IS_ADMIN,
    ON_LEAVE,
    RESERVATION,
    SERVICE,
    SHED,
    ServerState,
)

_SLOWEST_UPLOAD = 16 * 2**10  # Bytes a second, after the first `stall_timeout`.
_CLIENT_LEFT = 499


class Gate:
    def __init__(
        self,
        server: ServerState,
        routes: Routes,
        sockets: Mapping[str, Callable[[WebSocket], Awaitable[None]]],
    ) -> None:
        self._server = server
        self._routes = routes
        self._sockets = sockets
        self._guards = Guards(server.settings)

    async def enter(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVICE] = self._server
        headers = dict(scope["headers"])
        if scope["type"] == "websocket":
            await self._websocket(WebSocket(scope, receive, send), headers)
            return
        exchange, began = _Exchange(scope, receive, send), monotonic()
        route = self._routes.find(scope)
        scope[ON_LEAVE] = exchange.leave
        try:
            scope[IS_ADMIN] = self._guards.check(scope, headers)
            with self._admit(scope, headers) as reservation:
                endpoint = route.endpoint(scope)
                if reservation is not None:
                    scope[RESERVATION] = reservation
                    scope[BODY] = await exchange.read(reservation, self._server.settings)
                response = await endpoint(Request(scope))
                await response(scope, receive, exchange.send)
        except asyncio.CancelledError:
            if not exchange.left:
                raise
        except Exception as error:
            del scope[ON_LEAVE]
            told = to_api_error(error)
            # Once an answer has begun, all that can say it failed is that it is cut short.
            if exchange.status is None:
                await error_response(told)(scope, receive, exchange.send)
        finally:
            # An idle connection keeps its last scope.
            scope.pop(ON_LEAVE, None)
            scope.pop(BODY, None)
            status = _CLIENT_LEFT if exchange.left else exchange.status or 500
            self._server.prometheus.count(route.pattern, status, monotonic() - began)

    async def _websocket(self, socket: WebSocket, headers: dict[bytes, bytes]) -> None:
        try:
            self._guards.check(socket.scope, headers)
        except ApiError as error:
            await socket.send_denial_response(error_response(error))
        else:
            await self._sockets.get(socket.scope["path"], WebSocket.close)(socket)

    def _admit(self, scope: Scope, headers: dict[bytes, bytes]) -> Reservation | nullcontext[None]:
        """Only a POST is work."""
        if scope["method"] != "POST":
            return nullcontext()
        capacity, most = self._server.capacity, self._server.settings.max_body
        if int(headers.get(b"content-length", 0)) > most:
            raise _over(most)
        if scope.get(SHED):
            raise capacity.refusal()
        return capacity.admit(beyond_limit=scope[IS_ADMIN])  # The operator may act on a full one.


class _Exchange:
    """One request and its response. A stall or a disconnect cancels the task that serves it."""

    __slots__ = ("_receive", "_scope", "_send", "_stalled", "_task", "left", "status")

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.status: int | None = None
        self.left = self._stalled = False
        self._scope, self._receive, self._send, self._task = scope, receive, send, task

    async def read(self, reservation: Reservation, settings: Settings) -> bytes:
        parts, size, began = [], 0, monotonic()
        while True:
            if ARRIVED in self._scope:
                message = await self._receive()
            else:
                behind = max(monotonic() - began - size / _SLOWEST_UPLOAD, 0)
                message = await self._next(settings.stall_timeout - behind)
            if message["type"] == "http.disconnect":
                self.left = True
                raise asyncio.CancelledError
            size += len(part := message["body"])
            if size > settings.max_body:
                raise _over(settings.max_body)
            reservation.charge(len(part))
            parts.append(part)
            if not message["more_body"]:
                return b"".join(parts)

    def send(self, message: Message) -> Awaitable[None]:
        self.status = self.status or message["status"]
        return self._send(message)

    def leave(self) -> None:
        self.left = True
        self._task.cancel()

    async def _next(self, patience: float) -> Message:
        timer = asyncio.get_running_loop().call_later(patience, self._stall)
        try:
            return await self._receive()
        except asyncio.CancelledError:
            if not self._stalled:
                raise
            message = "The request's body came too slowly (--stall-timeout)."
            raise ApiError(408, "stalled", message, headers={"connection": "close"}) from None
        finally:
            timer.cancel()

    def _stall(self) -> None:
        self._stalled = True
        self._task.cancel()


def _over(most: int) -> ApiError:
    return too_large(f"The request is larger than {most:,} bytes (--max-body).")
