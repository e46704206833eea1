"""Rank 0's side of a group: it sends each command, and waits until every rank has carried it out.

A group breaks when a rank dies. It also breaks when one rank has raised and another does not reply
within `GRACE_S`, since that one is most likely blocked in a collective that will never be matched.
Rank 0 may be the blocked one, so a break is noticed and reported by other threads.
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
from orchestrator.worker.errors import ErrorInfo, RankError, WorkerStopped, describe_error
from orchestrator.worker.group import distributed, protocol
from orchestrator.worker.group.executor import RankExecutor, call_later
from orchestrator.worker.group.rank_process import RankProcess
from orchestrator.worker.logs import log

GRACE_S = 5.0  # From one rank's error until the others must have left the call.
_WARN_AFTER_S = 60.0  # Before rank 0 logs which ranks it waits for.
_CLOSE_S = 4.0
_SYNCHRONIZE = protocol.CallMethod("synchronize")

T = TypeVar("T")
Replies = dict[int, protocol.RankReply]  # By rank, in the order of arrival.
OnBreak = Callable[[str, ErrorInfo | None], None]  # The cause; and the error, if one led to it.


class GroupLeader:
    def __init__(
        self, followers: tuple[dict[str, str], ...], settings: dict[str, Any], on_break: OnBreak
    ) -> None:
        self.size = len(followers) + 1
        self.interrupted = False  # Stopped in mid-call: the ranks will never be in step again.
        self._on_break = on_break
        self._serving = False
        self._condition = threading.Condition()
        self._replies: Replies = {}
        self._alarm: threading.Timer | None = None
        self._broken: tuple[str, ErrorInfo | None] | None = None
        self._closing = False
        self.followers = [
            RankProcess(r, self.size, e, settings) for r, e in enumerate(followers, 1)
        ]
        distributed.set_environment(0, self.size)
        for follower in self.followers:
            follower.watch(self._on_reply, self._break)

    def close(self, close_rank_0: Callable[[], None]) -> None:
        """All ranks close their stages at the same time, since `close` may use collectives."""
        self._closing = True
        self.send(m.Stop())
        close_rank_0()
        if self.interrupted:
            distributed.leave()
        deadline = monotonic() + _CLOSE_S
        for follower in self.followers:
            with suppress(subprocess.TimeoutExpired):
                follower.process.wait(max(deadline - monotonic(), 0))
            follower.process.kill()

    def interrupt(self) -> None:
        """Have the other ranks leave their call and close. That frees rank 0 from a collective."""
        if not self.interrupted and not self._closing:
            self.interrupted = True
            for follower in self.followers:
                follower.process.terminate()

    def start_serving(self, on_break: OnBreak) -> None:
        """The start is over: from here on, a break is reported to `on_break`."""
        with self._condition:
            self._on_break, self._serving = on_break, True
            if self._broken is not None:
                on_break(*self._broken)

    def lend(self, leases: Leases) -> tuple[m.Slot, ...]:
        """The slots to name in a command. They stay leased until every rank has released them."""
        for offset, lease in leases.items():
            for follower in self.followers:
                follower.lent[offset].append(lease)
        return tuple((offset, lease.size) for offset, lease in leases.items())

    def send(self, command: protocol.RankCommand) -> None:
        if not self.interrupted:
            protocol.write([follower.commands for follower in self.followers], command)

    def run(
        self,
        command: protocol.RankCommand,
        own: Callable[[], tuple[T, protocol.RankReply]],
        after: ErrorInfo | None = None,
    ) -> tuple[T, Replies]:
        """Send a command, do rank 0's `own` part of it, and wait for the replies.

        Raises if any rank did. If the command follows an error, `after`, it has `GRACE_S` to end.
        """
        if self.interrupted:
            raise WorkerStopped
        try:
            self._replies = {}
            if after is not None:
                self._alarm = call_later(GRACE_S, self._on_alarm, after)
            self.send(command)
            try:
                value, reply = own()
            except Exception as error:
                replies = self._gather(protocol.RankReply(describe_error(error)))
                if len(_ranks_by_error(replies)) > 1 or isinstance(command, m.RpcRequest):
                    raise self._rank_error(command, replies) from None
                raise
            replies = self._gather(reply)
            if any(each.error for each in replies.values()):
                raise self._rank_error(command, replies)
            return value, replies
        except BaseException as error:
            if not isinstance(error, Exception):
                self.interrupt()
            raise

    def synchronize(self, error: ErrorInfo) -> None:
        """NCCL's collectives return before they have run: check that none is left unmatched."""
        with suppress(Exception):  # A lost device is found by the runner's own probe.
            self.run(_SYNCHRONIZE, partial(RankExecutor(None).execute, _SYNCHRONIZE), after=error)

    def _rank_error(self, command: protocol.RankCommand, replies: Replies) -> RankError:
        error = _combined_error(replies)
        is_call = isinstance(command, protocol.CallMethod | m.RpcRequest)
        if is_call and command is not _SYNCHRONIZE:
            self.synchronize(error)
        return RankError(error)

    def _gather(self, own: protocol.RankReply) -> Replies:
        """A broken group waits here until it is killed, so that no request is answered wrongly."""
        self._on_reply(0, own)

        def all_in() -> bool:
            return len(self._replies) == self.size and self._broken is None

        with self._condition:
            if not self._condition.wait_for(all_in, _WARN_AFTER_S) and self._broken is None:
                log.warning(
                    "rank 0 has waited %g s for %s. Every rank must enter the same collectives, "
                    "and yield at the same points.",
                    _WARN_AFTER_S,
                    _name_ranks(self._awaited()),
                )
            self._condition.wait_for(all_in)
            return self._replies

    def _on_reply(self, rank: int, reply: protocol.RankReply) -> None:
        with self._condition:
            self._replies[rank] = reply
            if len(self._replies) == self.size:
                if self._alarm is not None:
                    self._alarm.cancel()
                    self._alarm = None
                self._condition.notify()
            elif self._alarm is None:
                # A step or a batch that caught an error may have skipped a collective just as well.
                for error in filter(None, (reply.error, *reply.ended.values())):
                    self._alarm = call_later(GRACE_S, self._on_alarm, on_ranks(error, [rank]))
                    break

    def _on_alarm(self, error: ErrorInfo) -> None:
        with self._condition:
            if self._alarm is threading.current_thread():
                late = f"{_name_ranks(self._awaited())} had not left the call {GRACE_S:g} s later"
                error.log()  # Its text may quote a prompt, and every caller is told the cause.
                self._break(f"fell out of step: after {error.type_name}, {late}", error)

    def _awaited(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self._replies]

    def _break(self, cause: str, error: ErrorInfo | None = None) -> None:
        with self._condition:
            if self._broken is None and not self._closing and not self.interrupted:
                self._broken = cause, error
                self._on_break(cause, error)
                if not self._serving:  # A worker that fails to start is asked to stop, not killed.
                    self.interrupt()


def on_ranks(error: ErrorInfo, ranks: list[int]) -> ErrorInfo:
    where = f" (on {_name_ranks(ranks)})"
    return replace(error, message=error.message + where, summary=error.summary + where)


def _ranks_by_error(replies: Replies) -> dict[str | None, list[int]]:
    """The ranks, by what they raised."""
    ranks: dict[str | None, list[int]] = {}
    for rank, reply in replies.items():
        ranks.setdefault(reply.error.summary if reply.error else None, []).append(rank)
    return ranks


def _combined_error(replies: Replies) -> ErrorInfo:
    """The first error, with the summaries of any others appended."""
    errors = [(replies[ranks[0]].error, ranks) for ranks in _ranks_by_error(replies).values()]
    first, *others = (on_ranks(each, ranks) for each, ranks in errors if each is not None)
    more = "".join(f"; {each.summary}" for each in others)
    return replace(first, message=first.message + more, summary=first.summary + more)


def _name_ranks(ranks: list[int]) -> str:
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
