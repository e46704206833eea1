"""What the blocking and the asyncio session share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic

from orchestrator.api.call import check_timeout
from orchestrator.api.front import Front
from orchestrator.engine.loop import Engine
from orchestrator.errors import OmniError, RequestFailed
from orchestrator.scheduler.interface import (
    SessionHandle,
)
from orchestrator.scheduler.scheduler import Scheduler

OnPosition = Callable[[int], object]
_Action = Callable[[Scheduler, SessionHandle], None]


class SessionBase:
    def __init__(self, front: Front, timeout: float | None, on_position: OnPosition | None) -> None:
        check_timeout(timeout)
        self._front = front
        self._timeout = timeout
        self._on_position = on_position
        self._session: SessionHandle | None = None
        self._open = False

    def interrupt(self) -> None:
        """Abort the session's requests. What they have done to its state stays."""
        self._act(Scheduler.interrupt_session)

    def reset(self) -> None:
        """Abort the session's requests, and begin again with empty state in the same slots."""
        self._act(Scheduler.reset_session)

    def close(self) -> None:
        """Abort the session's requests, and give up its slots. Leaving `with` does this."""
        self._open = False
        if self._session is not None:
            self._release()

    def _target(self) -> tuple[Front, SessionHandle]:
        if not self._open or self._session is None:
            raise OmniError("the session is not open. Use it inside `with omni.session() as s:`.")
        return self._front, self._session

    def _act(self, action: _Action) -> None:
        engine = self._front._engine
        engine.act(partial(_do, engine, action, self._target()[1]))

    def _ask(self, tell: Callable[[str, int, str], object]) -> float | None:
        """Join the queue for slots, and return the deadline. `tell` runs on the engine's thread."""
        if self._session is not None:
            raise OmniError("a session is entered only once. Ask for a new one.")
        engine = self._front._engine
        self._front._check_awake()
        self._session = session = SessionHandle(tell, self._on_position is not None)
        self._release = weakref.finalize(
            self, engine.post, partial(_do, engine, Scheduler.close_session, session)
        )
        if not engine.act(partial(_do, engine, Scheduler.open_session, session)):
            engine.check_open()
        return None if self._timeout is None else monotonic() + max(self._timeout, 0.05)

    def _hear(self, kind: str, place: int, reason: str) -> bool:
        """Take in news, and say whether the session is now open."""
        assert self._session is not None
        if kind == "lost":
            self._front._engine.check_open()
            raise RequestFailed("session_lost", reason)
        if kind == "place" and self._on_position is not None:
            self._on_position(place)
        self._open = kind == "open"
        return self._open

    def _timed_out(self) -> RequestFailed:
        held = self._front.status()["paused"] or self._front._engine.controller.sleep.sleeping
        cure = (
            "The pipeline is paused or asleep." if held else "Wait longer, or raise max_sessions."
        )
        return RequestFailed("timeout", f"no slot came free within {self._timeout:g} s. {cure}")


def _do(engine: Engine, action: _Action, session: SessionHandle, now: float | None = None) -> None:
    action(engine.scheduler, session)
