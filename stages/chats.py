"""What the stages that read `messages` share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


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
