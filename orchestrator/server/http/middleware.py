"""What happens to every request before and after its route.

The caller is authenticated. A POST then reserves capacity before its body is read, so that the
requests refused under overload cost no memory, and it is cancelled if its client disconnects, which
aborts its work in the pipeline. Any exception becomes an error response in OpenAI's format.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from time import monotonic

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from orchestrator.server.errors import ApiError, to_api_error, too_large
from orchestrator.server.http.auth import Authenticator
from orchestrator.server.http.connection import BODY_ARRIVED, BODY_DROPPED, DISCONNECTED, TASK
from orchestrator.server.http.responses import error_response
from orchestrator.server.state import IS_ADMIN, RESERVATION, ServerState

_MIN_UPLOAD_RATE = 16 * 2**10  # Bytes a second, after the first `stall_timeout`.
_CLIENT_CLOSED_REQUEST = 499


class AdmissionMiddleware:
    def __init__(self, server: ServerState, router: Router) -> None:
        self._server = server
        self._router = router
        self._auth = Authenticator(server.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self._server  # With an app, the router raises its 404 and 405.
        if scope["type"] == "http":
            return await self._http(scope, receive, send)
        try:
            self._auth.check(scope, dict(scope["headers"]))
        except ApiError as error:
            return await WebSocket(scope, receive, send).send_denial_response(error_response(error))
        return await self._router(scope, receive, send)

    async def _http(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, began, status = dict(scope["headers"]), monotonic(), 0

        def send_noting_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = status or message["status"]
            return send(message)

        try:
            scope[IS_ADMIN] = self._auth.check(scope, headers)
            if scope["method"] == "POST":
                await self._post(scope, headers, receive, send_noting_status)
            else:
                await self._router(scope, receive, send_noting_status)
        except (asyncio.CancelledError, ClientDisconnect):
            if DISCONNECTED not in scope:
                raise
        except Exception as error:
            if isinstance(error, HTTPException):
                code = "not_found" if error.status_code == 404 else "invalid_request"
                message = f"{error.detail}: {scope['method']} {scope['path'][:200]}"
                error = ApiError(error.status_code, code, message, headers=error.headers)
            response = error_response(to_api_error(error))
            if not status:  # Otherwise the response has begun, and uvicorn cuts it short.
                await response(scope, receive, send_noting_status)
        finally:
            status = _CLIENT_CLOSED_REQUEST if DISCONNECTED in scope else status or 500
            self._server.prometheus.count(self._pattern(scope), status, monotonic() - began)

    async def _post(
        self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        capacity, settings = self._server.capacity, self._server.settings
        size, began = 0, monotonic()

        async def receive_within_limits() -> Message:
            nonlocal size
            if BODY_ARRIVED in scope:
                message = await receive()
            else:
                behind = max(monotonic() - began - size / _MIN_UPLOAD_RATE, 0)
                message = await _receive_within(receive, settings.stall_timeout - behind)
            size += (more := len(message.get("body", b"")))
            self._check_size(size)
            reservation.charge(more)
            return message

        self._check_size(int(headers.get(b"content-length", 0)))
        if scope.get(BODY_DROPPED):
            raise capacity.full_error()
        # The operator must be able to control a server that is full.
        with capacity.reserve(beyond_limit=scope[IS_ADMIN]) as reservation:
            scope[RESERVATION], scope[TASK] = reservation, asyncio.current_task()
            try:
                await self._router(scope, receive_within_limits, send)
            finally:
                del scope[TASK]

    def _check_size(self, size: int) -> None:
        if size > (limit := self._server.settings.max_body):
            raise too_large(f"The request is larger than {limit:,} bytes (--max-body).")

    def _pattern(self, scope: Scope) -> str:
        """The route's label in the metrics. A refused request has never reached the router."""
        for route in self._router.routes:
            if isinstance(route, Route) and route.path_regex.match(scope["path"]):
                return route.path
        return "other"


async def _receive_within(receive: Receive, seconds: float) -> Message:
    with anyio.move_on_after(seconds):
        return await receive()
    message = "The request's body came too slowly (--stall-timeout)."
    raise ApiError(408, "stalled", message, headers={"connection": "close"})
