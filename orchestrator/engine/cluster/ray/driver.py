"""The process that talks to Ray: it reserves the replicas' places, and keeps an actor in each.

Ray takes over signals and the exception hook of the process that it runs in, can't be interrupted
while it connects, and exits that process when its cluster goes. So it gets one of its own. This
one reads pickles from its parent, answers in lines of JSON, and releases all when the parent ends.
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

from orchestrator.engine.cluster.ray import actor as ray_actor
from orchestrator.engine.cluster.ray.cluster import OWN, PARTING_S, Errand
from orchestrator.wire.messages import PROTOCOL

_GLANCE_S = 0.2  # Ray's waits can't be woken, so they are this short.
_QUIET_S = 3.0  # Then the user is told what the start waits for.
_STOP_S = 8.0

Tell = Callable[[str, Any], None]


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints there what its actors print.
    orders, over = SimpleQueue[Any](), threading.Event()
    threading.Thread(target=_listen, args=(orders, over), daemon=True).start()
    threading.Thread(target=_outlive_no_parent, args=(os.getppid(), over), daemon=True).start()

    def tell(kind: str, what: Any) -> None:
        if not over.is_set():
            print(json.dumps([kind, what]), file=answers)

    if (greeting := orders.get()) is None:
        return
    own = greeting.address == OWN
    keywords: dict[str, Any] = (
        {"num_cpus": greeting.cpus, "include_dashboard": False} if own else {}
    )
    try:
        ray.init(
            greeting.address, runtime_env=greeting.runtime_env, logging_level=ERROR, **keywords
        )
    except Exception as error:
        tell("error", str(error).strip().partition("\n")[0] or type(error).__name__)
        return
    try:
        gpus = int(ray.cluster_resources().get("GPU", 0))
        tell("connected", [ray.util.get_node_ip_address(), gpus])
        if (errand := orders.get()) is not None:
            _work(errand, own, tell, over)
    finally:
        ray.shutdown()  # This ends a cluster only if this process has started it.


def _listen(orders: SimpleQueue[Any], over: threading.Event) -> None:
    # Not sys.stdin, whose lock would stop the interpreter's exit.
    with open(os.dup(0), "rb") as parent:
        try:
            while (order := pickle.load(parent)) is not None:
                orders.put(order)
        except (EOFError, pickle.UnpicklingError):
            pass
    over.set()
    orders.put(None)


def _outlive_no_parent(parent: int, over: threading.Event) -> None:
    """A child that the parent has forked may keep the pipe open; and Ray may hang."""
    while not over.wait(1) and os.getppid() == parent:
        pass
    over.set()
    threading.Event().wait(PARTING_S)
    os._exit(1)


def _work(errand: Errand, own: bool, tell: Tell, over: threading.Event) -> None:
    bundles = [need.bundle for need in errand.needs]
    group = placement_group(bundles, strategy="PACK")
    crew = _Crew(errand, group)
    try:
        began, warned = monotonic(), False
        while not group.wait(_GLANCE_S):
            waited = monotonic() - began
            if over.is_set():
                return
            if waited > errand.patience or (own and waited > _QUIET_S):
                cure = "Add nodes, or lower the stages' threads, num_replicas or devices."
                tell("unplaced", f"Ray has no room for the workers: {_shortage(bundles)} {cure}")
                over.wait()
            elif waited > _QUIET_S and not warned:
                warned = True
                tell("warning", f"waiting for Ray to find room: {_shortage(bundles)}")
        crew.keep(tell, over)
    finally:
        crew.stop()
        remove_placement_group(group)


class _Crew:
    def __init__(self, errand: Errand, group: Any) -> None:
        ray.cloudpickle.register_pickle_by_value(ray_actor)
        self._class: Any = ray.remote(ray_actor.OmniRunReplica)
        self._errand = errand
        self._pickled = pickle.dumps(errand)
        self._group = group
        self._running: dict[Any, tuple[int, Any]] = {}

    def keep(self, tell: Tell, over: threading.Event) -> None:
        """Ray finds a lost node's bundles another, and a new actor waits for that."""
        for index in range(len(self._errand.needs)):
            self._start(index)
        while self._running and not over.is_set():
            for ended in ray.wait(list(self._running), timeout=_GLANCE_S)[0]:
                index, _ = self._running.pop(ended)
                try:
                    if (wrong := ray.get(ended)) is not None:
                        tell("error", wrong)
                except RayActorError:
                    if not over.wait(_GLANCE_S):
                        self._start(index)
                except RayError as error:
                    tell("error", f"Ray could not run a worker: {error}")
        over.wait()

    def stop(self) -> None:
        """Lets each stage close."""
        for _, actor in self._running.values():
            actor.stop.remote()
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=_STOP_S)

    def _start(self, index: int) -> None:
        need = self._errand.needs[index]
        actor = self._class.options(
            num_cpus=need.cpus,
            num_gpus=need.gpus,
            max_concurrency=2,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
        ).remote()
        self._running[actor.run.remote(PROTOCOL, self._pickled, index)] = index, actor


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
