"""The first start of all workers, in parallel, and in three steps that all take together.

They import their stages, and the arguments are checked against what they find; models are
fetched; then all load. A failure ends the whole start, as an exception for the caller, unless it
is that of a headless worker which the start can do without.
"""

from __future__ import annotations

from collections import Counter
from math import inf

from orchestrator.config.arguments import bind
from orchestrator.config.graph import StageSpec
from orchestrator.connectors.reader import unpack
from orchestrator.engine.setup import Setup
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.loader import Loader, make_order
from orchestrator.engine.workers.replicas import Replica, ReplicaSet
from orchestrator.errors import ConfigError, OmniError, StartupError
from orchestrator.metrics.memory.plan import check_memory
from orchestrator.wire import messages as m

_FETCHING = ("imported", "fetching")


class Startup:
    def __init__(self, setup: Setup, replica_set: ReplicaSet) -> None:
        self.pipeline = setup.pipeline
        self.loader = Loader(replica_set, setup.on_files)
        self.warnings: list[str] = []
        self.done = False
        self._replica_set = replica_set
        self._setup = setup
        self._timeouts = setup.timeouts
        self._check_only = setup.check_only
        self._wanted = Counter(each.position for each in replica_set.replicas if each.remote)
        self._admitted = False
        self._time_left = setup.timeouts.whole
        self._counted: float | None = None  # When it was last wound down; None during a download.

    def on_report(self, replica: Replica, report: m.Report, now: float) -> None:
        if report.files is not None and replica.host is not None:
            reason = self.loader.on_files(replica, report.files)
            if reason is not None and not replica.remote:
                raise _not_started(replica, f"{reason}.")
        for message in report.messages:
            if replica.host is None:  # The last words of one that has gone or was sent away.
                return
            if (failure := self.loader.on_message(replica, message, now)) is not None:
                self._failed(replica, failure)

    def on_exit(self, replica: Replica, cause: str, now: float) -> None:
        replica.phase, replica.due = "down", inf
        if replica.host is not None:  # Otherwise it has gone, and another may join in its place.
            self._lose(replica, _not_started(replica, f"its worker {cause}"))

    def advance(self, now: float) -> float:
        """Move all on, raise if a time limit has passed, and return the next."""
        loader, replicas = self.loader, self._replica_set.replicas
        for replica in replicas:
            if replica.departing and replica.host is not None:
                replica.host.dismiss("drained", failed=False)
            elif replica.phase == "down" and replica.host is not None:
                loader.launch(replica, self._timeouts.stage, now)
        if not loader.configs and not any(map(self._has_yet_to_import, replicas)):
            self._bind()
        if loader.configs:
            loader.fetch()
            if not any(each.phase in _FETCHING and not each.remote for each in replicas):
                self._admit()
                loader.load(now)
            self.done = not self._late()
        return inf if self.done else self._expire(now)

    def _admit(self) -> None:
        """Only after a first download are the weights' sizes known."""
        if not self._admitted:
            self._admitted = True
            orders = zip(self.pipeline.stages, self.loader.configs.values(), strict=True)
            if fetched := {
                s.stage_id: unpack(order.fetched) for s, order in orders if order.fetched
            }:
                check_memory(self.pipeline, self._setup.placement, fetched)

    def _has_yet_to_import(self, replica: Replica) -> bool:
        if replica.remote:
            return replica.spec.stage_id not in self.loader.traits
        return replica.phase == "importing"

    def _late(self) -> list[Replica]:
        """Those that the start waits for. More may have joined than it wants."""
        replicas = self._replica_set.replicas
        if not self.loader.configs:
            return list(filter(self._has_yet_to_import, replicas))
        short = self._wanted - Counter(
            r.position for r in replicas if r.remote and r.phase == "loaded"
        )
        return [
            each
            for each in replicas
            if each.phase != "loaded" and (not each.remote or each.position in short)
        ]

    def _bind(self) -> None:
        self.pipeline = bind(self.pipeline, self.loader.traits)
        if self._check_only:
            self.done = True
            return
        for notice in self.pipeline.notices:
            log.warning("%s", notice)
        for position, spec in enumerate(self.pipeline.stages):
            traits = self.loader.traits[spec.stage_id]
            self.loader.configs[position] = make_order(
                spec, traits, self._setup.wishes.trace is not None
            )

    def _expire(self, now: float) -> float:
        replicas = self._replica_set.replicas
        for replica in replicas:
            if replica.due <= now and replica.host is not None:
                text = (
                    f"{replica.spec.label} did not load within stage_init_timeout "
                    f"({self._timeouts.stage:g} s). Raise it, or see what the stage waits for."
                )
                self._lose(replica, StartupError(text, replica.spec.stage_id))
        self._time_left -= 0 if self._counted is None else now - self._counted
        downloading = any(each.phase == "fetching" for each in replicas)
        self._counted = None if downloading else now
        if self._time_left <= 0:
            raise self._too_late(self._late())
        return min(inf if downloading else now + self._time_left, *(r.due for r in replicas))

    def _too_late(self, late: list[Replica]) -> StartupError:
        missing = [each for each in late if each.host is None]
        specs = [each.spec for each in missing or late]
        names = " and ".join(dict.fromkeys(spec.label for spec in specs))
        limit = f"within init_timeout ({self._timeouts.whole:g} s)"
        if missing:
            text = f"no worker for {names} joined {limit}. Start one, or raise the limit."
        else:
            text = f"{names} did not start {limit}. Raise it, or see what the stage waits for."
        return StartupError(text, specs[0].stage_id)

    def _failed(self, replica: Replica, failure: m.StartFailed) -> None:
        spec: StageSpec = replica.spec
        if failure.blame == "stage":
            self._lose(replica, _not_started(replica, failure.message, failure.traceback))
            return
        text = f"{replica.label if replica.remote else spec.label}: {failure.message}"
        if failure.blame == "missing" and spec.stage_type.extra is not None:
            # All that the pipeline needs, or the next run would only name the next.
            extras = {each.stage_type.extra for each in self.pipeline.stages}
            text += f" Run: pip install 'omni-run[{','.join(sorted(filter(None, extras)))}]'"
        if failure.blame == "config" or not self._check_only:
            self._lose(replica, ConfigError(text))
            return
        replica.phase, replica.due = "imported", inf
        if text not in self.warnings:
            self.warnings.append(text)

    def _lose(self, replica: Replica, error: OmniError) -> None:
        """Tell its host why, and end the start, unless its stage has workers enough without it."""
        if replica.host is not None:
            replica.host.dismiss(str(error), failed=True)
        peers = self._replica_set.of(replica.position)
        others = sum(each.remote and each.host is not None for each in peers if each is not replica)
        if not replica.remote or others < self._wanted[replica.position]:
            raise error
        log.warning("%s\nThe start goes on without it.", error)


def _not_started(replica: Replica, cause: str, traceback: str = "") -> StartupError:
    label = replica.label if replica.remote else replica.spec.label
    return StartupError(f"{label} did not start: {cause}", replica.spec.stage_id, traceback)
