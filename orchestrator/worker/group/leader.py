"""Rank 0's side of a group: it gives each order, and waits until every rank has carried it out.

A group breaks when a rank dies; or when one has raised and another does not come back, since that
one most likely sits in a collective. Rank 0 may be the one that sits, so other threads report it.
"""

from __future__ import annotations

import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from msgspec.structs import replace

from orchestrator.connectors.reader import Leases
from orchestrator.wire import messages as m
from orchestrator.worker.blame import Fault, RankError, Stopped, fault, log
from orchestrator.worker.group import distributed, talk
from orchestrator.worker.group.child import Child
from orchestrator.worker.group.rank import Rank, later
from orchestrator.worker.loader import Tenant
from orchestrator.worker.stage import Stage

GRACE_S = 5.0  # From one rank's error until the others must have left the call.
_PATIENCE_S = 60.0  # Before rank 0 says whom it waits for.
_CLOSE_S = 4.0

T = TypeVar("T")
Replies = dict[int, talk.Reply]  # By rank, in the order of their coming.
OnBreak = Callable[[str, Fault | None], None]  # The cause; and the error, if one led to it.


class Group(Tenant):
    def __init__(
        self, followers: tuple[dict[str, str], ...], settings: dict[str, Any], on_break: OnBreak
    ) -> None:
        super().__init__()
        self.size = len(followers) + 1
        self.interrupted = False  # Stopped in mid-call: the ranks will never be in step again.
        self._on_break = on_break
        self._serving = False
        self._state = threading.Condition()
        self._replies: Replies = {}
        self._alarm: threading.Timer | None = None
        self._broken: tuple[str, Fault | None] | None = None
        self._closing = False
        self._children = [Child(r, self.size, e, settings) for r, e in enumerate(followers, 1)]
        self.followers = tuple(child.process.pid for child in self._children)
        distributed.take_place(0, self.size)
        for child in self._children:
            child.watch(self._hear, self._break)

    def import_code(self, assign: m.Assign) -> None:
        own = super().import_code
        # Whether a request runs at all, and with which companions, is for rank 0 alone to say.
        alone = ("when", "prompt_expand_func")
        hooks = {name: ref for name, ref in assign.hooks.items() if name not in alone}
        self.ask(replace(assign, hooks=hooks, followers=()), lambda: (own(assign), talk.Reply()))

    def load(self, load: m.Load) -> Stage:
        listener, own = distributed.listen(), super().load
        port = listener.getsockname()[1]

        def join() -> tuple[Stage, talk.Reply]:
            distributed.join(0, self.size, port, listener)
            return own(load), talk.Reply()

        return self.ask(talk.Join(port, load), join)[0]

    def close(self) -> None:
        self._closing = True
        self.tell(m.Stop())
        super().close()
        if self.interrupted:
            distributed.leave()
        deadline = monotonic() + _CLOSE_S
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(deadline - monotonic(), 0))
            child.process.kill()

    def interrupt(self) -> None:
        """Have the other ranks leave their call and close. That frees rank 0 from a collective."""
        if not self.interrupted and not self._closing:
            self.interrupted = True
            for child in self._children:
                child.process.terminate()

    def serve(self, on_break: OnBreak) -> None:
        with self._state:
            self._on_break, self._serving = on_break, True
            if self._broken is not None:
                on_break(*self._broken)

    def lend(self, leases: Leases) -> tuple[m.Slot, ...]:
        for child in self._children if leases else ():
            child.lend(leases)
        return tuple((offset, lease.size) for offset, lease in leases.items())

    def tell(self, order: talk.Order) -> None:
        if not self.interrupted:
            talk.write([child.orders for child in self._children], order)

    def ask(
        self, order: talk.Order, own: Callable[[], tuple[T, talk.Reply]], after: Fault | None = None
    ) -> tuple[T, Replies]:
        """Give an order, and do rank 0's part. Raises if any rank did; never, for a death."""
        if self.interrupted:
            raise Stopped
        try:
            self._replies = {}
            if after is not None:
                self._alarm = later(GRACE_S, self._ring, after)
            self.tell(order)
            try:
                value, reply = own()
            except Exception as error:
                replies = self._gather(talk.Reply(fault(error)))
                if len(_faults(replies)) > 1 or isinstance(order, m.RpcRequest):
                    raise self._disagreement(order, replies) from None
                raise
            replies = self._gather(reply)
            if any(each.fault for each in replies.values()):
                raise self._disagreement(order, replies)
            return value, replies
        except BaseException as error:
            if not isinstance(error, Exception):
                self.interrupt()
            raise

    def settle(self, blame: Fault) -> None:
        """NCCL's collectives return before they have run: see that none is left unmatched."""
        call = talk.Call("settle")
        with suppress(Exception):  # A lost device is found by the driver's own probe.
            self.ask(call, partial(Rank(None).perform, call), after=blame)

    def _disagreement(self, order: talk.Order, replies: Replies) -> RankError:
        blame = _blame(replies)
        if isinstance(order, talk.Call | m.RpcRequest) and order.method != "settle":
            self.settle(blame)
        return RankError(blame)

    def _gather(self, own: talk.Reply) -> Replies:
        """A broken group waits here until it is killed, so that no request is answered wrongly."""
        self._hear(0, own)

        def all_in() -> bool:
            return len(self._replies) == self.size and self._broken is None

        with self._state:
            if not self._state.wait_for(all_in, _PATIENCE_S) and self._broken is None:
                log.warning(
                    "rank 0 has waited %g s for %s. Every rank must enter the same collectives, "
                    "and yield at the same points.",
                    _PATIENCE_S,
                    _named(self._awaited()),
                )
            self._state.wait_for(all_in)
            return self._replies

    def _hear(self, rank: int, reply: talk.Reply) -> None:
        with self._state:
            self._replies[rank] = reply
            if len(self._replies) == self.size:
                if self._alarm is not None:
                    self._alarm.cancel()
                    self._alarm = None
                self._state.notify()
            elif self._alarm is None:
                # A step or a batch that caught an error may have skipped a collective just as well.
                for blame in filter(None, (reply.fault, *reply.ended.values())):
                    self._alarm = later(GRACE_S, self._ring, on_ranks(blame, [rank]))
                    break

    def _ring(self, blame: Fault) -> None:
        with self._state:
            if self._alarm is threading.current_thread():
                late = f"{_named(self._awaited())} had not left the call {GRACE_S:g} s later"
                blame.log()  # Its text may quote a prompt, and every caller is told the cause.
                self._break(f"fell out of step: after {blame.kind}, {late}", blame)

    def _awaited(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self._replies]

    def _break(self, cause: str, blame: Fault | None = None) -> None:
        with self._state:
            if self._broken is None and not self._closing and not self.interrupted:
                self._broken = cause, blame
                self._on_break(cause, blame)
                if not self._serving:  # Then it is asked to stop, and not killed.
                    self.interrupt()


def on_ranks(blame: Fault, ranks: list[int]) -> Fault:
    where = f" (on {_named(ranks)})"
    return replace(blame, message=blame.message + where, summary=blame.summary + where)


def _faults(replies: Replies) -> dict[str | None, list[int]]:
    """The ranks, by what they raised."""
    ranks: dict[str | None, list[int]] = {}
    for rank, reply in replies.items():
        ranks.setdefault(reply.fault.summary if reply.fault else None, []).append(rank)
    return ranks


def _blame(replies: Replies) -> Fault:
    """The first error, and after it the words of any others."""
    faults = [(replies[ranks[0]].fault, ranks) for ranks in _faults(replies).values()]
    first, *others = (on_ranks(each, ranks) for each, ranks in faults if each is not None)
    more = "".join(f"; {each.summary}" for each in others)
    return replace(first, message=first.message + more, summary=first.summary + more)


def _named(ranks: list[int]) -> str:
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
