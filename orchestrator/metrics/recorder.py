"""Takes in what the scheduler accounts for, on the loop's thread."""

from __future__ import annotations

from typing import NamedTuple

from orchestrator.config.graph import Pipeline
from orchestrator.scheduler.state import Event
from orchestrator.wire.messages import Usage


class Wishes(NamedTuple):
    """The files that the user has asked for, as absolute paths."""

    log_stats: str | None = None  # A folder.
    trace: str | None = None


class Recorder:
    def __init__(self, pipeline: Pipeline, wishes: Wishes = Wishes()) -> None:  # noqa: B008
        self.traced = False

    def take(self, usage: list[Usage], events: list[Event]) -> None:
        """Runs at each turn of the loop that has either. It empties `usage` when it sees fit."""
        usage.clear()

    def close(self) -> None:
        pass
