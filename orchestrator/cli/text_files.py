"""The lines of a text file, in whichever usual encoding and line ends it was saved."""

from __future__ import annotations

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import BinaryIO

from orchestrator.errors import ConfigError

MAX_LINE = 64 * 2**20
_BLOCK = 2**20
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text has few accents in a row, where Cyrillic or Asian code pages have whole words of
# high bytes. The other branches are UTF-8, which a file in one code page does not contain.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


def read_lines(file: BinaryIO, name: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. The file must be seekable, and is closed."""
    encoding = _encoding(file, name)
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        number = 0
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
                if problem := _problem(line):
                    raise ConfigError(f"{name}:{number}: {problem}")
                # Joined files have marks in the middle, and DOS ends a file with Ctrl-Z.
                line = line.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")
                if line.strip():
                    yield number, line
        except UnicodeError:
            raise ConfigError(
                f"{name} is not valid {encoding.upper()} after line {number}. Save it as UTF-8."
            ) from None


def _problem(line: str) -> str | None:
    if "\0" in line:
        return "this is not text. Save the prompts as plain UTF-8."
    if not line.isascii() and _UNDECODED.search(line):
        return "this is not UTF-8, and its encoding cannot be told. Save the file as UTF-8."
    if len(line) >= MAX_LINE:
        return f"the line is over {MAX_LINE >> 20} MiB. Put each prompt on a line of its own."
    return None


def _encoding(file: BinaryIO, name: str) -> str:
    head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    if b"\0" in head or _decodes(file, "utf-8"):
        return "utf-8"
    if not _decodes(file, "cp1252") or any(map(_NOT_WESTERN.search, _blocks(file))):
        return "utf-8"  # Reading it then names the first bad line.
    logging.getLogger("omni_run").warning("%s is not UTF-8, so it is read as Windows-1252.", name)
    return "cp1252"


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_BLOCK), b"")


def _decodes(file: BinaryIO, encoding: str) -> bool:
    try:
        for _ in codecs.iterdecode(_blocks(file), encoding):
            pass
    except UnicodeError:
        return False
    return True
