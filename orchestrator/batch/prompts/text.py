"""Reads the lines of a text file, whatever its encoding and line ends."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import BinaryIO, TextIO

from orchestrator.batch.prompts.base import BLOCK_SIZE, MAX_LINE, PromptSource
from orchestrator.batch.prompts.encoding import BINARY, detect_encoding
from orchestrator.errors import ConfigError

_FENCE = re.compile(r"\s*```\w*\s*")


class TextFile:
    """A seekable file that can be read from its start many times, by one reader at a time."""

    def __init__(self, file: BinaryIO, source: PromptSource) -> None:
        self._file, self.source = file, source
        source.options_used.add("encoding")
        self._encoding = detect_encoding(file, source)
        with self.opened() as text:
            head = text.read(4096)
        if head.count("\0") > 1 + len(head) // 50 or len(BINARY.findall(head)) > 1 + len(head) / 4:
            raise ConfigError(
                f"{source.name} is not text. Save the prompts as plain UTF-8, or name their "
                "encoding, as in --encoding utf-16."
            )
        self._fenced = bool(_FENCE.fullmatch(head.lstrip().partition("\n")[0]))

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        self._file.seek(0)
        text = io.TextIOWrapper(self._file, self._encoding, errors="surrogateescape")
        try:
            yield text
        except UnicodeError:
            raise ConfigError(
                f"{self.source.name} is not valid {self._encoding.upper()} throughout. "
                "Save it as UTF-8, or name its encoding with --encoding."
            ) from None
        finally:
            if not self._file.closed:
                text.detach()

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number and without its end. A fence around the file is left out."""
        return _unfenced(self._lines()) if self._fenced else self._lines()

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        return (each for each in self.lines() if each[1].strip())

    def head(self, count: int) -> list[str]:
        """The first lines that are not blank, as far as they lie in the file's first block."""
        with self.opened() as text:
            lines = filter(str.strip, text.read(BLOCK_SIZE).split("\n"))
        return list(islice(lines, self._fenced, count + self._fenced))

    def _lines(self) -> Iterator[tuple[int, str]]:
        number = 1
        pieces: list[str] = []  # A line is read in blocks, so that an endless one is refused early.
        with self.opened() as text:
            while (piece := text.readline(BLOCK_SIZE)) or pieces:
                pieces.append(piece)
                if len(piece) < BLOCK_SIZE or piece.endswith("\n"):
                    line = "".join(pieces).removesuffix("\n")
                    # Joined files have byte-order marks inside, and DOS ends a file with Ctrl-Z.
                    yield number, line.lstrip("\ufeff").removesuffix("\x1a")
                    number, pieces = number + 1, []
                elif len(pieces) * BLOCK_SIZE >= MAX_LINE:
                    raise ConfigError(
                        f"{self.source.name}:{number}: the line is over {MAX_LINE - 1:,} "
                        "characters long. Put each prompt on a line of its own."
                    )


def _unfenced(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Drops the Markdown fences around text that was copied from a chat, and keeps any inside."""
    next(line for _, line in lines if line.strip())
    fence: tuple[int, str] | None = None  # Held back, in case no text follows it.
    for number, line in lines:
        if fence is not None and line.strip():
            yield fence
            fence = None
        if line.strip() == "```":
            fence = number, line
        elif fence is None:
            yield number, line
