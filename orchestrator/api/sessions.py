"""What the blocking and the asyncio session have in common. Each adds its own way of waiting."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import monotonic

from orchestrator.api.call import RequestSource, check_timeout
from orchestrator.engine import commands
from orchestrator.errors import OmniError, RequestFailed
from orchestrator.scheduler.interface import SessionHandle

OnPosition = Callable[[int], object]


class SessionBase(RequestSource):
    def __init__(
        self, omni: RequestSource, timeout: float | None, on_position: OnPosition | None
    ) -> None:
        check_timeout(timeout)
        super().__init__(omni._engine)
        self._omni = omni  # Dropping the `Omni` would stop the engine.
        self._timeout = timeout
        self._on_position = on_position
        self._session: SessionHandle | None = None
        self._open = False

    def interrupt(self) -> None:
        """Abort the session's requests. What they have done to its state stays."""
        self._engine.call(commands.interrupt_session(self._open_session()))

    def reset(self) -> None:
        """Abort the session's requests, and begin again with empty state in the same slots."""
        self._engine.call(commands.reset_session(self._open_session()))

    def close(self) -> None:
        """Abort the session's requests, and give up its slots. Leaving `with` does this."""
        self._open = False
        if self._session is not None:
            self._release()

    def _open_session(self) -> SessionHandle:
        if not self._open or self._session is None:
            raise OmniError("the session is not open. Use it inside `with omni.session() as s:`.")
        return self._session

    def _request_slots(self, on_event: Callable[[str, int, str], object]) -> float | None:
        """Join the queue for slots, and return the deadline for getting them.

        The engine's thread calls `on_event`, which must hand its arguments over to `_on_event`.
        """
        if self._session is not None:
            raise OmniError("a session is entered only once. Ask for a new one.")
        engine = self._engine
        engine.check_awake()
        self._session = session = SessionHandle(on_event, self._on_position is not None)
        self._release = weakref.finalize(self, engine.post, commands.close_session(session))
        engine.call(commands.open_session(session))
        engine.check_open()
        return None if self._timeout is None else monotonic() + max(self._timeout, 0.05)

    def _on_event(self, kind: str, place: int, reason: str) -> None:
        """The session has moved to a `place` in the queue, is `open`, or is `lost`."""
        if kind == "lost":
            self._engine.check_open()
            raise RequestFailed("session_lost", reason)
        if kind == "place" and self._on_position is not None:
            self._on_position(place)
        self._open = kind == "open"

    def _timed_out(self) -> RequestFailed:
        advice = "Wait longer, or raise max_sessions."
        if self._engine.status().scheduler.paused:
            advice = "The pipeline is paused or asleep."
        return RequestFailed("timeout", f"no slot came free within {self._timeout:g} s. {advice}")
