"""The text of a file, in whichever usual encoding and line ends it was saved."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import BinaryIO, TextIO

from orchestrator.batch.prompts.base import (
    MAX_LINE,
    BadLine,
    BadRow,
    Prompt,
    PromptSource,
    ReadItems,
    check_length,
)
from orchestrator.config.document.reader import BYTE_ORDER_MARKS
from orchestrator.errors import ConfigError

Lines = Iterator[tuple[int, str]]

BLOCK_SIZE = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}"  # Cyrillic and Asian code pages have whole words of high bytes.
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"  # Part of it is UTF-8.
    rb"|[a-z](?:[\x82-\x84\x86-\x8f]|[\xa3\xb3\xb9\xbf][a-z])"  # Letters on DOS, a Mac, in Polish.
)
_WESTERN_WORD = re.compile(
    rb"(?<![\x80-\xff])[A-Za-z][\x80-\xff]|[\x80-\xff][A-Za-z]{2}"
    rb"|(?<![@-\xff])[\xb0\xb5\xc0-\xff][A-Za-z](?![@-\xff])"  # A word of two, such as Öl or °C.
)
_BINARY = re.compile("[\x00-\x06\x0e-\x19]")
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_FENCE = re.compile(r"\s*```\w*\s*")


class TextFile:
    """A seekable file that can be read from its start any number of times, one after another."""

    def __init__(self, file: BinaryIO, source: PromptSource) -> None:
        self._file, self.source = file, source
        source.options_used.add("encoding")
        self._encoding = _encoding(file, source)
        with self.opened() as text:
            head = text.read(4096)
        if head.count("\0") > 1 + len(head) // 50 or len(_BINARY.findall(head)) > 1 + len(head) / 4:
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

    def lines(self) -> Lines:
        """Each line with its number and without its end. A Markdown fence counts as blank."""
        return _unfenced(self._lines()) if self._fenced else self._lines()

    def filled_lines(self) -> Lines:
        return (each for each in self.lines() if each[1].strip())

    def head(self, count: int) -> list[str]:
        """The starts of the first lines that are not blank, however long the lines are."""
        with self.opened() as text:
            lines = filter(str.strip, text.read(BLOCK_SIZE).split("\n"))
        return list(islice(lines, self._fenced, count + self._fenced))

    def _lines(self) -> Lines:
        with self.opened() as text:
            for number, line in enumerate(iter(lambda: text.readline(BLOCK_SIZE), ""), 1):
                if len(line) == BLOCK_SIZE:
                    line = self._long_line(number, line, text)
                # Joined files have marks in the middle, and DOS ends a file with Ctrl-Z.
                yield number, line.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")

    def _long_line(self, number: int, start: str, text: TextIO) -> str:
        pieces = [start]
        while len(pieces[-1]) == BLOCK_SIZE and not pieces[-1].endswith("\n"):
            if len(pieces) * BLOCK_SIZE >= MAX_LINE:
                raise ConfigError(
                    f"{self.source.name}:{number}: the line is over {MAX_LINE - 1:,} characters "
                    "long. Put each prompt on a line of its own."
                )
            pieces.append(text.readline(BLOCK_SIZE))
        return "".join(pieces)


def read_text(file: TextFile) -> ReadItems:
    for number, line in file.filled_lines():
        try:
            check_decoded(line)
            check_length(line)
            yield Prompt(line)
        except BadRow as problem:
            yield BadLine(number, str(problem))


def check_decoded(text: str) -> None:
    if "\0" in text:
        raise BadRow("it has a NUL character, which is not text. Remove it")
    if not text.isascii() and _UNDECODED.search(text):
        raise BadRow(
            "this is not UTF-8, and its encoding cannot be told. Save the file as UTF-8, or name "
            "the encoding, as in --encoding cp1251, shift_jis or gbk"
        )


def _unfenced(lines: Lines) -> Lines:
    """Text copied from a chat comes between two fences. Any others are its own."""
    for _, line in lines:
        if line.strip():
            break
    held: tuple[int, str] | None = None
    for number, line in lines:
        if held is not None and line.strip():
            yield held
            held = None
        if line.strip() == "```":
            held = number, line
        elif held is None:
            yield number, line


def _encoding(file: BinaryIO, source: PromptSource) -> str:
    file.seek(0)
    head = file.read(4096)
    for mark, encoding in (*BYTE_ORDER_MARKS, (codecs.BOM_UTF8, "utf-8-sig")):
        if head.startswith(mark):
            return encoding
    wide = _wide_encoding(head) if b"\0" in head else None
    if source.options.encoding is not None:
        named = codecs.lookup(source.options.encoding).name
        if named in ("utf-16", "utf-32"):  # These need a mark, to tell the order of the bytes.
            return wide if wide and wide.startswith(named) else f"{named}-le"
        return named
    if wide is not None:
        return wide
    if b"\0" in head or _decodes(file, "utf-8"):
        return "utf-8"
    if not _decodes(file, "cp1252") or any(map(_NOT_WESTERN.search, _blocks(file))):
        return "utf-8"  # Reading it then names the bad lines.
    # A few Asian characters are too short for those signs. Their bytes pair up, as GBK's do.
    if not any(map(_WESTERN_WORD.search, _blocks(file))) and _decodes(file, "gbk"):
        return "utf-8"
    source.notice("not UTF-8, so it is read as Windows-1252. Name another with --encoding.")
    return "cp1252"


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 with no mark, told by the zero bytes of its ASCII characters."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    narrow = head.decode(errors="replace")[:-1]
    normalize_name = "\ufffd" not in narrow and len(_BINARY.findall(narrow)) < 2
    if normalize_name or len(re.findall(rb"[a-z ]", head)) > 0.6 * len(head):
        return None  # Text of single bytes, with a stray NUL.
    for encoding in _WIDE:  # In other scripts, only the line ends may be ASCII.
        with suppress(UnicodeError):
            text = codecs.getincrementaldecoder(encoding)().decode(head)
            ends = text.count("\n") + text.count("\r")
            if ends * 4 > head.count(b"\n") and not _BINARY.search(text):
                return encoding
    return None


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(BLOCK_SIZE), b"")


def _decodes(file: BinaryIO, encoding: str) -> bool:
    try:
        for _ in codecs.iterdecode(_blocks(file), encoding):
            pass
    except UnicodeError:
        return False
    return True
