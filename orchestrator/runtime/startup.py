"""The first start of all workers, in parallel, and in three steps that all take together.

They import their stages, and the arguments are checked against what they find; models are
fetched; then all load. Any failure ends the whole start, as an exception for the caller.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import Any, Literal

from orchestrator.config.arguments import bind
from orchestrator.config.graph import Pipeline, StageSpec, StageTraits
from orchestrator.connectors.writers import INLINE
from orchestrator.errors import ConfigError, StartupError
from orchestrator.runtime.failures import log
from orchestrator.runtime.replicas import Fleet, Replica
from orchestrator.wire import messages as m
from orchestrator.wire.codec import CodecError


@dataclass(frozen=True)
class Timeouts:
    whole: float = 300.0
    stage: float = inf


class Startup:
    def __init__(
        self, pipeline: Pipeline, fleet: Fleet, timeouts: Timeouts, check_only: bool, now: float
    ) -> None:
        self.pipeline = pipeline
        self.traits: dict[int, StageTraits] = {}  # By stage id, as are the next two.
        self.loads: dict[int, m.Load] = {}
        self.output_types: dict[int, str | None] = {}
        self.batches: dict[Replica, int] = {}
        self.warnings: list[str] = []
        self.step: Literal["importing", "fetching", "loading", "done"] = "importing"
        self._fleet = fleet
        self._timeouts = timeouts
        self._check_only = check_only
        self._awaited = set(fleet.replicas)
        self._deadline = now + timeouts.whole
        self._time_left = 0.0  # Of the whole start, while it downloads.
        self._stage_time_left: dict[Replica, float] = {}
        for replica in fleet.replicas:
            fleet.launch(replica)
            replica.due = now + timeouts.stage

    def on_message(self, replica: Replica, message: m.FromWorker, now: float) -> None:
        stage_id = replica.spec.stage_id
        if isinstance(message, m.Hello):
            if (refusal := self._fleet.greet(replica, message)) is None:
                return
            message = refusal
        if isinstance(message, m.StartFailed):
            self._failed(replica.spec, message)
        elif isinstance(message, m.Described):
            self.traits[stage_id] = message.traits
            self._stage_time_left[replica] = replica.due - now
        elif isinstance(message, m.Fetched):
            self.loads[stage_id].engine_args = message.engine_args
        elif isinstance(message, m.Ready):
            replica.loaded = True
            self.batches[replica] = message.max_batch_size
            self.output_types[stage_id] = message.output_type
        else:
            return
        replica.due = inf
        self._awaited.remove(replica)
        while not self._awaited and self.step != "done":
            self._advance(now)

    def on_exit(self, replica: Replica, cause: str) -> None:
        spec = replica.spec
        raise StartupError(f"{spec.label} did not start: its worker {cause}", spec.stage_id)

    def expire(self, now: float) -> float:
        """Raise if a time limit has passed, and return the next."""
        for replica in self._awaited:
            if replica.due <= now:
                raise StartupError(
                    f"{replica.spec.label} did not load within stage_init_timeout "
                    f"({self._timeouts.stage:g} s). Raise it, or see what the stage waits for.",
                    replica.spec.stage_id,
                )
        if self._deadline <= now:
            late = [each.spec for each in self._fleet.replicas if each in self._awaited]
            names = " and ".join(dict.fromkeys(spec.label for spec in late))
            raise StartupError(
                f"{names} did not start within init_timeout ({self._timeouts.whole:g} s). "
                "Raise it, or see what the stage waits for.",
                late[0].stage_id,
            )
        return min(self._deadline, min((each.due for each in self._awaited), default=inf))

    def _failed(self, spec: StageSpec, failure: m.StartFailed) -> None:
        text = f"{spec.label}: {failure.message}"
        if failure.blame == "stage":
            message = f"{spec.label} did not start: {failure.message}"
            raise StartupError(message, spec.stage_id, failure.traceback)
        if failure.blame == "missing" and spec.stage_type.extra is not None:
            # All that the pipeline needs, or the next run would only name the next.
            extras = {each.stage_type.extra for each in self.pipeline.stages}
            text += f" Run: pip install 'omni-run[{','.join(sorted(filter(None, extras)))}]'"
        if failure.blame == "config" or not self._check_only:
            raise ConfigError(text)
        if text not in self.warnings:
            self.warnings.append(text)

    def _advance(self, now: float) -> None:
        replicas, arena = self._fleet.replicas, self._fleet.arena
        if self.step == "importing":
            self.pipeline = bind(self.pipeline, self.traits)
            if self._check_only:
                self.step = "done"
                return
            for notice in self.pipeline.notices:
                log.warning("%s", notice)
            self.loads = {spec.stage_id: _load_order(spec, arena) for spec in self.pipeline.stages}
            self.step, self._time_left, self._deadline = "fetching", self._deadline - now, inf
            for replica in replicas:
                stage_id = replica.spec.stage_id
                if self.traits[stage_id].fetches and replica.place.replica == 0:
                    self._awaited.add(replica)
                    replica.send(m.Fetch(self.loads[stage_id].engine_args))
        elif self.step == "fetching":
            self.step, self._deadline = "loading", now + self._time_left
            for replica in replicas:
                self._awaited.add(replica)
                replica.due = now + self._stage_time_left[replica]
                replica.send(self.loads[replica.spec.stage_id])
        else:
            self.step = "done"


def _load_order(spec: StageSpec, arena: m.ArenaSpec) -> m.Load:
    def packed(value: dict[str, Any], root: str) -> m.Payload:
        try:
            return INLINE.pack(value, root)[0]
        except CodecError as error:
            raise ConfigError(f"{spec.label}: {error}") from None

    return m.Load(
        engine_args=packed(spec.engine_args, "engine_args"),
        default_params=packed(spec.default_sampling_params, "default_sampling_params"),
        sources=spec.engine_input_source,
        connector=spec.connector,
        arena=arena,
        max_batch_size=spec.runtime.max_batch_size,
        batch_wait_s=spec.runtime.batch_wait_ms / 1000,
        timed=spec.runtime.timeout_s is not None,
        reruns=spec.runtime.max_retries > 0,
        output_type=spec.final_output_type,
    )
