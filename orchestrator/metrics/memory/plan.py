"""The memory that a pipeline will need, checked before anything loads.

Each worker process makes a claim on the host's memory, on its GPUs, or on both. A claim is certain
if it is a reservation from the pipeline file, or the least that a built-in stage's weights can
take; otherwise it is a guess. A pipeline is refused only if the certain claims exceed a pool's
total size. Guesses, and memory that other programs are using, only cause a warning.
"""

from __future__ import annotations

import logging
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from orchestrator.config.catalog import read_catalog
from orchestrator.config.graph import Pipeline, StageSpec
from orchestrator.config.resources.placement import Placement, WorkerPlace
from orchestrator.errors import ConfigError
from orchestrator.metrics.memory import nvml
from orchestrator.metrics.memory.capacity import MemoryPool, gpu_pools, host_pools
from orchestrator.metrics.memory.weights import Estimate, estimate

StageArguments = Mapping[int, Mapping[str, Any]]  # Each stage's `engine_args`, by stage id.
log = logging.getLogger("omni_run")


class Claim(NamedTuple):
    size: int
    how: str  # Where the figure comes from, as shown to the user.
    weights: Estimate | None = None  # None for a reservation.


class ProcessNeed(NamedTuple):
    """The memory that one worker process needs."""

    stage: StageSpec
    replica: int
    rank: int
    host: Claim | None
    device: Claim | None  # On each of the `gpus`.
    gpus: list[MemoryPool]


class PoolBudget(msgspec.Struct):
    """All claims on one memory pool, and how many processes make each."""

    pool: MemoryPool
    key: str  # The `runtime` key that reserves memory in this pool.
    stages: dict[int, StageSpec] = {}
    claims: Counter[tuple[int, Claim]] = msgspec.field(default_factory=Counter)

    def add(self, stage: StageSpec, claim: Claim) -> None:
        self.stages[stage.stage_id] = stage
        self.claims[stage.stage_id, claim] += 1

    def total(self, guesses: bool) -> int:
        return sum(size for _, size, _ in self.terms(guesses))

    def terms(self, guesses: bool) -> Iterator[tuple[StageSpec, int, str]]:
        """For each claim: its stage, its total bytes, and the arithmetic in words."""
        seen = set()
        for (stage_id, (size, how, weights)), count in self.claims.items():
            if weights is not None and not weights.sure and not guesses:
                continue
            total, sum_text = count * size, f"{count} x {show(size)} ({how})"
            if weights is not None and weights.mapped:
                shared = weights.mapped * (count - (weights.key not in seen))
                seen.add(weights.key)
                total -= shared
                sum_text += f" - {show(shared)} (a file that they share)" if shared else ""
            yield self.stages[stage_id], total, sum_text

    def refusal(self) -> str | None:
        total, pool = self.total(guesses=False), self.pool
        if total <= pool.total:
            return None
        terms = list(self.terms(guesses=False))
        lines = [f"  {stage.label}: {text} = {show(size)}" for stage, size, text in terms]
        excess = f"{show(total)} - {show(pool.total)} = {show(total - pool.total)} too much"
        return "\n".join([
            f"The pipeline needs {show(total)} of memory, and {pool.name} has {show(pool.total)}:",
            *lines,
            f"  {excess}",
            self._remedy(max(terms, key=lambda term: term[1])[0], total - pool.total),
        ])  # fmt: skip

    def warning(self) -> str | None:
        total, pool = self.total(guesses=True), self.pool
        if total <= pool.free:
            return None
        return (
            f"The pipeline may need {show(total)} of memory, and {pool.name} has {show(pool.free)} "
            f"free, of {show(pool.total)}. If a worker is killed, free some or use smaller models."
        )

    def _remedy(self, stage: StageSpec, excess: int) -> str:
        (_, claim), count = next(
            each for each in self.claims.items() if each[0][0] == stage.stage_id
        )

        def setting(text: str) -> str:
            return f"--set {shlex.quote(f'{stage.name}.{text}')}"

        each = claim.size - (claim.weights.mapped if claim.weights else 0)
        fitting = (count * each - excess) // max(each * stage.runtime.group_size, 1)
        options = [f"fewer replicas ({setting(f'runtime.num_replicas={fitting}')})"] * (fitting > 0)
        if claim.weights is None:
            options.append(f"a lower reservation ({setting(f'runtime.{self.key}=SIZE')})")
        else:
            if claim.how.endswith(("4 bytes", "8 bytes")):
                options.append(f"a smaller dtype ({setting('engine_args.dtype=bfloat16')})")
            options.append("a smaller or quantized model")
            options.append(
                f"its true need, if that is less ({setting(f'runtime.{self.key}=SIZE')})"
            )
        if self.key == "device_memory":
            options.append(f"other GPUs ({setting('runtime.devices=auto')})")
        return f"Give {stage.label} {', or '.join(options)}."


def check_memory(
    pipeline: Pipeline, placement: Placement, changed: StageArguments | None = None
) -> None:
    """Raise `ConfigError` if these workers cannot fit on this host, and warn if they may not.

    `changed` has the arguments after a download or for a reload. Such a second check never warns.
    """
    planned = needs(pipeline, placement, changed)
    pools = budgets(planned)
    for budget in pools:
        if refusal := budget.refusal():
            raise ConfigError(refusal)
    for warning in warnings(planned, pools) if changed is None else ():
        log.warning("%s", warning)


def warnings(planned: list[ProcessNeed], pools: list[PoolBudget]) -> list[str]:
    unchecked = [
        f"The device_memory of {need.stage.label} is not checked: NVML shows no GPU for it."
        for need in planned
        if need.device is not None and not need.gpus
    ]
    found = [budget.refusal() or budget.warning() for budget in pools]
    return list(dict.fromkeys(filter(None, (*found, *unchecked))))


def needs(
    pipeline: Pipeline, placement: Placement, changed: StageArguments | None = None
) -> list[ProcessNeed]:
    planned = []
    for stage in pipeline.stages:
        arguments = (changed or {}).get(stage.stage_id) or pipeline.keywords | stage.engine_args
        planner = _StagePlanner(stage, arguments)
        for worker in (each for each in placement.workers if each.stage_id == stage.stage_id):
            planned += [planner.need(*each) for each in enumerate((worker, *worker.followers))]
    return planned


def budgets(planned: list[ProcessNeed]) -> list[PoolBudget]:
    """A budget for each pool with a claim on it: the cgroup, the host, and then the GPUs."""
    hosts = host_pools()[::-1] if any(need.host for need in planned) else []
    claims = [(pool, "memory", need.stage, need.host) for need in planned for pool in hosts]
    claims += [(pool, "device_memory", n.stage, n.device) for n in planned for pool in n.gpus]
    found: dict[str, PoolBudget] = {}
    for pool, key, stage, claim in claims:
        if claim is not None:
            found.setdefault(pool.name, PoolBudget(pool, key)).add(stage, claim)
    return list(found.values())


def show(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


class _StagePlanner:
    """Works out the needs of one stage's processes."""

    def __init__(self, stage: StageSpec, arguments: Mapping[str, Any]) -> None:
        self._stage = stage
        target = f"{stage.stage_type.module}:{stage.stage_type.name}"
        builtin = next((b for b in read_catalog().stages.values() if b.target == target), None)
        self._loads = builtin.loads if builtin else None
        # A user's stage with a `model` argument probably loads it, so that counts as a guess.
        self._estimated = self._loads is not None if builtin else "model" in stage.engine_args
        self._arguments = arguments
        self._estimates: dict[bool, Claim | None] = {}
        wanted = self._estimated or stage.runtime.device_memory
        self._devices = nvml.devices() if wanted else []

    def need(self, rank: int, place: WorkerPlace) -> ProcessNeed:
        runtime, gpus = self._stage.runtime, gpu_pools(place.devices, self._devices)
        host = Claim(runtime.memory, "runtime.memory") if runtime.memory else None
        device = None
        if runtime.device_memory:
            device = Claim(runtime.device_memory, "runtime.device_memory")
        elif gpus and _torch_has_cuda():
            device, gpus = self._weights(on_gpu=True), gpus[:1]
        # A GPU that NVML does not show, such as a MIG slice, may take the weights all the same.
        unseen = self._estimated and not gpus and place.devices != () and nvml.driver_present()
        if host is None and not (gpus and device) and not unseen:
            host = self._weights(on_gpu=False)
        return ProcessNeed(self._stage, place.replica, rank, host, device, gpus)

    def _weights(self, on_gpu: bool) -> Claim | None:
        if on_gpu not in self._estimates:
            found = estimate(self._arguments, self._loads, on_gpu) if self._estimated else None
            guess = "" if found and found.sure else "a guess: "
            self._estimates[on_gpu] = found and Claim(found.size, guess + found.how, found)
        return self._estimates[on_gpu]


def _torch_has_cuda() -> bool:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return not version("torch").endswith("+cpu")
    except PackageNotFoundError:
        return False
