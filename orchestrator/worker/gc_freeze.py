"""Keeps the garbage collector off the objects that imports make, which nearly all last for good.

Looking through them again and again takes a seventh of the time that diffusers needs to import.
Only a worker process does this: an inline stage shares the user's collector.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_frozen = False


@contextmanager
def importing() -> Iterator[None]:
    global _frozen
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        _frozen = True


def collect_everything() -> None:
    """Collect the frozen objects too, since a stage's module may load a model at import."""
    if _frozen:
        gc.unfreeze()
    gc.collect()
