"""One line of progress for all of a model's files."""

from __future__ import annotations

import threading
from typing import Any

from tqdm import tqdm


class Progress:
    """Stands in for the hub client's bars, which it hides when standard error is a pipe."""

    def __init__(self, model: str, *, shown: bool) -> None:
        self._label = f"Fetching {model}"
        self._shown = shown
        self._bar: tqdm[Any] | None = None  # Opened at the first byte: a cached start is silent.
        self._done: dict[str, float] = {}
        self._sizes: dict[str, float] = {}
        self._lock = threading.Lock()

    def bar_class(self, file: str) -> Any:
        """The `tqdm_class` for the download of `file`."""
        report = self._report

        class Relay(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **{**kwargs, "disable": True})

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                report(file, self.n, self.total or 0)

        return Relay

    def _report(self, file: str, done: float, size: float) -> None:
        if not self._shown:
            return
        with self._lock:
            # The client may count the same bytes on two bars: as received, and as written.
            self._done[file] = max(done, self._done.get(file, 0))
            self._sizes[file] = max(size, done, self._sizes.get(file, 0))
            if self._bar is None:
                self._bar = tqdm(desc=self._label, unit="B", unit_scale=True, mininterval=0.5)
            self._bar.total = sum(self._sizes.values())
            self._bar.update(sum(self._done.values()) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
