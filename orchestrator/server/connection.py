"""uvicorn's HTTP connection, with the limits that ASGI middleware is in no place to set.

They cover a request's head that is too long or never ends, the unread rest of a refused upload,
and a client that stops reading its answer.
"""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from orchestrator.server.capacity import Capacity
from orchestrator.server.errors import ApiError
from orchestrator.server.service import SERVICE, SHED, Service

_LONGEST_HEAD = 64 * 2**10
_SMALL_BODY = 16 * 2**10


class Connection(HttpToolsProtocol):
    patience: float
    capacity: Capacity
    _head_size: int | None = None  # While a head is coming in.
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    @classmethod
    def of(cls, service: Service) -> type[Connection]:
        shared = {"patience": service.settings.stall_timeout, "capacity": service.capacity}
        return type(cls.__name__, (cls,), shared)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._read_timer = self.loop.call_later(self.patience, self._stalled)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._read_timer, self._write_timer):
            if timer is not None:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data)
            if self._head_size > _LONGEST_HEAD:
                message = f"The request's headers are longer than {_LONGEST_HEAD:,} bytes."
                self._refuse(ApiError(431, "too_large", message))
        if self._read_timer is None and self._is_idle() and self.transport.get_protocol() is self:
            self._read_timer = self.loop.call_later(self.patience, self._stalled)

    def on_message_begin(self) -> None:
        self._head_size = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_size = None
        if self._read_timer is not None:
            self._read_timer.cancel()
            self._read_timer = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """A crowd's uploads are all read before the gate has its turn to refuse any."""
        scope: Any = self.scope
        if len(body) > _SMALL_BODY and SERVICE not in scope and SHED not in scope:
            scope[SHED] = not self.capacity.expect()
        if not scope.get(SHED):
            super().on_body(body)

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # What had come of a refused upload.
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "invalid_request", "That is not an HTTP/1.1 request."))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer is not None:
            self._write_timer.cancel()

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _stalled(self) -> None:
        if self._head_size is None:
            self.transport.close()
        else:
            message = "The request's headers came too slowly (--stall-timeout)."
            self._refuse(ApiError(408, "stalled", message))

    def _check_reader(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._write_timer = self.loop.call_later(self.patience, self._check_reader, unsent)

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
