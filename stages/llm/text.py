"""Turns tokens into text as they come, in whole characters and without the stop strings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """`push` each token and then `finish`. Between them they return all of `text`, once."""

    def __init__(
        self, tokenizer: Any, *, stop: Sequence[str] = (), prompt_token_ids: Sequence[int] = ()
    ) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._released = 0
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
        new = self._pending_text()
        if not new or new.endswith(_INCOMPLETE):
            return ""
        if lead_text := self._decode(self._pending):
            self._lead, self._lead_text = self._pending, lead_text
        else:
            self._lead, self._lead_text = self._lead + self._pending, self._lead_text + new
        self._pending = []
        self._append(new, may_stop)
        return self._release(len(self.text) - (0 if self.stopped else self._undecided()))

    def finish(self) -> str:
        """What was held back, less a last character that the model did not complete."""
        if self._pending:
            self._append(self._pending_text().rstrip(_INCOMPLETE), may_stop=True)
            self._pending = []
        return self._release(len(self.text))

    def texts_of(self, logprobs: Iterable[Iterable[int]]) -> dict[int, str]:
        """The text of each token that `logprobs` name, as it would read in mid-text."""
        lead = self._tokenizer.encode("a", add_special_tokens=False)
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        start = len(decode(lead))
        tokens = {token for step in logprobs for token in step}
        return {token: decode([*lead, token])[start:] for token in tokens}

    def _pending_text(self) -> str:
        return self._decode(self._lead + self._pending)[len(self._lead_text) :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def _append(self, new: str, may_stop: bool) -> None:
        old = len(self.text)
        self.text += new
        if may_stop:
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
