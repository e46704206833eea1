"""Puts the control operations together, and brings each new worker up to date with them."""

from __future__ import annotations

from collections.abc import Hashable

from orchestrator.engine.control.collective import CollectiveRpc
from orchestrator.engine.control.lora import STATIC_LORA_ID, LoraManager
from orchestrator.engine.control.operations import Operation, OperationRunner
from orchestrator.engine.control.reload import Reloader
from orchestrator.engine.control.replay_log import ReplayLog
from orchestrator.engine.control.rpc import RpcCall, RpcClient
from orchestrator.engine.control.sleep import SleepManager
from orchestrator.engine.workers.replicas import Replica
from orchestrator.engine.workers.supervisor import Supervisor
from orchestrator.scheduler.scheduler import Scheduler


class Controller:
    def __init__(self, scheduler: Scheduler, supervisor: Supervisor) -> None:
        loader, replica_set = supervisor.loader, supervisor.replica_set
        self._supervisor = supervisor
        self._logs = logs = [
            ReplayLog(loader.traits[s.stage_id].sleeps) for s in replica_set.stages
        ]
        self.operations = OperationRunner()
        self.rpc = RpcClient(scheduler, replica_set, self.operations)
        self.reloader = Reloader(self.rpc, logs, supervisor)
        self.sleep = SleepManager(self.rpc, logs, self.reloader)
        self.collective = CollectiveRpc(self.rpc, logs, self.sleep)
        self.lora = LoraManager(self.rpc, logs, self.reloader, loader.configs)
        supervisor.on_loaded = lambda replica: self.operations.start(self._catch_up(replica))
        supervisor.describe_drift = lambda position: logs[position].describe_drift()
        loader.on_written = lambda position, files: logs[position].note_written(files)

    def forget_replay(self, key: Hashable) -> Operation[bool]:
        """Stop replaying the calls under a key. False if no stage had any."""
        yield from ()
        return sum(log.forget(key) for log in self._logs) > 0

    def close(self, reason: str) -> None:
        """Fail the operations under way, and release the shared memory that logged calls hold."""
        self.operations.fail_all(reason)
        self.rpc.close()
        for log in self._logs:
            log.clear()

    def _catch_up(self, replica: Replica) -> Operation[None]:
        """Replay the stage's log on a worker that has just loaded, and then let it serve."""
        if (worker := replica.worker) is None:
            return
        log, trial_config = self._logs[replica.position], replica.trial_config
        calls = [*log.lora_calls(), *log.calls(trial_config)]
        calls += self.sleep.calls_for_new_worker(replica)
        if self._supervisor.loader.config_of(replica).static_lora_removed:
            calls.insert(0, RpcCall.of("remove_lora", STATIC_LORA_ID))
        # A reload replaces every worker of the stage, so they agree whatever the files hold.
        problem = None if trial_config else log.stale_file(self.sleep.weights_dropped)
        for call in calls:
            if problem is None and replica.worker is worker:
                [result] = yield from self.rpc.call(call, [replica], phase="replaying")
                problem = result.error and f"{call.method} {result.error}"
        if replica.worker is worker and problem:
            self._supervisor.fail(replica, f"could not catch up: {problem}", self.operations.now)
        elif replica.worker is worker:
            replica.asleep = self.sleep.asleep
            self._supervisor.start_serving(replica, self.operations.now)
