"""JSON responses, and streams whose status is sent only with their first chunk."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response, StreamingResponse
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


class DeferredStream(StreamingResponse):
    """Unlike its base class, it lets a failure before the first chunk be an error response."""

    body_iterator: AsyncGenerator[bytes, None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.body_iterator) as chunks:
            chunk: bytes | None = await anext(chunks, b"")
            self.headers.update(_UNBUFFERED)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while chunk is not None:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk = await anext(chunks, None)
        await send({"type": "http.response.body"})


def event_stream(events: AsyncGenerator[Any, None]) -> Response:
    """Server-sent events. A failure midway becomes the last event, as OpenAI's clients expect."""
    return DeferredStream(_framed(events), media_type="text/event-stream")


async def _framed(events: AsyncGenerator[Any, None]) -> AsyncGenerator[bytes, None]:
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
    yield b"data: [DONE]\n\n"
