"""The soak's stages. A prompt is `[number, chunks, repeat, words]`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy

from orchestrator import Request, Stage


def speak(order: list[int]) -> Iterator[bytes]:
    number, chunks, repeat, _ = order
    for place in range(chunks):
        yield b"request %d, chunk %d;" % (number, place) * repeat


class Shout(Stage):
    """Numbers the chunks as it gets them, so that state left from another attempt shows."""

    def process_chunk(self, request: Request, chunk: bytes) -> bytes:
        request.state["heard"] = heard = request.state.get("heard", 0) + 1
        return b"%d>%b" % (heard, chunk.upper())


class Make(Stage):
    max_batch_size = 8

    def process_batch(self, requests: list[Request]) -> list[Any]:
        orders = (request.input for request in requests)
        return [(n, numpy.arange(words) + n if words else None) for n, _, _, words in orders]


def bump(made: tuple[int, Any]) -> tuple[int, Any]:
    """Writes into every other tensor, which a rerun must not see, and passes the rest on."""
    number, tensor = made
    if tensor is not None and number % 2:
        tensor += 1
    return number, tensor


def join(inputs: list[Any]) -> tuple[bytes, int, Any]:
    text, (number, tensor) = inputs
    return text, number, tensor
