"""Measures a client's JSON before it is parsed.

As Python objects, JSON can take 40 times its length, and reading millions of small lists holds up
every other request for many seconds. Counting punctuation takes a small part of that time.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from orchestrator.server.errors import too_large

MAX_VALUES = 4_000_000
MAX_CONTAINERS_AND_KEYS = 200_000
_SMALL = 2**16  # Shorter JSON can neither pass a limit nor take memory that matters.
_BLOCK = 2**20
# Upper estimates, for the parsed JSON and the prompt that is made of it together.
_VALUE_BYTES, _CONTAINER_BYTES = 80, 256
_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[{:,')


def parsed_size(*texts: bytes) -> int:
    """The memory that one request's JSON will take beside its text. Past a limit, it raises."""
    if sum(map(len, texts)) < _SMALL:
        return 0
    values = containers = 0
    for marks in chain.from_iterable(map(_punctuation, texts)):
        commas = marks.count(b",")
        values += commas
        containers += len(marks) - commas
        if containers > MAX_CONTAINERS_AND_KEYS:
            raise _too_many(f"{MAX_CONTAINERS_AND_KEYS:,} lists, objects and keys")
        if values >= MAX_VALUES:
            raise _too_many(f"{MAX_VALUES:,} values")
    return _VALUE_BYTES * values + _CONTAINER_BYTES * containers


def _punctuation(text: bytes) -> Iterator[bytes]:
    """The `[`, `{`, `:` and `,` that are outside strings, a block at a time."""
    in_string, escape = False, b""
    for start in range(0, len(text), _BLOCK):
        block = escape + text[start : start + _BLOCK]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        pieces = block.translate(None, _NOT_PUNCTUATION).replace(b'""', b"").split(b'"')
        yield b"".join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0


def _too_many(what: str) -> Exception:
    return too_large(
        f"The request's JSON has over {what}. Send fewer, or send numbers as an array: "
        '{"$type": "array", "dtype": ..., "shape": ..., "data": BASE64}.'
    )
