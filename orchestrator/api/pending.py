"""A control is written once, as a function that starts it. Each front adds its way of waiting."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Pending(Generic[T]):
    """An operation on the engine's loop, and what the caller's thread makes of its result."""

    def __init__(
        self,
        future: Future[Any],
        finish: Callable[[Any], T],
        give_up: Callable[[], None] = lambda: None,
    ) -> None:
        """`give_up` is called if the caller is interrupted or cancelled while it waits."""
        self.future = future
        self.finish = finish
        self._give_up = give_up

    def leave(self) -> None:
        if not self.future.done():
            self._give_up()


def blocking(control: Callable[P, Pending[T]]) -> Callable[P, T]:
    @wraps(control)
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        pending = control(*args, **kwargs)
        try:
            return pending.finish(pending.future.result())
        finally:
            pending.leave()
            del pending  # An error would hold its own future, and so the results of the others.

    return method


def awaitable(control: Callable[P, Pending[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(control)
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        import asyncio

        pending = control(*args, **kwargs)
        try:
            return pending.finish(await asyncio.wrap_future(pending.future))
        finally:
            pending.leave()
            del pending

    return method
