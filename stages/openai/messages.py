"""A request's chat as the `messages` of OpenAI's API, with its media back in their places."""

from __future__ import annotations

import base64
import re
from typing import Any

from orchestrator import InvalidRequest, Request, decode_media, encode_media, media_items

from ..chats import Messages, is_part, is_raw, messages_of, prompt_of, with_placeholders

_FILE_TYPES = {"video": "video/mp4", "image": "image/png", "audio": "audio/wav"}
_URL = re.compile(r"data:|https?://|file://")
_INLINE_AUDIO = re.compile(r"data:audio/(\w+);base64,")


def messages_to_send(request: Request) -> Messages:
    prompt = prompt_of(request)
    if prompt.get("prompt_token_ids") is not None:
        raise InvalidRequest("The openai stage cannot send prompt_token_ids. Use `messages`.")
    if is_raw(prompt):
        raise InvalidRequest("The openai stage sends only chats. Leave out chat_template: false.")
    messages = messages_of(prompt)
    for kind in _FILE_TYPES:
        items = media_items(prompt, kind)
        messages = _filled(with_placeholders(messages, kind, len(items)), kind, items)
    if not messages or not isinstance(prompt.get("prompt"), str | None):
        raise InvalidRequest(
            "The openai stage needs text, or `messages`: a list of dicts with `role` and `content`"
        )
    return messages


def _filled(messages: Messages, kind: str, items: list[Any]) -> Messages:
    """The chat with these items in the places of their placeholders."""
    remaining, filled = iter(items), []
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            parts = [
                _part(each, next(remaining)) if is_part(each, kind) else each for each in parts
            ]
            message = {**message, "content": parts}
        filled.append(message)
    return filled


def _part(placeholder: dict[str, Any], item: Any) -> dict[str, Any]:
    """A URL is passed on for the server to fetch. Anything else is sent in the request."""
    options = dict(placeholder)
    kind = options.pop("type")
    url = item if isinstance(item, str) and _URL.match(item) else _data_url(kind, item)
    if kind == "audio" and (inline := _INLINE_AUDIO.match(url)):
        clip = {"data": url[inline.end() :], "format": inline[1]}
        return {"type": "input_audio", "input_audio": clip}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **options}}


def _data_url(kind: str, item: Any) -> str:
    data = base64.b64encode(encode_media(decode_media(kind, item))).decode()
    return f"data:{_FILE_TYPES[kind]};base64,{data}"
