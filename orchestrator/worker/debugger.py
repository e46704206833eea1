"""What `breakpoint()` does in a stage's code.

A worker process has no terminal, so there it only says how to get one. In an inline stage it opens
pdb, for one thread at a time and with the progress bars hidden, and tells the engine to lift its
time limits. A debugger that the user has chosen, as with `PYTHONBREAKPOINT`, is used instead.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from orchestrator.worker.logs import log

prompt = threading.Lock()  # Held while pdb has the terminal. No progress bar is drawn then.
progress_bars = WeakSet[Any]()  # The tqdm bars to clear from the terminal before that.
_on_breakpoint = ContextVar[Callable[[], object] | None]("on_breakpoint", default=None)


def explain_in_worker() -> None:
    """Make `breakpoint()` log a warning in this process, once for each line, and go on."""
    seen = set[str]()

    def explain(*args: Any, **kwargs: Any) -> None:
        caller = sys._getframe(1)
        if (place := f"{caller.f_code.co_filename}:{caller.f_lineno}") not in seen:
            seen.add(place)
            log.warning(
                "breakpoint() at %s is skipped, as a worker process has no terminal. To stop "
                'there, run inline: --worker-backend inline, Omni(..., worker_backend="inline"), '
                "or runtime.process: false for this stage.",
                place,
            )

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = explain


def enable_inline(on_breakpoint: Callable[[], object]) -> None:
    """Handle the breakpoints of this thread, and of the asyncio tasks that it starts."""
    _on_breakpoint.set(on_breakpoint)
    if not isinstance(sys.breakpointhook, _InlineHook):
        sys.breakpointhook = _InlineHook(sys.breakpointhook)


class _InlineHook:
    def __init__(self, previous: Callable[..., Any]) -> None:
        self._previous = previous

    @property
    def __call__(self) -> Callable[..., Any]:
        """Gives the hook to call. Were it called from a method, it would stop in that method."""
        chosen = os.environ.get("PYTHONBREAKPOINT")
        if (on_breakpoint := _on_breakpoint.get()) is None or chosen == "0":
            return self._previous
        import pdb

        on_breakpoint()
        # pytest and Jupyter replace `set_trace`, to reach the user past their captured streams.
        is_plain = self._previous is sys.__breakpointhook__ and pdb.set_trace.__module__ == "pdb"
        return _set_trace if is_plain and not chosen else self._previous


def _set_trace(*, header: str | None = None) -> None:
    import pdb

    class StagePdb(pdb.Pdb):
        def interaction(self, *args: Any, **kwargs: Any) -> None:
            with prompt:
                for bar in list(progress_bars):
                    bar.clear()
                super().interaction(*args, **kwargs)

    if header is not None:
        print(header)
    StagePdb(nosigint=True).set_trace(sys._getframe(1))
