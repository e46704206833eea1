"""What the stages that read text and `messages` share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator import InvalidRequest


def repeats_last_turn(text: str, messages: Sequence[Any]) -> bool:
    """Whether a prompt's `text` only quotes the user's last message, and is no turn of its own.

    A server sends both, so that a stage that reads no `messages` still has its text.
    """
    last = messages[-1] if messages else None
    if not isinstance(last, Mapping) or last.get("role") != "user":
        return False
    content = last.get("content")
    if isinstance(content, list | tuple):
        texts = [part.get("text") for part in content if isinstance(part, Mapping)]
        content = "\n".join(each for each in texts if isinstance(each, str))
    return content == text


def check_text(text: str, name: str = "The prompt") -> str:
    """JSON can carry half of a character, on which a tokenizer raises an obscure error."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):X}"
        raise InvalidRequest(f"{name} holds {half}, half of a character. Remove it.") from None
    return text


def is_raw(prompt: Mapping[str, Any]) -> bool:
    """Whether a prompt asks, with `chat_template: false`, for its text to be read as it is."""
    templated = prompt.get("chat_template", True)
    if not isinstance(templated, bool):
        raise InvalidRequest(f"A prompt's chat_template must be true or false, not {templated!r}")
    if not templated and prompt.get("messages") is not None:
        raise InvalidRequest("messages need the chat template. Leave out chat_template: false.")
    return not templated
