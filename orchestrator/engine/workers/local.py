"""This machine, as the host of workers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from orchestrator.config.graph import Pipeline
from orchestrator.engine.workers.handles import ProcessHandle, ThreadHandle, WorkerHandle
from orchestrator.engine.workers.process import OnExit, ProcessGroup, WorkerProcess
from orchestrator.engine.workers.replicas import Replica, assignment, host_name
from orchestrator.transport.channel import Channel
from orchestrator.wire import messages as m


class LocalHost:
    def __init__(
        self,
        pipeline: Pipeline,
        process_group: ProcessGroup,
        open_channel: Callable[[Replica], Channel],
        arena: m.ArenaSpec,
        post: Callable[[Any], object],
    ) -> None:
        self.name = host_name()
        self._pipeline = pipeline
        self._process_group = process_group
        self._open_channel = open_channel
        self._arena = arena
        self._post = post
        self._inline_turn = threading.Lock()

    def launch(self, replica: Replica, on_exit: OnExit) -> WorkerHandle:
        spec, place, worker_id = replica.spec, replica.place, replica.worker_id
        if place.inline:
            return ThreadHandle(worker_id, self._post, on_exit, self._inline_turn)
        channel = self._open_channel(replica)
        try:
            process = WorkerProcess(
                self._process_group,
                spec,
                place,
                worker_id,
                channel.settings,
                self._arena.fd,
                on_exit,
            )
        except OSError:
            channel.close()
            raise
        channel.launched()
        return ProcessHandle(channel, process)

    def assignment(self, replica: Replica) -> m.Assign:
        return assignment(replica.spec, replica.place, self._pipeline)

    def own_arguments(self) -> dict[str, Any]:
        return {}

    def arena(self) -> m.ArenaSpec:
        return self._arena

    def dismiss(self, reason: str, failed: bool, wrong: bool = False) -> None:
        pass
