"""How a pipeline and each of its stages are doing, in the words of `/health`."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Any

from orchestrator.engine.workers.replicas import Replica
from orchestrator.server.models import Model

# From the best to the worst. A pipeline is as well as its worst stage.
_STATES = ("ready", "degraded", "paused", "sleeping", "loading", "missing", "dead")
SERVING = ("ready", "degraded")
_HELD_UP_S = 2.0


def worst(states: Sequence[str]) -> str:
    return max(states, key=_STATES.index)


def health_of(model: Model) -> dict[str, Any]:
    """Its state and each stage's, and nothing that a stranger should not see."""
    specs, loaded = model.options.pipeline.stages, model.loaded
    everyone = [] if model.engine is None else list(model.engine.replica_set.replicas)
    replicas = [[each for each in everyone if each.position == at] for at in range(len(specs))]
    states = _running(model, replicas) if loaded else list(map(_starting, replicas))
    stages = [
        {"stage_id": spec.stage_id, "name": spec.name, "status": state}
        for spec, state in zip(specs, states, strict=True)
    ]
    return {"status": worst(states if loaded else [*states, "loading"]), "stages": stages}


def _starting(replicas: list[Replica]) -> str:
    if any(each.phase in ("loaded", "serving") for each in replicas):
        return "ready"
    return "missing" if _is_missing(replicas) else "loading"


def _running(model: Model, replicas: list[list[Replica]]) -> list[str]:
    if (engine := model.engine) is None or engine.ended is not None:
        return ["dead"] * len(replicas)
    status = model.omni.status()
    given_up = set(filter(engine.scheduler.is_unavailable, range(len(replicas))))
    held = (
        "sleeping"
        if engine.controller.sleep.sleeping
        else "paused"
        if status["paused"]
        else "ready"
    )
    states = []
    for position, stage in enumerate(status["stages"]):
        state = "missing" if _is_missing(replicas[position]) else _of_workers(stage["workers"])
        if all(map(_is_held_up, replicas[position])):
            state = worst([state, "degraded"])
        states.append("dead" if position in given_up else worst([state, held]))
    return states


def _is_held_up(replica: Replica) -> bool:
    """Whether it has been in unwanted work, such as a request that timed out, for seconds."""
    since = worker.abandoned_since if (worker := replica.worker) else None
    return since is not None and monotonic() - since >= _HELD_UP_S


def _is_missing(replicas: list[Replica]) -> bool:
    """Whether others run this stage, and none of them is here."""
    return {each.host is None for each in replicas} == {True}


def _of_workers(workers: list[dict[str, Any]]) -> str:
    states = {worker["state"] for worker in workers}
    if states & {"ready", "stuck"}:  # A stuck worker is replaced when the next request comes.
        return "ready" if states == {"ready"} else "degraded"
    return "sleeping" if "sleeping" in states else "loading" if "starting" in states else "dead"
