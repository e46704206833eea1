"""The session protocol: a client's text messages, and the WebSocket that carries them.

A binary message is a piece of a microphone's audio.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import UNSET, Meta
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets import CloseCode

from orchestrator.server.errors import ApiError, invalid
from orchestrator.server.http.responses import encode

_CLOSE_CODES = {
    None: CloseCode.NORMAL_CLOSURE,
    "idle": CloseCode.NORMAL_CLOSURE,
    "draining": CloseCode.GOING_AWAY,
    "overloaded": CloseCode.TRY_AGAIN_LATER,
    "sleeping": CloseCode.TRY_AGAIN_LATER,
}
Name = Annotated[str, Meta(min_length=1, max_length=200)]


class _ClientMessage(msgspec.Struct, forbid_unknown_fields=True, tag_field="type"):
    pass


class MicrophoneFormat(msgspec.Struct, forbid_unknown_fields=True):
    sample_rate: Annotated[int, Meta(ge=1000, le=384_000)]


class JoinMessage(_ClientMessage, tag="join"):
    model: str | None = None


class StepMessage(_ClientMessage, tag="step"):
    prompt: Any = UNSET
    sampling_params_list: Any = None
    modalities: list[str] | None = None
    uploads: Annotated[list[Name], Meta(max_length=64)] = msgspec.field(default_factory=list)
    microphone: MicrophoneFormat | None = None


class EndInputMessage(_ClientMessage, tag="end_input"):
    pass


class UploadMessage(_ClientMessage, tag="upload"):
    name: Name
    data: bytes
    kind: Literal["audio", "image", "video"] | None = None


class InterruptMessage(_ClientMessage, tag="interrupt"):
    pass


class ResetMessage(_ClientMessage, tag="reset"):
    pass


class LeaveMessage(_ClientMessage, tag="leave"):
    pass


Message = (
    JoinMessage
    | StepMessage
    | EndInputMessage
    | UploadMessage
    | InterruptMessage
    | ResetMessage
    | LeaveMessage
)
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)
_TYPES = ", ".join(kind.__struct_config__.tag for kind in get_args(Message))


def parse(text: str) -> Message:
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"{error}. A message is a JSON object whose type is: {_TYPES}.") from None


class ClientDisconnected(Exception):
    """The client has disconnected."""


class SessionSocket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def receive(self) -> str | bytes:
        await asyncio.sleep(0)  # A backlog of messages must not starve other clients.
        event = await self._websocket.receive()
        if event["type"] == "websocket.disconnect":
            raise ClientDisconnected
        text: str | None = event.get("text")
        return event["bytes"] if text is None else text

    async def send(self, kind: str, /, **members: Any) -> None:
        """Waits while the previous message is still unsent, which gives backpressure."""
        text = encode({"type": kind, **members}).decode()
        try:
            await self._websocket.send_text(text)
        except (WebSocketDisconnect, RuntimeError):  # The latter, once the socket is closing.
            raise ClientDisconnected from None
        await asyncio.sleep(0)

    async def close(self, error: ApiError | None) -> None:
        code = _CLOSE_CODES.get(error.code if error else None, CloseCode.INTERNAL_ERROR)
        with suppress(ClientDisconnected, WebSocketDisconnect, RuntimeError):
            await self.send("closed", **(error.body() if error else {"error": None}))
            await self._websocket.close(code)
