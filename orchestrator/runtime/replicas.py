"""The replicas of a pipeline, and the worker that each has at the moment."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, Literal

from orchestrator.config.graph import Pipeline, StageSpec
from orchestrator.config.placement import Placement, WorkerPlace
from orchestrator.runtime.hub import Hub
from orchestrator.runtime.launchers import Handle, ProcessHandle, ThreadHandle
from orchestrator.scheduler.state import Worker
from orchestrator.wire import messages as m

_HOOKS = ("when", "custom_process_input_func", "prompt_expand_func", "cfg_kv_collect_func")


@dataclass(eq=False)
class Replica:
    spec: StageSpec
    position: int
    place: WorkerPlace
    state: Literal["starting", "ready", "dead"] = "dead"
    epoch: int = 0
    handle: Handle | None = None  # From the launch until its end has been seen.
    pid: int | None = None  # The latest worker's.
    loaded: bool = False  # Its stage is constructed, and has a `close` to run.
    worker: Worker | None = None  # While it is ready.
    due: float = inf  # When starting, its time limit; when dead, its restart.
    ready_since: float = 0.0
    restarts: int = 0
    strikes: int = 0  # Failures in a row that no request explains.
    given_up: bool = False

    def send(self, message: m.ToWorker) -> None:
        assert self.handle is not None
        self.handle.send([message], [])


class Fleet:
    """Launches workers. What they say and their ends come back through `post`, on the loop."""

    def __init__(
        self,
        pipeline: Pipeline,
        placement: Placement,
        hub: Hub,
        arena: m.ArenaSpec,
        post: Callable[[Any], object],
    ) -> None:
        positions = {spec.stage_id: position for position, spec in enumerate(pipeline.stages)}
        self.replicas = [
            Replica(pipeline.stages[positions[place.stage_id]], positions[place.stage_id], place)
            for place in placement.workers
        ]
        self.by_epoch: dict[int, Replica] = {}
        self.arena = arena
        self._folder = pipeline.folder
        self._hub = hub
        self._post = post
        self._epoch = 0
        self._inline_turn = threading.Lock()

    def launch(self, replica: Replica) -> None:
        self._epoch = epoch = replica.epoch = self._epoch + 1
        self.by_epoch[epoch] = replica
        replica.state, replica.loaded = "starting", False

        def on_exit(cause: str) -> None:
            self._post(Exited(epoch, cause))

        try:
            replica.handle = (
                ThreadHandle(epoch, self._post, on_exit, self._inline_turn)
                if replica.place.inline
                else ProcessHandle(
                    self._hub, replica.spec, replica.place, epoch, self.arena.fd, on_exit
                )
            )
            replica.pid = replica.handle.pid
        except OSError as error:
            on_exit(f"could not be started: {error}")

    def reap(self, epoch: int) -> Replica:
        replica = self.by_epoch.pop(epoch)
        if replica.handle is not None:
            replica.handle.close()
        replica.handle = None
        return replica

    def greet(self, replica: Replica, hello: m.Hello) -> m.StartFailed | None:
        """Answer a new worker with its assignment, or say why it can't join."""
        if hello.protocol != m.PROTOCOL:
            versions = f"protocol {hello.protocol}, and the orchestrator {m.PROTOCOL}"
            return m.StartFailed("stage", f"its worker speaks {versions}: restart the program")
        spec = replica.spec
        hooks = {name: ref for name in _HOOKS if (ref := getattr(spec, name)) is not None}
        replica.send(m.Assign(spec.stage_type, hooks, self._folder))
        return None


@dataclass(frozen=True)
class Exited:
    epoch: int
    cause: str
