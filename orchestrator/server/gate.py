"""The one way in. It checks the caller, finds room, reads the body, and ends abandoned work.

Room is found before the body is read, so that the excess under overload costs no memory.
"""

from __future__ import annotations

import asyncio
from time import monotonic

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.server.capacity import Ticket
from orchestrator.server.errors import ApiError, explain, too_large
from orchestrator.server.guards import Guards
from orchestrator.server.responses import error_response
from orchestrator.server.service import BODY, IS_ADMIN, SERVICE, SHED, TICKET, Service

_SLOWEST_UPLOAD = 16 * 2**10  # Bytes a second, after the first `stall_timeout`.
_CLIENT_LEFT = 499


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._guards = Guards(service.settings)
        self._inner: ASGIApp = self._enter
        if origins := service.settings.allowed_origins:
            # Outside the check of the key, which a browser's preflight does not carry.
            self._inner = CORSMiddleware(
                self._enter,
                allow_origins=list(origins),
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["*"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._inner(scope, receive, send)

    async def _enter(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVICE] = self._service
        headers = dict(scope["headers"])
        if scope["type"] == "websocket":
            await self._websocket(scope, headers, receive, send)
            return
        exchange, began = _Exchange(receive, send), monotonic()
        try:
            self._check(scope, headers)
            await self._http(scope, headers, exchange)
        except asyncio.CancelledError:
            if not exchange.left:
                raise
        except Exception as error:
            # Once an answer has begun, all that can say it failed is that it is cut short.
            if exchange.status is None:
                await error_response(explain(error))(scope, receive, exchange.send)
            else:
                explain(error)
        finally:
            status = _CLIENT_LEFT if exchange.left else exchange.status or 500
            self._service.exposition.count(scope, status, monotonic() - began)

    def _check(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        self._guards.check_site(scope, headers)
        scope[IS_ADMIN] = self._guards.check_key(scope, headers)

    async def _websocket(
        self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        try:
            self._check(scope, headers)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _http(self, scope: Scope, headers: dict[bytes, bytes], exchange: _Exchange) -> None:
        if scope["method"] != "POST":
            await exchange.run(self._app, scope)
            return
        settings = self._service.settings
        if int(headers.get(b"content-length", 0)) > settings.max_body:
            raise _over(settings.max_body)
        if scope.get(SHED):
            raise self._service.capacity.refusal()
        # The operator must be able to act on a full server.
        with self._service.capacity.admit(beyond_limit=scope[IS_ADMIN]) as ticket:
            scope[TICKET] = ticket
            try:
                scope[BODY] = await exchange.read(ticket, settings.max_body, settings.stall_timeout)
                await exchange.run(self._app, scope)
            finally:
                scope.pop(BODY, None)  # An idle connection keeps its last scope.


class _Exchange:
    """One request and its response. A stall or a disconnect cancels the task that serves it."""

    __slots__ = ("_ended", "_receive", "_send", "_stalled", "_task", "left", "status")

    def __init__(self, receive: Receive, send: Send) -> None:
        self.status: int | None = None
        self.left = False
        self._receive, self._send = receive, send
        self._stalled = self._ended = False
        self._task = asyncio.current_task()

    async def read(self, ticket: Ticket, most: int, patience: float) -> bytes:
        parts, size, began = [], 0, monotonic()
        while True:
            behind = max(monotonic() - began - size / _SLOWEST_UPLOAD, 0)
            message = await self._next(patience - behind)
            if message["type"] == "http.disconnect":
                self.left = True
                raise asyncio.CancelledError
            size += len(part := message["body"])
            if size > most:
                raise _over(most)
            ticket.charge(len(part))
            parts.append(part)
            if not message["more_body"]:
                return b"".join(parts)

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        watcher = asyncio.create_task(self._watch())
        try:
            await app(scope, _never, self.send)
        finally:
            if not self._ended:  # Otherwise it is about to return.
                watcher.cancel()

    async def send(self, message: Message) -> None:
        if self.status is None:
            self.status = message["status"]
        elif not message.get("more_body"):
            await self._send(message)
            self._ended = True
            return
        await self._send(message)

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
        self._cancel()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._ended:
            self.left = True
            self._cancel()

    def _cancel(self) -> None:
        assert self._task is not None
        self._task.cancel()


async def _never() -> Message:
    """A route's `receive`. Its body is in its scope, and a disconnect cancels it."""
    return await asyncio.Future[Message]()


def _over(most: int) -> ApiError:
    return too_large(f"The request is larger than {most:,} bytes (--max-body).")
