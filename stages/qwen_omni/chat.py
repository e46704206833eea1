"""A prompt's chat as Qwen's template takes it, with a place for each recording and image."""

from __future__ import annotations

from typing import Any

from orchestrator import InvalidRequest, media_items

from ..chats import Messages, is_part, messages_of, parts_of, with_placeholders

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


def read_media(prompt: dict[str, Any]) -> Media:
    """The items of a prompt's `multi_modal_data`."""
    media = {kind: media_items(prompt, kind) for kind in KINDS}
    for kind, items in (prompt.get("multi_modal_data") or {}).items():
        if kind not in KINDS and items is not None:
            unknown = f"multi_modal_data has {kind!r}, but takes only audio and image"
            raise InvalidRequest(NO_VIDEO if kind == "video" else unknown)
    return media


def read_chat(prompt: dict[str, Any], media: Media, marks: dict[str, str]) -> Messages:
    """A normalized prompt's chat. An item's place is a part, or one of `marks` in the text."""
    messages = messages_of(prompt)
    texts = []
    for at, message in enumerate(messages):
        if not isinstance(message.get("content"), str | list):
            raise InvalidRequest(f"messages[{at}].content must be text or a list of parts")
        for index, part in enumerate(parts_of(message)):
            _check_part(part, f"messages[{at}].content[{index}]")
            texts.append(part.get("text", ""))
    for kind in reversed(KINDS):  # Each kind goes to the start of the turn, so audio ends up first.
        if not any(marks[kind] in text for text in texts):
            messages = with_placeholders(messages, kind, len(media[kind]))
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": SYSTEM_MESSAGE}, *messages]
    return [{"role": message["role"], "content": parts_of(message)} for message in messages]


def _check_part(part: Any, where: str) -> None:
    if is_part(part, "video"):
        raise InvalidRequest(NO_VIDEO)
    if not any(is_part(part, kind) for kind in ("text", *KINDS)):
        raise InvalidRequest(
            f'{where} must be {{"type": "text", "text": ...}}, {{"type": "audio", "audio": ...}} '
            'or {"type": "image", "image": ...}'
        )
