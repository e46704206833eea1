"""Turns the forms that a prompt can take into chat messages, and finds their audio and images."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

from orchestrator import InvalidRequest

from ..chats import repeats_last_turn

# Qwen prescribes this system message for speech. The template's own default is another.
SYSTEM_MESSAGE = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of "
    "perceiving auditory and visual inputs, as well as generating text and speech."
)
NO_VIDEO = (
    "Video input is not supported. Give some of its frames as images, and its sound as audio."
)
KINDS = ("audio", "image")

Media = dict[str, list[Any]]  # For each kind, the items in the order of their places.


@dataclass
class Turn:
    role: str
    parts: list[dict[str, str]]


def read_media(data: Any) -> Media:
    """The items of a prompt's `multi_modal_data`."""
    data = {} if data is None else data
    if not isinstance(data, dict):
        raise InvalidRequest(
            f"multi_modal_data must be a dict with audio or image, not {type(data).__name__}"
        )
    for kind, items in data.items():
        if kind not in KINDS and items is not None:
            unknown = f"multi_modal_data has {kind!r}, but takes only audio and image"
            raise InvalidRequest(NO_VIDEO if kind == "video" else unknown)
    return {kind: _as_list(data.get(kind)) for kind in KINDS}


def _as_list(items: Any) -> list[Any]:
    if items is None:
        return []
    if not isinstance(items, list | tuple):
        return [items]
    is_samples_and_rate = len(items) == 2 and isinstance(items[1], Real)
    return [items] if is_samples_and_rate else list(items)


def read_chat(
    messages: Any, text: str, media: Media, marks: dict[str, str]
) -> list[dict[str, Any]]:
    """`messages` and then `text`, for the chat template. The items they hold join `media`.

    Items of `media` that have no place yet, as a part or as one of `marks` in the text, are put
    at the start of the user's last message.
    """
    if not isinstance(messages, list | tuple | None):
        raise InvalidRequest("messages must be a list of dicts, each with role and content")
    messages = list(messages or ())
    if not messages or (text and not repeats_last_turn(text, messages)):
        messages.append({"role": "user", "content": text})
    held: Media = {kind: [] for kind in KINDS}
    turns = [_read_turn(f"messages[{at}]", each, held) for at, each in enumerate(messages)]
    parts = [part for turn in turns for part in turn.parts]
    unplaced = []
    for kind in KINDS:
        if held[kind] and media[kind]:
            raise InvalidRequest(f"Give each {kind} in messages or in multi_modal_data, not both")
        if not any(part["type"] == kind or marks[kind] in part.get("text", "") for part in parts):
            unplaced += [{"type": kind}] * len(media[kind])
        media[kind] += held[kind]
    last = next((turn for turn in reversed(turns) if turn.role == "user"), turns[-1])
    last.parts[:0] = unplaced
    if turns[0].role != "system":
        turns.insert(0, Turn("system", [{"type": "text", "text": SYSTEM_MESSAGE}]))
    return [{"role": turn.role, "content": turn.parts} for turn in turns]


def _read_turn(where: str, message: Any, held: Media) -> Turn:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{where} must be a dict with role and content")
    content = message.get("content")
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where}.content must be text or a list of parts")
    parts = [_read_part(f"{where}.content[{at}]", each, held) for at, each in enumerate(content)]
    return Turn(message["role"], parts)


def _read_part(where: str, part: Any, held: Media) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("video", "video_url"):
        raise InvalidRequest(NO_VIDEO)
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in KINDS and set(part) <= {"type", kind}:
        if kind in part:
            held[kind].append(part[kind])
        return {"type": kind}
    raise InvalidRequest(
        f'{where} must be {{"type": "text", "text": ...}}, {{"type": "audio", "audio": ...}} '
        'or {"type": "image", "image": ...}'
    )
