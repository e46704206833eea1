"""Takes in what the scheduler accounts for, on the loop's thread."""

from __future__ import annotations

from orchestrator.config.graph import Pipeline
from orchestrator.scheduler.state import Event
from orchestrator.wire.messages import Usage


class Recorder:
    def __init__(self, pipeline: Pipeline) -> None:
        self.traced = False

    def take(self, usage: list[Usage], events: list[Event]) -> None:
        """Runs at each turn of the loop that has either. It empties `usage` when it sees fit."""
        usage.clear()

    def close(self) -> None:
        pass
