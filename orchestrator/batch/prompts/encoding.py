"""Works out a text file's encoding: UTF-8, UTF-16, UTF-32 or Windows-1252, and no other.

A wrong guess would be a wrong prompt that nobody notices, and prompt files are often too short to
guess from: charset_normalizer takes "Öl" for Big5, and Cyrillic "кот" for Windows-1252. So it only
chooses among the wide encodings, and Windows-1252 needs words that look Western European. Any
other file is read as UTF-8, and `check_decoded` then names the lines that are not.
"""

from __future__ import annotations

import codecs
import re
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

from orchestrator.batch.prompts.base import BLOCK_SIZE, BadRow, PromptSource

BYTE_ORDER_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # UTF-16's is a prefix.
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
BINARY = re.compile("[\x00-\x06\x0e-\x19]")
_UNDECODED = re.compile("[\udc80-\udcff]")  # What `surrogateescape` leaves for a bad byte.
_NOT_WESTERN = (
    rb"[\x80-\xff]{4}|(?<![A-Za-z])[\xc0-\xff]{3}(?![A-Za-z])"  # A Cyrillic or Asian word.
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"  # Part of the file is UTF-8.
    rb"|[a-z](?:[\x82-\x84\x86-\x8f]|[\x94\xa3\xb3\xb9\xbf][a-z\xe1])"  # From DOS, a Mac, Poland.
    rb"|[\xa4\xa6\xa8\xac\xaf][@-\xff]"  # Common in Big5, and rare signs in Windows-1252.
)
_WESTERN_WORD = (
    rb"(?<![\x80-\xff])[A-Za-z][\x80-\xff]|[\x80-\xff][A-Za-z]{2}"
    rb"|(?<![@-\xff])[\xb0\xb5\xc0-\xff][A-Za-z](?![@-\xff])"  # Two characters, such as Öl or °C.
)


def detect_encoding(file: BinaryIO, source: PromptSource) -> str:
    """A byte-order mark counts first, then `--encoding`, then the content."""
    head = next(_blocks(file), b"")[:4096]
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    wide = _wide_encoding(head) if b"\0" in head else None
    if source.options.encoding is not None:
        named = codecs.lookup(source.options.encoding).name
        if named in ("utf-16", "utf-32"):  # Python's decoders for these need a mark.
            return wide if wide and wide.startswith(named) else f"{named}-le"
        return named
    if b"\0" in head or _decodes(file, "utf-8") or not _is_western(file):
        return wide or "utf-8"
    source.notice("not UTF-8, so it is read as Windows-1252. Name another with --encoding.")
    return "cp1252"


def check_decoded(text: str) -> None:
    if "\0" in text:
        raise BadRow("it has a NUL character, which is not text. Remove it")
    if not text.isascii() and _UNDECODED.search(text):
        raise BadRow(
            "this is not UTF-8, and its encoding cannot be told. Save the file as UTF-8, or name "
            "the encoding, as in --encoding cp1251, shift_jis or gbk"
        )


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, unless these are single-byte characters with a stray NUL among them."""
    from charset_normalizer import from_bytes

    narrow = head.decode(errors="replace")
    is_utf8 = "\ufffd" not in narrow[:-1] and len(BINARY.findall(narrow)) < 2
    if is_utf8 or len(re.findall(rb"[a-z ]", head)) > 0.6 * len(head):
        return None
    # Almost any bytes decode to Chinese, so the text must have its line ends, or else some Latin.
    proof = "[\n\r]" if re.search(b"\0[\n\r]|[\n\r]\0", head) else "[ -\xff]{2}| .* "
    for sample in (head, head[:-2]):  # The head may end in the middle of a surrogate pair.
        for match in from_bytes(sample, cp_isolation=_WIDE, threshold=100):  # The best is first.
            if re.search(proof, str(match)) and not BINARY.search(str(match)):
                return codecs.lookup(match.encoding).name
    return None


def _is_western(file: BinaryIO) -> bool:
    def has(pattern: bytes) -> bool:
        return any(re.search(pattern, block) for block in _blocks(file))

    # Three Turkish letters have the bytes of Icelandic's ð, ý and þ, which come with á, í or ó.
    is_turkish = has(b"[\xf0\xfd\xfe]") and not has(b"[\xe1\xe6\xed\xf3\xfa]")
    if is_turkish or has(_NOT_WESTERN) or not _decodes(file, "cp1252"):
        return False
    # One or two Asian characters pass those tests. Their bytes come in pairs, as GBK's do.
    return has(_WESTERN_WORD) or not _decodes(file, "gbk")


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(BLOCK_SIZE), b"")


def _decodes(file: BinaryIO, encoding: str) -> bool:
    try:
        deque(codecs.iterdecode(_blocks(file), encoding), maxlen=0)
    except UnicodeError:
        return False
    return True
