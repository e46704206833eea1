"""The process that talks to Ray: it keeps an actor for each replica in a placement group.

Ray takes over signals and the exception hook of the process that it runs in, can't be interrupted
while it connects, and exits that process when its cluster goes. So it gets one of its own. This
one reads pickles from its parent, replies in lines of JSON, and frees all when the parent ends.
"""

from __future__ import annotations

import json
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from logging import ERROR
from queue import SimpleQueue
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.engine.cluster.ray import actor
from orchestrator.engine.cluster.ray.backend import NEW_CLUSTER, SHUTDOWN_TIMEOUT_S, RayJob
from orchestrator.wire.messages import PROTOCOL

_POLL_S = 0.2  # Ray's waits can't be woken, so they are this short.
_WARN_AFTER_S = 3.0  # Then the user is told what the start waits for.
_STOP_S = 8.0

Reply = Callable[[str, Any], None]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints there what its actors print.
    commands, stopping = SimpleQueue[Any](), threading.Event()
    threading.Thread(target=_read_commands, args=(commands, stopping), daemon=True).start()
    threading.Thread(target=_exit_with_parent, args=(os.getppid(), stopping), daemon=True).start()

    def reply(kind: str, value: Any) -> None:
        if not stopping.is_set():
            print(json.dumps([kind, value]), file=replies)

    if (options := commands.get()) is None:
        return
    is_new = options.address == NEW_CLUSTER
    keywords: dict[str, Any] = (
        {"num_cpus": options.cpus, "include_dashboard": False} if is_new else {}
    )
    try:
        ray.init(options.address, runtime_env=options.runtime_env, logging_level=ERROR, **keywords)
    except Exception as error:
        reply("error", str(error).strip().partition("\n")[0] or type(error).__name__)
        return
    try:
        gpus = int(ray.cluster_resources().get("GPU", 0))
        reply("connected", [ray.util.get_node_ip_address(), gpus])
        if (job := commands.get()) is not None:
            _run_job(job, is_new, reply, stopping)
    finally:
        ray.shutdown()  # This ends a cluster only if this process has started it.


def _read_commands(commands: SimpleQueue[Any], stopping: threading.Event) -> None:
    # Not sys.stdin, whose lock would stop the interpreter's exit.
    with open(os.dup(0), "rb") as parent:
        try:
            while (command := pickle.load(parent)) is not None:
                commands.put(command)
        except (EOFError, pickle.UnpicklingError):
            pass
    stopping.set()
    commands.put(None)


def _exit_with_parent(parent: int, stopping: threading.Event) -> None:
    """Exit soon after the parent, even if a child of its keeps the pipe open or Ray hangs."""
    while not stopping.wait(1) and os.getppid() == parent:
        pass
    stopping.set()
    threading.Event().wait(SHUTDOWN_TIMEOUT_S)
    os._exit(1)


def _run_job(job: RayJob, is_new: bool, reply: Reply, stopping: threading.Event) -> None:
    bundles = [each.bundle for each in job.resources]
    group = placement_group(bundles, strategy="PACK")
    actors = _ActorPool(job, group)
    try:
        began, warned = monotonic(), False
        while not group.wait(_POLL_S):
            waited = monotonic() - began
            if stopping.is_set():
                return
            if waited > job.placement_timeout or (is_new and waited > _WARN_AFTER_S):
                advice = "Add nodes, or lower the stages' threads, num_replicas or devices."
                reply("unplaced", f"Ray has no room for the workers: {_shortage(bundles)} {advice}")
                stopping.wait()
            elif waited > _WARN_AFTER_S and not warned:
                warned = True
                reply("warning", f"waiting for Ray to find room: {_shortage(bundles)}")
        actors.run(reply, stopping)
    finally:
        actors.stop()
        remove_placement_group(group)


class _ActorPool:
    def __init__(self, job: RayJob, group: Any) -> None:
        ray.cloudpickle.register_pickle_by_value(actor)
        self._class: Any = ray.remote(actor.OmniRunReplica)
        self._errand = job
        self._pickled = pickle.dumps(job)
        self._group = group
        self._running: dict[Any, tuple[int, Any]] = {}

    def run(self, reply: Reply, stopping: threading.Event) -> None:
        """Start the actors, and replace any that dies. Ray moves the bundles of a lost node."""
        for index in range(len(self._errand.resources)):
            self._start(index)
        while self._running and not stopping.is_set():
            for ended in ray.wait(list(self._running), timeout=_POLL_S)[0]:
                index, _ = self._running.pop(ended)
                try:
                    if (problem := ray.get(ended)) is not None:
                        reply("error", problem)
                except RayActorError:
                    if not stopping.wait(_POLL_S):
                        self._start(index)
                except RayError as error:
                    reply("error", f"Ray could not run a worker: {error}")
        stopping.wait()

    def stop(self) -> None:
        """Ask the actors to stop, so that each stage's `close` runs."""
        for _, handle in self._running.values():
            handle.stop.remote()
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=_STOP_S)

    def _start(self, index: int) -> None:
        resources = self._errand.resources[index]
        handle = self._class.options(
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            max_concurrency=2,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
        ).remote()
        self._running[handle.run.remote(PROTOCOL, self._pickled, index)] = index, handle


def _shortage(bundles: Sequence[dict[str, float]]) -> str:
    def words(amount: Callable[[str], float]) -> str:
        kinds = ("CPU", "GPU") if any("GPU" in each for each in bundles) else ("CPU",)
        return " and ".join(f"{amount(kind):g} {kind}" for kind in kinds)

    free, whole = ray.available_resources(), ray.cluster_resources()
    return (
        f"they need {words(lambda kind: sum(each.get(kind, 0) for each in bundles))}, up to "
        f"{words(lambda kind: max(each.get(kind, 0) for each in bundles))} of it on one node. "
        f"The cluster has {words(lambda kind: whole.get(kind, 0))}, with "
        f"{words(lambda kind: free.get(kind, 0))} free."
    )


if __name__ == "__main__":
    main()
