"""The replicas of a pipeline, and the worker that each has at the moment."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from orchestrator.config.graph import ConnectorSpec, Pipeline, StageSpec
from orchestrator.config.resources.placement import WorkerPlace
from orchestrator.engine.workers import descriptors
from orchestrator.engine.workers.handles import WorkerHandle
from orchestrator.engine.workers.process import OnExit
from orchestrator.scheduler.interface import (
    WorkerView,
)
from orchestrator.wire import messages as m

_HOOKS = ("when", "custom_process_input_func", "prompt_expand_func", "cfg_kv_collect_func")

# A worker's life. "imported" and "fetched" wait for others; "replaying" catches up on calls.
Phase = Literal[
    "down", "importing", "imported", "fetching", "fetched", "loading", "loaded",
    "replaying", "serving", "stopping",
]  # fmt: skip


class Host(Protocol):
    """Where a replica's workers are launched: this machine, or one that has joined."""

    @property
    def name(self) -> str: ...

    def launch(self, replica: Replica, on_exit: OnExit) -> WorkerHandle: ...

    def assignment(self, replica: Replica) -> m.Assign: ...

    def own_arguments(self) -> dict[str, Any]:
        """The stage's `engine_args` as that host's pipeline file gives them."""

    def arena(self) -> m.ArenaSpec: ...

    def dismiss(self, reason: str, failed: bool, wrong: bool = False) -> None:
        """The replica has no more use for this host. `wrong`: the host's own files are at fault."""


@dataclass(eq=False)
class LoadConfig:
    """What a stage's workers are told to load."""

    load: m.Load
    engine_args: dict[str, Any]
    fetches: bool
    reloaded: frozenset[str] = frozenset()  # The arguments that win over a host's own.
    fetched: m.Payload | None = None  # The arguments after this machine's download.


@dataclass(eq=False)
class Replica:
    spec: StageSpec
    position: int
    place: WorkerPlace
    host: Host | None  # None while it waits for a worker to join.
    remote: bool = False
    phase: Phase = "down"
    order: LoadConfig | None = None  # Set while a reload tries another than the stage's.
    worker_id: int = 0
    handle: WorkerHandle | None = None  # From the launch until its end has been seen.
    pid: int | None = None  # The latest worker's; and in a group, the other ranks'.
    followers: tuple[int, ...] = ()
    host_name: str = ""
    clock: float = 0.0
    memory: list[dict[str, int | None]] = field(default_factory=list)  # As its host last said.
    arguments: m.Payload | None = None
    batch: int = 1
    worker: WorkerView | None = None  # From priming until it leaves.
    asleep: frozenset[str] = frozenset()
    due: float = inf  # When starting or leaving, its time limit; when down, its restart.
    time_left: float = inf  # Of that limit, while it waits or downloads.
    ready_since: float = 0.0
    loading_since: float = 0.0
    load_s: float = 0.0  # How long the latest worker's constructor and warm-up took.
    lost_at: float | None = None  # When its worker failed at work, until the next one serves.
    restarting_s: float = 0.0  # The sum of such times without a worker.
    cause: str = ""  # Of its last end.
    restarts: int = 0
    strikes: int = 0  # Failures in a row that no request explains.
    planned: bool = False  # Its worker was told to stop, so the next is no restart.
    departing: bool = False  # Its host wants to leave.
    given_up: bool = False
    stranded: bool = False  # Given up only until its hung thread, which can't be killed, returns.

    @property
    def absent(self) -> bool:
        """Whether no worker is on its way."""
        return self.given_up or self.host is None

    @property
    def gone(self) -> bool:
        """Whether calls can do without it."""
        return self.absent or self.departing

    @property
    def label(self) -> str:
        where = f" on {self.host_name}" if self.remote and self.host_name else ""
        return f"{self.spec.label}, worker {self.place.replica}{where}"

    def send(self, message: m.ToWorker) -> None:
        assert self.handle is not None
        self.handle.send([message], [])

    def status(self) -> list[dict[str, Any]]:
        """An entry for each rank."""
        if self.phase == "serving":
            stuck = (worker := self.worker) is not None and worker.stuck
            state = "stuck" if stuck else "sleeping" if self.asleep else "ready"
        else:
            waits = self.phase == "down" and (self.worker_id or self.given_up)
            state = "dead" if waits else "starting"
        shared = {"host": self.host_name or None, "state": state, "restarts": self.restarts}
        return [{"pid": pid, **shared} for pid in (self.pid, *self.followers)]


@dataclass(frozen=True)
class WorkerExited:
    worker_id: int
    cause: str


class ReplicaSet:
    """Launches workers. Their ends come back through `post`, on the loop."""

    def __init__(self, pipeline: Pipeline, post: Callable[[Any], object]) -> None:
        self.replicas: list[Replica] = []
        self.by_worker_id: dict[int, Replica] = {}
        self.unsettled = True  # Some replica is not simply serving.
        self.pipeline = pipeline
        self.folder = pipeline.folder and os.path.realpath(pipeline.folder)
        self._positions = {spec.stage_id: at for at, spec in enumerate(pipeline.stages)}
        self._stages = pipeline.stages
        self._post = post
        self._last_worker_id = 0

    def add(self, place: WorkerPlace, host: Host | None, remote: bool) -> Replica:
        position = self._positions[place.stage_id]
        replica = Replica(self._stages[position], position, place, host, remote)
        self.replicas.append(replica)
        return replica

    def seat(self, place: WorkerPlace, host: Host) -> Replica:
        """Give a host that has joined the place of one that has gone, or else a new one."""
        peers = self.of(self._positions[place.stage_id])
        vacant = (r for r in peers if r.host is None and r.handle is None and r.phase == "down")
        if (replica := next(vacant, None)) is None:
            number = 1 + max((each.place.replica for each in peers), default=-1)
            replica = self.add(replace(place, replica=number), None, remote=True)
        replica.place, replica.host = replace(place, replica=replica.place.replica), host
        replica.host_name, replica.strikes, replica.given_up = host.name, 0, False
        replica.due, self.unsettled = 0.0, True
        return replica

    def of(self, position: int) -> list[Replica]:
        return [each for each in self.replicas if each.position == position]

    def launch(self, replica: Replica) -> None:
        assert replica.host is not None
        self._last_worker_id = worker_id = replica.worker_id = self._last_worker_id + 1
        self.by_worker_id[worker_id] = replica
        replica.phase, replica.host_name = "importing", replica.host.name

        def on_exit(cause: str) -> None:
            if replica.place.followers and replica.host is not None:
                cause = f"lost rank 0 (pid {replica.pid}), which {cause}"
            self._post(WorkerExited(worker_id, cause))

        descriptors.make_room(1 + len(replica.place.followers))
        try:
            replica.handle = replica.host.launch(replica, on_exit)
            replica.pid = replica.handle.pid
        except OSError as error:
            on_exit(f"could not be started: {error}{descriptors.advice(error)}")

    def reap(self, worker_id: int) -> Replica:
        replica = self.by_worker_id.pop(worker_id)
        if replica.handle is not None:
            replica.handle.close()
        replica.handle = None
        return replica


def assignment(spec: StageSpec, place: WorkerPlace, pipeline: Pipeline) -> m.Assign:
    hooks = {name: ref for name in _HOOKS if (ref := getattr(spec, name)) is not None}
    followers = tuple(each.env for each in place.followers)
    return m.Assign(spec.stage_type, hooks, pipeline.folder, followers, store_specs(pipeline, spec))


def store_specs(pipeline: Pipeline, reader: StageSpec | None = None) -> dict[str, ConnectorSpec]:
    """The user's own connectors by stage id: all, or those that one stage writes or reads."""
    return {
        str(spec.stage_id): spec.connector
        for spec in pipeline.stages
        if spec.connector.kind == "own"
        and (reader is None or spec.stage_id in (reader.stage_id, *reader.engine_input_source))
    }


def host_name() -> str:
    return socket.gethostname()
