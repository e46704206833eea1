"""Turns tokens into text as they come, in whole characters and without the stop strings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..reasoning import ALL_TAGS, ReasoningParser
from .structured.tool_calls import ToolCallParser

_TAG_TOKENS = 24  # Enough for a tag and the space after it, even at a token for each byte.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's token for one byte.
# Byte-level BPE writes each byte as a printable character. ByT5 uses the byte's own code point.
_BYTE_OF = {chr(byte): byte for byte in range(256)} | {
    char: byte for byte, char in bytes_to_unicode().items()
}


def prompt_ending(tokenizer: Any, prompt: Sequence[int]) -> str:
    """The end of a prompt's text, where a chat template may have written a reasoning tag."""
    text: str = tokenizer.decode(prompt[-_TAG_TOKENS:])
    return text


def describe_tokens(tokenizer: Any, logprobs: Iterable[Iterable[int]]) -> dict[str, Any]:
    """The `token_texts` and `token_bytes` of an output's `meta`, for the tokens in `logprobs`.

    A text is as the token would read in mid-text. Bytes are given where a token holds only a part
    of a character, which no text can show.
    """
    lead = tokenizer.encode("a", add_special_tokens=False)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    start = len(decode(lead))
    tokens = {token for step in logprobs for token in step}
    texts = {token: decode([*lead, token])[start:] for token in tokens}
    partial_bytes = {
        token: found
        for token, text in texts.items()
        if not text or _INCOMPLETE in text
        if (found := _bytes_in(tokenizer.convert_ids_to_tokens(token) or ""))
    }
    return {"token_texts": texts, "token_bytes": partial_bytes}


def _bytes_in(piece: str) -> list[int]:
    """The bytes that an entry of the vocabulary stands for, if it is written as bytes."""
    if match := _FALLBACK_BYTE.fullmatch(piece):
        return [int(match[1], 16)]
    return [_BYTE_OF[char] for char in piece] if _BYTE_OF.keys() >= set(piece) else []


class TextStream:
    """`push` each token and then `finish`. Between them they return all of `text`, once.

    Special tokens have no text. With a `parser`, the model's reasoning is no part of the text, and
    a stop string in it stops nothing. With `calls`, the same holds for its tool calls.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        stop: Sequence[str] = (),
        prompt_token_ids: Sequence[int] = (),
        parser: ReasoningParser | None = None,
        calls: ToolCallParser | None = None,
    ) -> None:
        self.text = ""
        self.stopped = False
        self.skipped = 0
        """How many characters the parser has kept out of `text`."""
        self._parser = parser
        self._calls = calls
        self._tokenizer = tokenizer
        self._stop = stop
        self._released = 0
        self._kept = {  # The parsers' tags that are special tokens.
            token: text
            for text in (*(ALL_TAGS if parser else ()), *(calls.tags if calls else ()))
            if (token := tokenizer.convert_tokens_to_ids(text)) is not None
            if tokenizer.convert_ids_to_tokens(token) == text and not self._decode([token])
        }
        # A token's text can depend on what precedes it (SentencePiece drops a first space), so new
        # tokens are decoded after some old ones, whose text is then cut off.
        self._lead: list[int] = []
        self._lead_text = ""
        self._pending: list[int] = []
        for length in range(1, 5):
            tail = list(prompt_token_ids[-length:])
            if (text := self._decode(tail)) and _INCOMPLETE not in text:
                self._lead, self._lead_text = tail, text
                break

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that this token makes certain. Sets `stopped` at a stop string."""
        self._pending.append(token)
        new, kept = self._pending_text(), self._kept.get(token, "")
        if not kept and (not new or new.endswith(_INCOMPLETE)):
            return ""
        if lead_text := self._decode(self._pending):
            self._lead, self._lead_text = self._pending, lead_text
        else:
            self._lead, self._lead_text = self._lead + self._pending, self._lead_text + new
        self._pending = []
        self._append(self._answer_in(new + kept), may_stop)
        return self._release(len(self.text) - (0 if self.stopped else self._undecided()))

    def finish(self, *, is_cut: bool = False) -> str:
        """What was held back, less a last character that the model did not complete.

        `is_cut` says that the model had more to write, so a tool call that it had begun is dropped.
        """
        rest = self._pending_text().rstrip(_INCOMPLETE) if self._pending else ""
        self._pending = []
        answer = self._answer_in(rest, is_last=True)
        if self._calls and not is_cut:
            answer += self._calls.finish()
        if not self.stopped:
            self._append(answer, may_stop=True)
        return self._release(len(self.text))

    def _pending_text(self) -> str:
        return self._decode(self._lead + self._pending)[len(self._lead_text) :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def _answer_in(self, new: str, *, is_last: bool = False) -> str:
        if self._parser:
            answer = self._parser.push(new) + (self._parser.finish() if is_last else "")
            self.skipped += len(new) - len(answer)
            new = answer
        return self._calls.push(new) if self._calls else new

    def _append(self, new: str, may_stop: bool) -> None:
        old = len(self.text)
        self.text += new
        if may_stop and new:
            found = (self.text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stop)
            if starts := [start for start in found if start >= 0]:
                self.text = self.text[: min(starts)]
                self.stopped = True

    def _undecided(self) -> int:
        """The length of the longest ending that could still grow into a stop string."""
        longest = max(map(len, self._stop), default=1) - 1
        for length in range(min(longest, len(self.text) - self._released), 0, -1):
            if any(stop.startswith(self.text[-length:]) for stop in self._stop):
                return length
        return 0

    def _release(self, end: int) -> str:
        start, self._released = self._released, end
        return self.text[start:end]
