"""Reloader that were asked for: to reload a stage, or to be rid of a worker's unknown state."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from orchestrator.engine.control.replay_log import ReplayLog
from orchestrator.engine.control.rpc import Calls, Operation
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.loader import Loader, reorder
from orchestrator.engine.workers.replicas import LoadConfig, Replica, ReplicaSet
from orchestrator.engine.workers.supervisor import Supervisor
from orchestrator.errors import OmniError, StartupError
from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.wire.messages import RunningHook


class Reloader:
    def __init__(
        self,
        replica_set: ReplicaSet,
        scheduler: Scheduler,
        loader: Loader,
        supervisor: Supervisor,
        calls: Calls,
        replay_log: ReplayLog,
    ) -> None:
        self._replica_set = replica_set
        self._scheduler = scheduler
        self._loader = loader
        self._supervisor = supervisor
        self._calls = calls
        self._replay_log = replay_log
        self._stripped = WeakSet[LoadConfig]()  # The adapter at their `lora_path` has been removed.

    def strip(self, positions: Collection[int]) -> None:
        self._stripped.update(self._loader.configs[position] for position in positions)

    def is_stripped(self, replica: Replica) -> bool:
        return self._loader.order_of(replica) in self._stripped

    def replace(self, replicas: list[Replica], why: str) -> Operation[None]:
        """New workers have only what the replay_log holds, whatever a call did to these."""
        with self._draining():
            for replica in (each for each in replicas if not each.gone):
                log.warning("Replacing %s: %s", replica.label, why)
                yield from self._restart(replica, None)

    def reload(self, position: int, changes: dict[str, Any]) -> Operation[None]:
        spec, old = self._replica_set.pipeline.stages[position], self._loader.configs[position]
        if sessions := self._scheduler.snapshot().stages[position].sessions:
            raise OmniError(
                f"a reload would lose the open sessions ({sessions}). Close them first."
            )
        new = reorder(spec, old, changes)
        self._loader.renew_code(position)
        if old in self._stripped and "lora_path" not in changes:
            self._stripped.add(new)
        self._replay_log.begin_reload(position, new, new_model="model" in changes)
        with self._draining():
            cause = yield from self._roll(position, new)
            if cause is None:
                self._loader.configs[position] = new
                self._replay_log.end_reload(position, new)
            for replica in self._replica_set.of(position):
                if cause is not None and replica.order is new and not replica.gone:
                    yield from self._restart(replica, None)
                replica.order = None
        if cause is not None:
            headline, _, traceback = cause.partition("\n")
            message = f"{spec.label} was not reloaded, and serves as before: it {headline}"
            raise StartupError(message, spec.stage_id, traceback)

    def until_settled(self) -> Operation[None]:
        """Until no worker is on its way."""
        yield from self._calls.until(lambda: all(map(_is_settled, self._replica_set.replicas)))

    @contextmanager
    def _draining(self) -> Iterator[None]:
        self._scheduler.set_reloading(True)
        try:
            yield
        finally:
            self._scheduler.set_reloading(False)
            self._scheduler.set_draining(False)

    def _roll(self, position: int, new: LoadConfig) -> Operation[str | None]:
        """Restart the replicas one by one. Returns why one failed."""

        def is_stale(replica: Replica) -> bool:
            return replica.order is not new and replica.host is not None and not replica.departing

        while replica := next(filter(is_stale, self._replica_set.of(position)), None):
            if cause := (yield from self._restart(replica, new)):
                return cause
        return None

    def _restart(self, replica: Replica, order: LoadConfig | None) -> Operation[str | None]:
        def is_idle() -> bool:
            if (worker := replica.worker) is None:
                return True
            self._scheduler.drain_for_restart(worker.worker_id)
            # A process that hangs in a hook is killed as it leaves; a thread could never leave.
            in_thread_hook = isinstance(worker.running, RunningHook) and not worker.limits.killable
            return not (worker.task_count or worker.rpcs or in_thread_hook)

        calls = self._calls
        yield from calls.until(is_idle)
        if replica.stranded:
            return f"runs inline and {replica.cause}, so it can't be stopped"
        self._supervisor.retire(replica, calls.now)
        replica.order = order
        yield calls.now
        yield from calls.until(lambda: replica.order is not order or _is_settled(replica))
        cause = None if replica.order is order else replica.cause
        yield from calls.until(lambda: _is_settled(replica))
        return cause


def _is_settled(replica: Replica) -> bool:
    return replica.phase == "serving" or replica.gone
