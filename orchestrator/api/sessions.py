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
from orchestrator.scheduler import sessions, state

OnPosition = Callable[[int], object]
_Action = Callable[[state.SchedulerState, state.Session], None]


class SessionBase:
    def __init__(self, front: Front, timeout: float | None, on_position: OnPosition | None) -> None:
        check_timeout(timeout)
        self._front = front
        self._timeout = timeout
        self._on_position = on_position
        self._session: state.Session | None = None
        self._open = False

    def interrupt(self) -> None:
        """Abort the session's requests. What they have done to its state stays."""
        self._act(sessions.interrupt)

    def reset(self) -> None:
        """Abort the session's requests, and begin again with empty state in the same slots."""
        self._act(sessions.reset)

    def close(self) -> None:
        """Abort the session's requests, and give up its slots. Leaving `with` does this."""
        self._open = False
        if self._session is not None:
            self._release()

    def _target(self) -> tuple[Front, state.Session]:
        if not self._open or self._session is None:
            raise OmniError("the session is not open. Use it inside `with omni.session() as s:`.")
        return self._front, self._session

    def _act(self, action: _Action) -> None:
        engine = self._front._engine
        engine.act(partial(_do, engine, action, self._target()[1]))

    def _ask(self, tell: Callable[[str, int], object]) -> float | None:
        """Join the queue for slots, and return the deadline. `tell` runs on the engine's thread."""
        if self._session is not None:
            raise OmniError("a session is entered only once. Ask for a new one.")
        engine = self._front._engine
        self._front._check_awake()
        self._session = session = state.Session(tell, self._on_position is not None)
        self._release = weakref.finalize(
            self, engine.post, partial(_do, engine, sessions.close, session)
        )
        if not engine.act(partial(_do, engine, sessions.request_slots, session)):
            engine.check_open()
        return None if self._timeout is None else monotonic() + max(self._timeout, 0.05)

    def _hear(self, kind: str, place: int) -> bool:
        """Take in news, and say whether the session is now open."""
        assert self._session is not None
        if kind == "lost":
            self._front._engine.check_open()
            raise RequestFailed("session_lost", self._session.over or "")
        if kind == "place" and self._on_position is not None:
            self._on_position(place)
        self._open = kind == "open"
        return self._open

    def _timed_out(self) -> RequestFailed:
        held = self._front._engine.scheduler.board.holding
        cure = (
            "The pipeline is paused or asleep." if held else "Wait longer, or raise max_sessions."
        )
        return RequestFailed("timeout", f"no slot came free within {self._timeout:g} s. {cure}")


def _do(engine: Engine, action: _Action, session: state.Session, now: float | None = None) -> None:
    engine.scheduler.board.now = now or monotonic()
    action(engine.scheduler.board, session)
