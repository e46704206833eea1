"""uvicorn's connections, with the limits that ASGI middleware is in no place to set.

They cover a request's head that is too long or never ends, the unread rest of a refused upload,
a large message that finds no room, and a client that stops reading or leaves.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets import CloseCode

from orchestrator.server.errors import ApiError
from orchestrator.server.state import ARRIVED, ON_LEAVE, SERVICE, SHED, ServerState

_LONGEST_HEAD = 64 * 2**10
_SMALL_BODY = 16 * 2**10
_UNFINISHED = 4  # In multiples of `max_body`: all sockets' messages that are still coming in.
_SMALL_MESSAGE = 2**20  # One this small may always come in.


class _Watched(asyncio.Protocol):
    """Drops a client that stops reading."""

    omni_server: ServerState  # uvicorn uses the name `server` for the local address.
    transport: asyncio.Transport
    _write_timer: asyncio.TimerHandle | None = None

    @classmethod
    def of(cls, server: ServerState) -> type[asyncio.Protocol]:
        """uvicorn takes a class, and makes its instances itself."""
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
            self._write_timer = self._after_a_stall(self._check_reader, unsent)

    def _after_a_stall(self, act: Callable[..., None], *arguments: Any) -> asyncio.TimerHandle:
        patience = self.omni_server.settings.stall_timeout
        return asyncio.get_running_loop().call_later(patience, act, *arguments)


class HttpConnection(_Watched, HttpToolsProtocol):
    _head_size: int | None = None  # While a head is coming in.
    _read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._read_timer = self._after_a_stall(self._stalled)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._read_timer)
        if not self._is_idle():
            scope: Any = self.cycle.scope
            if ON_LEAVE in scope:
                scope[ON_LEAVE]()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data)
            if self._head_size > _LONGEST_HEAD:
                message = f"The request's headers are longer than {_LONGEST_HEAD:,} bytes."
                self._refuse(ApiError(431, "too_large", message))
        if self._read_timer is None and self._is_idle() and self.transport.get_protocol() is self:
            self._read_timer = self._after_a_stall(self._stalled)

    def on_message_begin(self) -> None:
        self._head_size = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_size = None
        _cancel(self._read_timer)
        self._read_timer = None
        super().on_headers_complete()
        if self.cycle is None or self.cycle.scope is not self.scope:  # It asks for a WebSocket.
            return
        if self.scope["method"] != "HEAD" and not self.expect_100_continue:  # A head comes alone.
            self.cycle.transport = cast(asyncio.Transport, _Corked(self.transport))

    def on_body(self, body: bytes) -> None:
        """A crowd's uploads are all read before the gate has its turn to refuse any."""
        scope: Any = self.scope
        if len(body) > _SMALL_BODY and SERVICE not in scope and SHED not in scope:
            scope[SHED] = not self.omni_server.capacity.expect()
        if not scope.get(SHED):
            super().on_body(body)

    def on_message_complete(self) -> None:
        scope: Any = self.scope
        scope[ARRIVED] = True
        super().on_message_complete()
        if not self.pipeline:  # A large body pauses reading, and a disconnect would go unseen.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # What had come of a refused upload.
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "invalid_request", "That is not an HTTP/1.1 request."))

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _stalled(self) -> None:
        if self._head_size is None:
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


class _Corked:
    """Holds an answer's head until its body follows, which halves the packets of a small one."""

    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None  # Empty, once it has gone.

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.writelines((self._head, data))
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class SocketConnection(_Watched, WebSocketsSansIOProtocol):
    _all_unfinished = 0  # Bytes, over all sockets of this class.
    _unfinished = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that any byte left unsent starts the timer.

    def connection_lost(self, exc: Exception | None) -> None:
        self._count(-self._unfinished)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._count(len(data))
        crowded = self._all_unfinished > _UNFINISHED * self.omni_server.settings.max_body
        if crowded and self._unfinished > _SMALL_MESSAGE:
            self.conn.fail(CloseCode.TRY_AGAIN_LATER, "too many large messages are coming in")
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.transport.abort()
        else:
            super().data_received(data)

    def send_receive_event_to_app(self) -> None:
        self._count(-self._unfinished)
        super().send_receive_event_to_app()

    def _count(self, size: int) -> None:
        self._unfinished += size
        type(self)._all_unfinished += size


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
