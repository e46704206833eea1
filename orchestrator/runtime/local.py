"""This machine, as the host of workers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from orchestrator.config.graph import Pipeline
from orchestrator.runtime.hub import Hub
from orchestrator.runtime.launchers import Handle, OnExit, ProcessHandle, ThreadHandle
from orchestrator.runtime.replicas import Replica, assignment, host_name
from orchestrator.wire import messages as m


class LocalHost:
    def __init__(
        self, pipeline: Pipeline, hub: Hub, arena: m.ArenaSpec, post: Callable[[Any], object]
    ) -> None:
        self.name = host_name()
        self._pipeline = pipeline
        self._hub = hub
        self._arena = arena
        self._post = post
        self._inline_turn = threading.Lock()

    def launch(self, replica: Replica, on_exit: OnExit) -> Handle:
        if replica.place.inline:
            return ThreadHandle(replica.epoch, self._post, on_exit, self._inline_turn)
        return ProcessHandle(
            self._hub, replica.spec, replica.place, replica.epoch, self._arena.fd, on_exit
        )

    def assignment(self, replica: Replica) -> m.Assign:
        return assignment(replica.spec, replica.place, self._pipeline)

    def own_arguments(self) -> dict[str, Any]:
        return {}

    def arena(self) -> m.ArenaSpec:
        return self._arena

    def dismiss(self, reason: str, failed: bool) -> None:
        pass
