"""The progress bar. It is a module of its own because tqdm is slow to import."""

from __future__ import annotations

import threading
from typing import Any

from tqdm import tqdm

from orchestrator.worker import debugger


class ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar,
    _lock: Any = threading.RLock()  # and so would its lock between processes.
    _failed = 0

    def display(self, *args: Any, **kwargs: Any) -> Any:
        debugger.progress_bars.add(self)
        return not debugger.prompt.locked() and super().display(*args, **kwargs)

    def count(self, failed: bool) -> None:
        if failed:
            self._failed += 1
            self.set_postfix(failed=self._failed, refresh=False)
        self.update()
