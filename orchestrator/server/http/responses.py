"""Answers: JSON, and streams whose status waits for their first part."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.server.errors import ApiError, to_api_error

encode = msgspec.json.Encoder().encode  # It writes bytes as base64.
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers)


class Streamed(Response):
    """A failure before the first part is an ordinary error. A later one cuts the body short."""

    def __init__(
        self,
        parts: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] = _UNBUFFERED,
        status: int = 200,
    ) -> None:
        self._parts = parts
        self.status_code = status
        self.media_type = media_type
        self.background = None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        async with aclosing(self._parts) as parts:
            part: bytes | None = await anext(parts, b"")
            await send({"type": "http.response.start", **start})
            while part is not None:
                await send({"type": "http.response.body", "body": part, "more_body": True})
                try:
                    part = await anext(parts, None)
                except Exception as error:
                    to_api_error(error)
                    return
        await send({"type": "http.response.body"})


def event_stream(events: AsyncGenerator[Any, None], *, done: bool = True) -> Response:
    """Server-sent events. A failure midway is the last of them, as OpenAI's clients expect."""
    return Streamed(_framed(events, done), "text/event-stream")


async def _framed(events: AsyncGenerator[Any, None], done: bool) -> AsyncGenerator[bytes, None]:
    begun = False
    try:
        async with aclosing(events):
            async for event in events:
                yield b"data: %b\n\n" % encode(event)
                begun = True
    except Exception as error:
        if not begun:
            raise
        yield b"data: %b\n\n" % encode(to_api_error(error).body())
    if done:
        yield b"data: [DONE]\n\n"
