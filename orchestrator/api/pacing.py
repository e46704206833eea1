"""A call that blocks: its prompts go in as fast as the stages work, and its outputs come out."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from operator import attrgetter
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from orchestrator.api.call import Call
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.scheduler.interface import (
    RequestEvent,
)

if TYPE_CHECKING:
    from orchestrator.api.progress import Bar

_PROMPT_BYTES = 128 * 2**20  # Of one call in flight, once every stage has something to do.
IN_ORDER = attrgetter("index", "_position")


class Inbox(SimpleQueue[list[RequestEvent]]):
    push: Callable[[list[RequestEvent]], None] = SimpleQueue.put  # type: ignore[assignment]


def run(
    call: Call, inbox: Inbox, prompts: Iterable[Any], finishes: bool = True, bar: Bar | None = None
) -> Generator[OmniRequestOutput, None, None]:
    """`finishes` says that the requests in flight are still wanted if `prompts` raises."""
    try:
        if bar is not None:
            bar.show()
        unread: Iterator[tuple[int, Any]] | None = enumerate(prompts)
        at_hand = isinstance(prompts, list | tuple)
        broken: Exception | None = None
        while True:
            try:
                if unread is not None and not top_up(call, inbox, unread, at_hand):
                    unread = None
            except Exception as error:
                if not finishes or call.engine.ended is not None:
                    raise
                unread, broken = None, error  # First, the results of the prompts before it.
            if not call.live:
                if broken is not None:
                    raise broken
                return
            for event in inbox.get():
                output = call.output(event)
                if bar is not None and event.last:
                    bar.count(failed=output is not None and output.error is not None)
                if output is not None:
                    yield output
    finally:
        call.abort()
        if bar is not None:
            bar.close()


def top_up(call: Call, inbox: Inbox, unread: Iterator[tuple[int, Any]], at_hand: bool) -> bool:
    """Submit prompts while the stages have use for them. False once there are no more.

    An iterator may block, so each of its prompts goes at once, and results come before the next.
    """
    live, engine = call.live, call.engine
    least, wanted = engine.scheduler.max_in_flight()
    if len(live) >= least and (len(live) >= wanted or call.live_bytes >= _PROMPT_BYTES):
        return True
    requests, more = [], False
    for index, prompt in unread:
        if (request := call.request(prompt, index)) is not None:
            requests.append(request)
        if not at_hand:
            engine.submit(requests)
            requests = []
        if (count := len(live)) >= least and (
            count >= wanted or call.live_bytes >= _PROMPT_BYTES or not (at_hand or inbox.empty())
        ):
            more = True
            break
    if requests:
        engine.submit(requests)
    return more
