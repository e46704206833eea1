"""uvicorn's HTTP and WebSocket protocols, with the limits that ASGI middleware cannot enforce.

They deal with request headers that are too long or never end, the unread rest of a refused upload,
large WebSocket messages when memory is short, and clients that stop reading or disconnect.

These classes override uvicorn's internals, which is why pyproject.toml pins its minor version.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets import CloseCode

from orchestrator.server.errors import ApiError
from orchestrator.server.state import ServerState

# Keys in a request's ASGI scope, which the connection shares with the middleware.
TASK = "omni.task"  # The task to cancel if the client disconnects.
DISCONNECTED = "omni.disconnected"  # The client left before the response was complete.
BODY_ARRIVED = "omni.body_arrived"  # The whole body is here, so reading it needs no timeout.
BODY_DROPPED = "omni.body_dropped"  # Whether it was discarded because the server was full.

_MAX_HEADER_BYTES = 64 * 2**10
_SMALL_BODY = 16 * 2**10
_MAX_PARTIAL_MESSAGES = 4  # In multiples of `max_body`, over all WebSockets.
_SMALL_MESSAGE = 2**20  # A message up to this size is always received.


class _SlowReaderTimeout(asyncio.Protocol):
    """Aborts the connection if its client reads nothing for `stall_timeout`."""

    omni_server: ServerState  # uvicorn uses the name `server` for the local address.
    transport: asyncio.Transport
    _write_timer: asyncio.TimerHandle | None = None

    @classmethod
    def bound_to(cls, server: ServerState) -> type[asyncio.Protocol]:
        """A subclass that knows the server, since uvicorn instantiates protocols itself."""
        return type(cls.__name__, (cls,), {"omni_server": server})

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._write_timer)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def _check_reader(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:  # Pings may have added to it.
            self.transport.abort()
        else:
            self._write_timer = self._start_stall_timer(self._check_reader, unsent)

    def _start_stall_timer(self, act: Callable[..., None], *arguments: Any) -> asyncio.TimerHandle:
        timeout = self.omni_server.settings.stall_timeout
        return asyncio.get_running_loop().call_later(timeout, act, *arguments)


class HttpConnection(_SlowReaderTimeout, HttpToolsProtocol):
    _header_bytes: int | None = None  # None unless a request's headers are arriving.
    _read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._read_timer = self._start_stall_timer(self._stalled)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._read_timer)
        if not self._is_idle():
            scope: Any = self.cycle.scope
            scope[DISCONNECTED] = True
            if TASK in scope:
                scope[TASK].cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                message = f"The request's headers are longer than {_MAX_HEADER_BYTES:,} bytes."
                self._refuse(ApiError(431, "too_large", message))
        if self._read_timer is None and self._is_idle() and self.transport.get_protocol() is self:
            self._read_timer = self._start_stall_timer(self._stalled)

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        _cancel(self._read_timer)
        self._read_timer = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """Drops a large body that will be refused: a burst is read before any middleware runs."""
        scope: Any = self.scope
        if len(body) > _SMALL_BODY and "app" not in scope and BODY_DROPPED not in scope:
            scope[BODY_DROPPED] = not self.omni_server.capacity.expect_request()
        if not scope.get(BODY_DROPPED):
            super().on_body(body)

    def on_message_complete(self) -> None:
        scope: Any = self.scope
        scope[BODY_ARRIVED] = True
        super().on_message_complete()
        if not self.pipeline:  # A large body pauses reading, and a disconnect would go unseen.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # Frees what had arrived of a refused upload.
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "invalid_request", "That is not an HTTP/1.1 request."))

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _stalled(self) -> None:
        if self._header_bytes is None:
            self.transport.close()
        else:
            message = "The request's headers came too slowly (--stall-timeout)."
            self._refuse(ApiError(408, "stalled", message))

    def _refuse(self, error: ApiError) -> None:
        if not self.transport.is_closing() and (self._is_idle() or not self.cycle.response_started):
            body = msgspec.json.encode(error.body())
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()


class WebSocketConnection(_SlowReaderTimeout, WebSocketsSansIOProtocol):
    _all_partial_bytes = 0  # Of messages that are still arriving, over all WebSockets.
    _partial_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that any byte left unsent starts the timer.

    def connection_lost(self, exc: Exception | None) -> None:
        self._count(-self._partial_bytes)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._count(len(data))
        is_full = (
            self._all_partial_bytes > _MAX_PARTIAL_MESSAGES * self.omni_server.settings.max_body
        )
        if is_full and self._partial_bytes > _SMALL_MESSAGE:
            self.conn.fail(CloseCode.TRY_AGAIN_LATER, "too many large messages are coming in")
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.transport.abort()
        else:
            super().data_received(data)

    def send_receive_event_to_app(self) -> None:
        self._count(-self._partial_bytes)
        super().send_receive_event_to_app()

    def _count(self, size: int) -> None:
        self._partial_bytes += size
        type(self)._all_partial_bytes += size


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
