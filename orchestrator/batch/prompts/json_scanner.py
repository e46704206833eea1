"""Cuts a JSON document into values by its brackets and quotation marks, for `json` to parse.

So a file of any size is read in little memory, each value has a line number, and a malformed value
can be skipped. A streaming parser such as ijson cannot go on after one, and rejects Python's NaN.
"""

from __future__ import annotations

import re
from typing import NoReturn, TextIO

from orchestrator.batch.prompts.base import BLOCK_SIZE, MAX_LINE
from orchestrator.errors import ConfigError

_FILLED = re.compile(r"\S")
_AFTER_SCALAR = re.compile(r"(?=[\s,\]}])")
_MARK = re.compile(r'["\[\]{}]')
_STRING_MARK = re.compile(r'["\\]')
_ANY = re.compile(".", re.DOTALL)


class JsonScanner:
    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._block, self._at = "", 0
        self._start = 0  # Where the current value starts in this block.
        self._parts: list[str] = []  # Its parts in earlier blocks.
        self.line = 1

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while (found := _FILLED.search(self._block, self._at)) is None:
            self.line += self._block.count("\n", self._at)
            if not self._next_block():
                return ""
        self.line += self._block.count("\n", self._at, found.start())
        self._at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self._at += 1
        return found

    def value(self) -> str:
        """The text of the next value."""
        if not (first := self.peek()) or first in ",]}":
            self.fail("a value")
        if first in "/#'\u201c":
            self.fail('a value; JSON has no comments, and only " for text')
        self._start = self._at
        if first in '"[{':
            self._skip_nested()
        else:
            self._skip_past(_AFTER_SCALAR)
        text, self._parts = "".join([*self._parts, self._block[self._start : self._at]]), []
        self.line += text.count("\n")
        return text

    def fail(self, wanted: str) -> NoReturn:
        found = repr(self._block[self._at : self._at + 20]) if self.peek() else "the end"
        self._refuse(f"not JSON: found {found} in the place of {wanted}")

    def _skip_nested(self) -> None:
        depth, in_string = 0, False
        while mark := self._skip_past(_STRING_MARK if in_string else _MARK):
            if mark == "\\":
                self._skip_past(_ANY)
            elif mark == '"':
                in_string = not in_string
            else:
                depth += 1 if mark in "[{" else -1
            if depth == 0 and not in_string:
                return
        self._refuse('not JSON: the file ends inside what begins here. Add the missing ", ] or }')

    def _skip_past(self, pattern: re.Pattern[str]) -> str:
        """Moves past the next match, and returns it; or "" at the end of the file."""
        while (found := pattern.search(self._block, self._at)) is None:
            self._parts.append(self._block[self._start :])
            if sum(map(len, self._parts)) >= MAX_LINE:
                self._refuse(f"the value is over {MAX_LINE - 1:,} characters long. Split it")
            if not self._next_block():
                return ""
        self._at = found.end()
        return found[0]

    def _next_block(self) -> bool:
        self._block, self._at, self._start = self._text.read(BLOCK_SIZE), 0, 0
        return bool(self._block)

    def _refuse(self, reason: str) -> NoReturn:
        raise ConfigError(f"{self._name}:{self.line}: {reason}.")
