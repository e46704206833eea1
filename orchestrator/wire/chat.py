"""The one form that a chat has inside a pipeline, whichever way it was written or sent.

The command line, the Python API and the server all submit prompts by one path, which passes each
chat through `normalize_chat`. Nothing here opens a file or a URL. A caller that must check or
resolve the sources of media finds them with `media_source`, before it submits the prompt.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.errors import InvalidRequest

MEDIA = "multi_modal_data"
Message = dict[str, Any]

# A part's type, in OpenAI's or transformers' spelling, and the kind of media that it holds.
_MEDIA_PARTS = {
    spelling.format(kind): kind
    for kind in ("audio", "image", "video")
    for spelling in ("{}", "{}_url", "input_{}")
}
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def is_chat(messages: Any) -> bool:
    """Whether a prompt's `messages` are a conversation, and not other data under that name."""
    if not isinstance(messages, list | tuple) or not messages:
        return False
    return all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages)


def normalize_chat(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a prompt, with its whole chat in `messages` and its media in `multi_modal_data`.

    Text under `prompt` becomes the user's next message, unless it only quotes the last one. Each
    media part leaves a placeholder such as `{"type": "image"}`. Parts of unknown types, and a
    prompt whose `messages` are no chat, stay as they are.
    """
    result = dict(prompt)
    if not is_chat(prompt.get("messages")):
        return result
    found: dict[str, list[Any]] = {}
    messages = result["messages"] = [_message(each, found) for each in prompt["messages"]]
    if isinstance(prompt.get("prompt"), str | None):
        text = result.pop("prompt", None) or ""
        quotes = messages[-1]["role"] == "user" and text == last_user_text(messages)
        if text.strip() and not quotes:
            messages.append({"role": "user", "content": text})
    for kind, items in found.items():
        media = {} if result.get(MEDIA) is None else result[MEDIA]
        if not isinstance(media, Mapping) or media.get(kind) is not None:
            raise InvalidRequest(f"Give each {kind} in messages or in {MEDIA}, not both.")
        result[MEDIA] = {**media, kind: items if len(items) > 1 else items[0]}
    return result


def last_user_text(messages: Sequence[Message]) -> str:
    """The text of the user's last message in a normalized chat; empty if there is none."""
    content = next((each.get("content") for each in messages[::-1] if each["role"] == "user"), "")
    if isinstance(content, list):
        return "\n".join(text for part in content if (text := part_text(part)) is not None)
    return content if isinstance(content, str) else ""


def with_last_user_text(messages: Sequence[Message], text: str) -> list[Message]:
    """A normalized chat with `text` in the user's last message, which is added if there is none."""
    result = list(messages)
    users = [index for index, message in enumerate(result) if message["role"] == "user"]
    if not users:
        return [*result, {"role": "user", "content": text}]
    content: Any = text
    if isinstance(parts := result[users[-1]].get("content"), list):
        first = next((n for n, part in enumerate(parts) if part_text(part) is not None), len(parts))
        content = [part for part in parts if part_text(part) is None]
        content.insert(first, {"type": "text", "text": text})
    result[users[-1]] = {**result[users[-1]], "content": content}
    return result


def part_text(part: Any) -> str | None:
    """The text of a part of a message's content, or None if it is not a text part."""
    name = _type_of(part)
    text = part.get(_TEXT_PARTS.get(name, name)) if name in (*_TEXT_PARTS, "text") else None
    return text if isinstance(text, str) else None


def media_source(part: Any) -> tuple[str, Any] | None:
    """A media part's kind and source: a URL, a path, bytes or a decoded value.

    The source of a placeholder is None. The result is None for a part that is not media.
    """
    if (kind := _MEDIA_PARTS.get(name := _type_of(part))) is None:
        return None
    keys = (name, f"{kind}_url", "url", "path")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, Mapping) and isinstance(source.get("data"), str):
        return kind, f"data:{kind}/{source.get('format', 'wav')};base64,{source['data']}"
    source = source.get("url") if isinstance(source, Mapping) else source
    if isinstance(source, Mapping):  # Put back into a part, it would be read as another source.
        return None
    is_placeholder = name == kind and part.keys() <= {"type", "detail"}
    return (kind, source) if source is not None or is_placeholder else None


def with_source(part: Mapping[str, Any], source: Any) -> dict[str, Any]:
    """A media part with another source; with None, its placeholder. OpenAI's `detail` stays."""
    kind, inner = _MEDIA_PARTS[part["type"]], part.get(part["type"])
    detail = (inner if isinstance(inner, Mapping) else part).get("detail")
    members = {"type": kind, kind: source, "detail": detail}
    return {key: value for key, value in members.items() if value is not None}


def _type_of(part: Any) -> str:
    name = part.get("type") if isinstance(part, Mapping) else None
    return name if isinstance(name, str) else ""


def _message(given: Mapping[str, Any], found: dict[str, list[Any]]) -> Message:
    """The message without its media, which are added to `found`."""
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if isinstance(spoken := message.get("audio"), Mapping) and "transcript" in spoken:
        message.setdefault("content", message.pop("audio")["transcript"])
    if "refusal" in message or message.get("tool_calls"):
        message.setdefault("content", message.pop("refusal", ""))
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = [_part(part, found) for part in parts]
    return message


def _part(part: Any, found: dict[str, list[Any]]) -> Any:
    if (text := part_text(part)) is not None:
        return part if part["type"] == "text" else {"type": "text", "text": text}
    if (media := media_source(part)) is None:
        return part
    kind, source = media
    if source is not None:
        found.setdefault(kind, []).append(source)
    return with_source(part, None)
