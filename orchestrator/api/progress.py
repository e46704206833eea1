"""The progress bar of `generate`."""

from __future__ import annotations

import threading
from collections.abc import Generator
from typing import Any

from tqdm import tqdm

from orchestrator.api.outputs import OmniRequestOutput

_Step = tuple[OmniRequestOutput | None, int | None]


class _Bar(tqdm):  # type: ignore[type-arg]
    """Without tqdm's monitor thread and its lock between processes, which outlive a bar."""

    monitor_interval = 0
    _lock: Any = threading.RLock()


def with_bar(
    steps: Generator[_Step, None, None], total: int | None
) -> Generator[_Step, None, None]:
    failed = 0
    try:
        with _Bar(total=total, unit="prompt", dynamic_ncols=True, miniters=1) as bar:
            for step in steps:
                output, ended = step
                if output is not None and output.error is not None:
                    failed += 1
                    bar.set_postfix(failed=failed, refresh=False)
                if ended is not None:
                    bar.update()
                yield step
    finally:
        steps.close()
