"""Recognizes text that a caller has already put through the model's chat template."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

_PROBE = "\ue000"  # A private-use character, which no template holds.
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # Such as <|im_start|> or [INST].


class ChatFormat:
    """What a chat template writes before and after a user's message, found by rendering one."""

    def __init__(self, tokenizer: Any) -> None:
        self._openings: tuple[str, ...] = ()
        self._user_end = self._bos = ""
        for roles in (["system", "user"], ["user"]):
            with suppress(TemplateError):  # Some templates refuse a system message.
                chat = [{"role": role, "content": _PROBE} for role in roles]
                text = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
                before, _, after = text.rpartition(_PROBE)
                for piece in before.split(_PROBE):
                    self._openings += tuple(_markers(piece))
                self._user_end = next(iter(_markers(after)), "")
                if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
                    self._bos = tokenizer.bos_token

    def matches(self, text: str) -> bool:
        """Whether text both opens a turn and ends one. A question about a marker does not."""
        text = text.lstrip()
        return (
            bool(self._user_end) and text.startswith(self._openings) and self._user_end in text[1:]
        )

    def with_bos(self, text: str) -> str:
        """Formatted text, starting with the BOS token if the template's own output does."""
        return self._bos + text.lstrip().removeprefix(self._bos)


def _markers(text: str) -> list[str]:
    """A template with no markers has plain labels, such as `User:`."""
    return _MARKER.findall(text) or ([text.strip()] if text.strip() else [])
