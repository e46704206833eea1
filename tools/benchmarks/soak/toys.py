"""The soak's stages. A prompt is `[number, chunks, repeat, words, laps]`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

import numpy

from orchestrator import Request, Stage


def speak(order: list[int]) -> Iterator[bytes]:
    number, chunks, repeat, *_ = order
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
        return [(n, numpy.arange(words) + n if words else None) for n, _, _, words, _ in orders]


def bump(made: tuple[int, Any]) -> tuple[int, Any]:
    """Writes into every other tensor, which a rerun must not see, and passes the rest on."""
    number, tensor = made
    if tensor is not None and number % 2:
        tensor += 1
    return number, tensor


def lap(made: tuple[Any, ...], request: Request) -> tuple[Any, ...]:
    """Adds the round to the value, so that one which is skipped or run twice shows."""
    return (*made, request.round)


async def wait(made: tuple[Any, ...]) -> tuple[Any, ...]:
    """Every hundredth request sleeps, so that later ones overtake it."""
    await asyncio.sleep(0 if made[0] % 100 else 0.005)
    return made


def has_lapped(made: tuple[Any, ...], prompt: dict[str, Any]) -> bool:
    return bool(len(made[2:]) >= prompt["prompt"][-1])


def join(inputs: list[Any]) -> tuple[Any, ...]:
    text, made = inputs
    return text, *made
