"""What a client may send as text. Binary messages are a microphone's sound."""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import UNSET, Meta

from orchestrator.server.errors import invalid

Name = Annotated[str, Meta(min_length=1, max_length=200)]


class _Message(msgspec.Struct, forbid_unknown_fields=True, tag_field="type"):
    pass


class Sound(msgspec.Struct, forbid_unknown_fields=True):
    sample_rate: Annotated[int, Meta(ge=1000, le=384_000)]


class Join(_Message, tag="join"):
    model: str | None = None


class Step(_Message, tag="step"):
    prompt: Any = UNSET
    sampling_params_list: Any = None
    modalities: list[str] | None = None
    uploads: Annotated[list[Name], Meta(max_length=64)] = msgspec.field(default_factory=list)
    microphone: Sound | None = None


class EndInput(_Message, tag="end_input"):
    pass


class Upload(_Message, tag="upload"):
    name: Name
    data: bytes
    kind: Literal["audio", "image", "video"] | None = None


class Interrupt(_Message, tag="interrupt"):
    pass


class Reset(_Message, tag="reset"):
    pass


class Leave(_Message, tag="leave"):
    pass


Message = Join | Step | EndInput | Upload | Interrupt | Reset | Leave
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)
_TYPES = ", ".join(kind.__struct_config__.tag for kind in get_args(Message))


def parse(text: str) -> Message:
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"{error}. A message is a JSON object whose type is: {_TYPES}.") from None
