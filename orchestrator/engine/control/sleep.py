"""Sleep and pause, which both drain the pipeline and hold new requests back.

A sleep then has every worker free its memory, which is woken in two parts, the *tags*. A sleep is
all or nothing: if it fails on one worker, the others are woken again. Waking is not: a worker that
fails to wake stays asleep, and the next `wake_up` calls only the workers that still are.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from orchestrator.engine.control.operations import Operation
from orchestrator.engine.control.reload import Reloader
from orchestrator.engine.control.replay_log import ReplayLog
from orchestrator.engine.control.rpc import RpcCall, RpcClient, RpcResult, failure, replies
from orchestrator.engine.status import WorkerReply
from orchestrator.engine.workers.replicas import Replica
from orchestrator.errors import OmniError

TAGS = frozenset({"weights", "kv_cache"})


class SleepManager:
    def __init__(self, rpc: RpcClient, logs: list[ReplayLog], reloader: Reloader) -> None:
        self.sleeping = False  # From the start of a sleep until every tag is awake.
        self.paused = False
        self.asleep: frozenset[str] = frozenset()  # The tags that are asleep.
        self.replaying = False  # The weights are waking from level 2.
        self._level = 0  # The deepest since the weights were last awake.
        self._scheduler = rpc.scheduler
        self._rpc = rpc
        self._operations = rpc.operations
        self._replicas = rpc.replica_set.replicas
        self._logs = logs
        self._reloader = reloader

    @property
    def weights_dropped(self) -> bool:
        return self._level == 2 and "weights" in self.asleep

    def sleep(self, level: int, abort: bool, *, deadline: float) -> Operation[list[WorkerReply]]:
        self.sleeping = True
        try:
            yield from self._drain(abort, deadline)
            yield from self._until_workers_idle(deadline)
            results = yield from self._rpc.broadcast(_sleep_call(level))
            was_awake = TAGS - self.asleep
            if error := failure("sleep", results):
                # Nobody knows how far a worker got before its `sleep` raised, so it is replaced.
                failed = [each.replica for each in results if each.error and each.same_worker]
                yield from self._reloader.replace(failed, "its sleep raised")
                yield from self._reloader.until_settled()
            self._level = max(level, self._level) if "weights" in self.asleep else level
            self.asleep = TAGS
            for result in (each for each in results if each.same_worker):
                result.replica.asleep = TAGS
            if error:
                yield from self._wake(was_awake)
                raise error
            return replies(results)
        finally:
            self._update_admission()

    def wake_up(self, tags: frozenset[str]) -> Operation[None]:
        try:
            if tags & self.asleep:
                yield from self._wake(tags)
        finally:
            self._update_admission()

    def pause(self, abort: bool, *, deadline: float) -> Operation[None]:
        try:
            yield from self._drain(abort, deadline)
            self.paused = True
        finally:
            self._update_admission()

    def resume(self) -> Operation[None]:
        self.paused = False
        self._update_admission()
        yield from ()

    def calls_for_new_worker(self, replica: Replica) -> Iterator[RpcCall]:
        """The calls that put a new worker as far to sleep as the others are."""
        if self.asleep:
            yield _sleep_call(self._level)
            if awake := TAGS - self.asleep:
                yield _wake_call(awake)
                yield from self._calls_after_waking(replica, awake)

    def _calls_after_waking(self, replica: Replica, tags: frozenset[str]) -> list[RpcCall]:
        """Level 2 has dropped what the logged calls did to the weights."""
        log = self._logs[replica.position]
        lost = "weights" in tags and self._level == 2 and log.has_sleep_hook
        return list(log.calls(replica.trial_config)) if lost else []

    def _drain(self, abort: bool, deadline: float) -> Operation[None]:
        scheduler = self._scheduler
        scheduler.set_paused(True)
        if abort:
            scheduler.abort_admitted()
        scheduler.set_draining(True)
        drained = yield from self._operations.until(lambda: not scheduler.admitted, deadline)
        scheduler.set_draining(False)
        if not drained:
            raise OmniError(
                f"the time ran out with requests still running ({scheduler.admitted}), "
                "and nothing has changed. Wait longer, or pass mode='abort'."
            )

    def _until_workers_idle(self, deadline: float) -> Operation[None]:
        """After a drain, a stage may still be computing a request that was aborted."""

        def busy() -> list[Replica]:
            return [each for each in self._replicas if each.worker and each.worker.task_count]

        self._scheduler.set_quiescing(True)
        idle = yield from self._operations.until(lambda: not busy(), deadline)
        self._scheduler.set_quiescing(False)
        if not idle:
            raise OmniError(
                f"the time ran out while {busy()[0].label} was still at a request that has been "
                "aborted, and nothing is asleep. Wait longer, or have it read request.cancelled."
            )

    def _wake(self, tags: frozenset[str]) -> Operation[None]:
        self.replaying = "weights" in tags and self.weights_dropped
        try:
            yield from self._wake_workers(tags | (TAGS - self.asleep))
        finally:
            self.replaying = False
        for log in self._logs if "weights" in tags else ():
            log.on_weights_woken(self.weights_dropped)
        self.asleep -= tags

    def _wake_workers(self, tags: frozenset[str]) -> Operation[None]:
        """Each round wakes the workers that need the same tags. One crash is retried."""
        retries = 1
        while True:
            yield from self._reloader.until_settled()
            asleep = [r for r in self._replicas if r.asleep & tags and not r.out_of_service]
            if not asleep:
                return
            waking = asleep[0].asleep & tags
            alike = [each for each in asleep if each.asleep & tags == waking]
            results = yield from self._rpc.call(_wake_call(waking), alike)
            for index, result in enumerate(results):
                results[index] = yield from self._finish_waking(result, waking)
            final = [each for each in results if each.hung or not (each.died and retries)]
            if error := failure("wake_up", final):
                raise error
            retries -= any(each.died for each in results)

    def _finish_waking(self, woken: RpcResult, tags: frozenset[str]) -> Operation[RpcResult]:
        """Replay the log on a worker whose `wake_up` has run. Returns the first failure, if any."""
        replica = woken.replica
        for rpc in self._calls_after_waking(replica, tags):
            if woken.error is not None or not woken.same_worker:
                break
            [result] = yield from self._rpc.call(rpc, [replica])
            if result.error:
                result.error = (
                    f"could not repeat a `replay` call: {rpc.method} {result.error}. "
                    "To wake without it, call forget_replay first"
                )
                if woken.same_worker:  # Its `wake_up` must not run twice in a row.
                    replica.asleep = TAGS
                    yield from self._rpc.call(_sleep_call(self._level), [replica])
                return result
        if woken.error is None and woken.same_worker:
            replica.asleep -= tags
        return woken

    def _update_admission(self) -> None:
        self.sleeping = bool(self.asleep)
        self._scheduler.set_paused(self.sleeping or self.paused)


def _sleep_call(level: int) -> RpcCall:
    return RpcCall.of("sleep", level, builtin=True)


def _wake_call(tags: Collection[str]) -> RpcCall:
    return RpcCall.of("wake_up", sorted(tags, reverse=True))  # "weights" comes first.
