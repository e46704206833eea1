"""Stages that cost next to nothing. omni-run and the hand-written chain run the same ones."""

from __future__ import annotations

import os
import signal
import time
from functools import cache
from typing import Any

_WORDS_A_PAGE = 512


def same(value: Any) -> Any:
    return value


def waits(value: Any) -> Any:
    time.sleep(0.02)
    return value


def computes(value: Any) -> Any:
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    return value


def make_tensor(order: list[int]) -> Any:
    """Stamps every page of a warm array, so that a stale page changes the sum."""
    size, stamp = order
    tensor = _counting(size)
    tensor[::_WORDS_A_PAGE] = stamp
    return tensor


def add_up(tensor: Any) -> int:
    return int(tensor.sum())


def expected_sum(size: int, stamp: int) -> int:
    words = size // 8
    stamped = range(0, words, _WORDS_A_PAGE)
    return words * (words - 1) // 2 - sum(stamped) + stamp * len(stamped)


@cache
def _counting(size: int) -> Any:
    import numpy

    return numpy.arange(size // 8, dtype=numpy.int64)


def hold(fifo: str) -> list[Any]:
    """While the FIFO exists, says so there and waits to be killed. Otherwise says who answers."""
    if os.path.exists(fifo):
        with open(fifo, "w") as file:
            file.write("holding")
        signal.pause()
    return [fifo, os.getpid()]
