"""What a worker does between requests or steps, in the order asked: calls, and sessions' hooks."""

from __future__ import annotations

from collections import deque
from typing import Any

from orchestrator.connectors.reader import Leases
from orchestrator.connectors.writers import PayloadWriter
from orchestrator.errors import RequestFailed
from orchestrator.wire import messages as m
from orchestrator.worker.blame import log, summary, trace
from orchestrator.worker.procedures import Procedures
from orchestrator.worker.runners.outbox import Outbox
from orchestrator.worker.stage import Stage


class Chores:
    def __init__(
        self, stage: Stage, procedures: Procedures, outbox: Outbox, connector: PayloadWriter
    ) -> None:
        self.waiting = deque[tuple[m.RpcRequest | m.OpenSession, Leases]]()
        self._procedures = procedures
        self._stage = stage
        self._outbox = outbox
        self._connector = connector
        self._sessions: dict[int, dict[str, Any] | str] = {}  # Or why it could not be opened.

    def do_next(self) -> None:
        message, leases = self.waiting.popleft()
        if isinstance(message, m.RpcRequest):
            self._outbox.enter_hook(m.RunningHook(message.method, call=message.number))
            self._call(message, leases)
        elif message.taken:
            self._outbox.enter_hook(m.RunningHook("open_session", session=message.session))
            self._open(message.session)
        else:
            self._outbox.enter_hook(m.RunningHook("close_session"))
            self._close(message.session)
        self._outbox.leave()
        self._outbox.flush()

    def session(self, number: int) -> dict[str, Any]:
        session = self._sessions.get(number, "its session has been closed")
        if isinstance(session, str):
            raise RequestFailed("stage_error", session)
        return session

    def close(self) -> None:
        self.waiting.clear()
        for number in list(self._sessions):
            self._close(number)

    def _call(self, call: m.RpcRequest, leases: Leases) -> None:
        try:
            values = self._procedures.run_on_ranks(call, leases)
            payload, _leases = (
                (None, ()) if values is None else self._connector.pack(values, "result")
            )
            self._outbox.put(self._procedures.answer(call, payload))
        except Exception as error:
            self._outbox.put(m.RpcReply(call.number, None, summary(error), trace(error)))

    def _open(self, number: int) -> None:
        session: dict[str, Any] = {}
        try:
            self._stage.open_session(session)
            self._sessions[number] = session
        except Exception as error:
            log.exception("open_session raised")
            self._sessions[number] = f"open_session raised {summary(error)}"

    def _close(self, number: int) -> None:
        if isinstance(session := self._sessions.pop(number), dict):
            try:
                self._stage.close_session(session)
            except Exception:
                log.exception("close_session raised")
