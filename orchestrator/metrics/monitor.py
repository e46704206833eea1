"""Puts together what `metrics()` returns, from the recorder, the scheduler and the sampler."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.config.resources.placement import Placement, usable_cores
from orchestrator.metrics.advice import SpareResources, StageLoad, find_bottleneck
from orchestrator.metrics.memory.capacity import host_pools
from orchestrator.metrics.memory.plan import ProcessNeed, needs
from orchestrator.metrics.sampler import Sampler, Track
from orchestrator.scheduler.snapshot import StageCounts

if TYPE_CHECKING:
    from orchestrator.engine.loop import Engine
    from orchestrator.engine.workers.replicas import Replica


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pipeline = engine.startup.pipeline
        self._sampler = Sampler(engine.replica_set.replicas, engine.scheduler)

    def snapshot(self, hurry: bool = False) -> dict[str, Any]:
        """With `hurry`, memory is read now, whatever that costs."""
        self._sampler.refresh(hurry)
        figures = self._engine.call(self._counts)
        figures["memory"] = list(self._memory())
        stages, active_s = figures["stages"], max(figures["active_s"], 1e-9)
        facts = [self._facts(position, each, active_s) for position, each in enumerate(stages)]
        figures["bottleneck"] = find_bottleneck(self._pipeline, facts, self._spare(active_s))
        return figures

    def take_last_look(self) -> None:
        self._sampler.refresh()
        self._sampler.close()

    # On the loop.

    def _counts(self) -> dict[str, Any]:
        engine = self._engine
        counts, status = engine.scheduler.snapshot(), engine.status()
        requests, totals = engine.recorder.describe()
        active_s = counts.active_s
        stages = enumerate(zip(counts.stages, totals, strict=True))
        return {
            "active_s": round(active_s, 6),
            "shared_bytes": status["shared_bytes"],
            "requests": {"in_flight": counts.in_flight, "waiting": counts.waiting, **requests},
            "stages": [self._stage(at, node, active_s) | own for at, (node, own) in stages],
        }

    def _stage(self, position: int, node: StageCounts, active_s: float) -> dict[str, Any]:
        replicas = self._engine.replica_set.of(position)
        present = max(1, sum(1 for each in replicas if each.worker_id))
        busy_s = node.busy_s
        return {
            "stage_id": self._pipeline.stages[position].stage_id,
            "name": self._pipeline.stages[position].name,
            "replicas": len(replicas),
            "completed": node.completed,
            "failed": node.failed,
            "busy_s": busy_s,
            "failed_s": node.failed_s,
            "restarting_s": sum(each.restarting_s for each in replicas),
            "restarts": sum(each.restarts for each in replicas),
            "queued": node.queued,
            "running": node.running,
            "shared_bytes": node.shared_bytes,
            "utilization": round(min(1, busy_s / present / active_s), 4) if active_s else 0.0,
        }

    # On the caller's thread.

    @cached_property
    def _needs(self) -> dict[tuple[int, int, int], ProcessNeed]:
        """Planned anew, as the first run of a model has downloaded it since."""
        here = [each.place for each in self._engine.replica_set.replicas if not each.remote]
        planned = needs(self._pipeline, Placement(workers=tuple(here)))
        return {(each.stage.stage_id, each.replica, each.rank): each for each in planned}

    def _memory(self) -> Iterator[dict[str, Any]]:
        own = {"stage_id": None, "name": "orchestrator", "replica": 0, "rank": 0, "host": None}
        yield own | _sizes(self._sampler.own, None, None)
        for replica in sorted(self._engine.replica_set.replicas, key=lambda each: each.position):
            spec, number = replica.spec, replica.place.replica
            for rank, track in enumerate(self._sampler.tracks(replica)):
                planned = spec.runtime.memory, spec.runtime.device_memory
                if (need := self._needs.get((spec.stage_id, number, rank))) is not None:
                    planned = need.host and need.host.size, need.device and need.device.size
                who = {"stage_id": spec.stage_id, "name": spec.name, "replica": number}
                where = {"rank": rank, "host": replica.host_name or None}
                yield who | where | _sizes(track, *planned)

    def _facts(self, position: int, figures: dict[str, Any], active_s: float) -> StageLoad:
        spec, replicas = self._pipeline.stages[position], self._engine.replica_set.of(position)
        ranks, tracks = self._sampler.tracks(replicas[0]), self._tracks(replicas)
        spent_ms = sum(figures[key]["sum"] for key in ("wait_ms", "compute_ms", "transfer_ms"))
        resident = sum(each.peaks["pss"] or each.peaks["rss"] or 0 for each in ranks)
        return StageLoad(
            spec=spec,
            traits=self._engine.startup.loader.traits[spec.stage_id],
            figures=figures,
            present=spent_ms / 1000 / active_s,
            busy_s=figures["busy_s"],
            restarting=figures["restarting_s"] / len(replicas) / active_s,
            failed_share=figures["failed_s"] / max(figures["compute_ms"]["sum"] / 1000, 1e-9),
            batch_limit=max(each.max_batch_size for each in replicas),
            threads=replicas[0].place.threads,
            cores=sum(each.cpu_s for each in tracks) / max(figures["busy_s"], 1e-9),
            size=max(resident, (spec.runtime.memory or 0) * len(ranks)),
            on_device=any(each.peaks["device"] for each in tracks)
            or self._planned_on_gpu(position),
            remote=replicas[0].remote,
        )

    def _planned_on_gpu(self, position: int) -> bool:
        need = self._needs.get((self._pipeline.stages[position].stage_id, 0, 0))
        return need is not None and need.device is not None and bool(need.gpus)

    def _tracks(self, replicas: list[Replica]) -> list[Track]:
        every = (track for replica in replicas for track in self._sampler.tracks(replica))
        return list({id(track): track for track in every}.values())

    def _spare(self, active_s: float) -> SpareResources:
        workers = self._tracks(list(self._engine.replica_set.replicas))
        own = self._sampler.own
        used = sum(each.cpu_s for each in workers if each is not own) / active_s
        # The caller's own work between its calls is in there too.
        used += min(own.cpu_s / active_s, 1.0)
        pools = host_pools()
        reserved = sum(each.host.size for each in self._needs.values() if each.host is not None)
        memory = min(min(pool.free, pool.total - reserved) for pool in pools)
        cores = usable_cores()
        return SpareResources(max(0.0, cores - used), max(0, memory), cores)


def _sizes(track: Track, planned: int | None, on_device: int | None) -> dict[str, Any]:
    peaks = {f"peak_{kind}_bytes": size for kind, size in track.peaks.items()}
    return {"pid": track.pid, "planned_bytes": planned, "planned_device_bytes": on_device, **peaks}
