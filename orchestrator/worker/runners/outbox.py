"""Gathers what a worker has to say into few frames, without ever holding a result back for long.

The computing thread flushes when it runs out of work, or has a frame's worth. It can't know that
its next call is slow, so a watchdog flushes for it; the watchdog sleeps while nothing happens.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter

from orchestrator.transport.channel import WorkerChannel
from orchestrator.wire.messages import (
    FilesUsed,
    FromWorker,
    Report,
    Running,
    RunningHook,
    SlotRelease,
)

_FRAME_MESSAGES = 256
_FRAME_S = 0.002
_TICK_S = 0.01


class Outbox:
    def __init__(self, channel: WorkerChannel, worker_id: int, timed: bool) -> None:
        self._channel = channel
        self._worker_id = worker_id
        self._timed = timed
        self._messages: list[FromWorker] = []
        self.put = self._messages.append
        self.put_together = self._messages.extend  # No report has only some of them.
        self.take_files_used: Callable[[], FilesUsed | None] = lambda: None
        self._lock = threading.Lock()
        self._working_since: float | None = None
        self._busy = 0.0
        self._calls = 0
        self.inside: Running = ()
        self._told_running: Running = ()
        self._must_tell = timed  # Whether the orchestrator must hear when `inside` changes.
        self._clock = 0
        self.signs = 0  # Of life.
        self._watching = False
        self._pokes = SimpleQueue[bool]()
        self._watchdog = threading.Thread(target=self._watch, name="omni-watchdog", daemon=True)
        self._watchdog.start()

    def enter(self, attempt_ids: tuple[int, ...], restart_clock: bool = True) -> None:
        """The stage's code is about to run for these attempts."""
        self._calls += 1
        self.inside = attempt_ids
        if not self._watching:
            self._poke()
        if not self._must_tell:
            return
        if self._timed:
            # Said beforehand, because code that holds the GIL silences the watchdog.
            self._clock += restart_clock
            if restart_clock or attempt_ids != self._told_running:
                self.flush()
        elif attempt_ids != self._told_running:
            self.inside = ()  # Only take back what was said: telling every entry would be slow.
            self.flush()
            self.inside = attempt_ids

    def enter_hook(self, hook: RunningHook) -> None:
        """The stage's code is about to run for no request. That is rare, so it is always told."""
        self._calls += 1
        self._clock += 1
        self.inside = hook
        self.flush()

    def leave(self) -> None:
        self.inside = ()

    def alive(self, message: FromWorker) -> None:
        """A sign of life from inside the stage's code, on any thread."""
        self._clock += 1
        self.signs += 1
        self.put(message)
        if self._timed:
            self.flush()
        elif not self._watching:
            self._poke()

    def release(self, slot: int) -> None:
        """Runs in a finalizer, so it takes no lock."""
        self.put(SlotRelease(slot))
        if self._working_since is None or not self._watching:
            self._poke()

    def room(self) -> tuple[int, float]:
        """After how many more messages, or at what time, a frame is due."""
        return _FRAME_MESSAGES - len(self._messages), (self._working_since or 0.0) + _FRAME_S

    def flush_if_due(self) -> None:
        since = self._working_since or 0.0
        if self._messages and (
            len(self._messages) >= _FRAME_MESSAGES or perf_counter() - since > _FRAME_S
        ):
            self.flush()

    def flush(self, slow: bool = False) -> None:
        with self._lock:
            messages = self._messages[:]
            del self._messages[: len(messages)]
            busy, self._busy = self._busy, 0.0
            if self._working_since is not None:
                now = perf_counter()
                busy += now - self._working_since
                self._working_since = now
            self._told_running = running = self.inside
            self._must_tell = self._timed or bool(running)
            files = self.take_files_used()
            self._channel.send(
                Report(self._worker_id, messages, busy, running, self._clock, slow, files)
            )

    def rest(self) -> None:
        """The computing thread is about to wait."""
        with self._lock:
            if self._working_since is not None:
                self._busy += perf_counter() - self._working_since
                self._working_since = None
        if self._messages or (self._must_tell and self._told_running != self.inside):
            self.flush()

    def resume(self) -> None:
        self._working_since = perf_counter()

    def close(self) -> None:
        self._pokes.put(False)
        self._watchdog.join()

    def _poke(self) -> None:
        self._watching = True
        self._pokes.put(True)

    def _watch(self) -> None:
        while self._pokes.get():
            seen = -1
            while self._pokes.empty() and seen != self._calls:
                seen = self._calls
                time.sleep(_TICK_S)
                slow = seen == self._calls and self._working_since is not None
                if slow or self._messages:
                    self.flush(slow)
            self._watching = False
            if self._messages:
                self.flush()
            if seen != self._calls and self._pokes.empty():
                self._poke()
