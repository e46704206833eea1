"""Takes a worker from its launch to `Ready`: it imports, fetches its models, and loads.

Between those steps it may wait for others, and that time is not held against it: one worker
downloads for all of a stage on this machine, and workers that name the same device load in turn.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from msgspec.structs import replace

from orchestrator.config.contents import counterpart_path, digest_file, project_name
from orchestrator.config.graph import StageSpec, StageTraits
from orchestrator.connectors.writers import INLINE
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.replicas import LoadConfig, Phase, Replica, ReplicaSet
from orchestrator.errors import ConfigError, OmniError
from orchestrator.media.admission import InputMedia, stage_input_media
from orchestrator.redaction import remember_secrets
from orchestrator.wire import messages as m
from orchestrator.wire.codec import CodecError
from orchestrator.wire.modules import SHIPPED

# Takes a stage's id, the digests of modules that it has imported, and files that it has written.
OnFiles = Callable[[int, dict[str, str], list[str]], object]


@dataclass(frozen=True)
class StartTimeouts:
    whole: float = 300.0
    stage: float = inf


class Loader:
    def __init__(self, replica_set: ReplicaSet, on_files: OnFiles | None = None) -> None:
        self.traits: dict[int, StageTraits] = {}  # By stage id, as are the next two.
        self.output_types: dict[int, str | None] = {}
        self.input_media: dict[int, InputMedia] = {}
        self.configs: dict[
            int, LoadConfig
        ] = {}  # By position, once the arguments have been checked.
        self.store_prefix = f"{os.urandom(8).hex()}:"  # One process may hold several engines.
        self.on_written: Callable[[int, list[str]], None] = lambda position, files: None
        self._code: dict[int, dict[str, str]] = {}  # By position: the digest of each user's module.
        self._shipped = set[int]()  # The positions with a worker that runs files which it was sent.
        self._replica_set = replica_set
        self._on_files = on_files

    def launch(self, replica: Replica, limit: float, now: float) -> None:
        replica.due = now + limit
        self._replica_set.launch(replica)

    def on_message(
        self, replica: Replica, message: m.FromWorker, now: float
    ) -> m.StartFailed | None:
        """Returns why the worker can't start, if this message says so."""
        phase, host = replica.phase, replica.host
        if isinstance(message, m.StartFailed):
            return message
        if isinstance(message, m.GroupFailed):
            return m.StartFailed("stage", f"its worker {message.cause}")
        if isinstance(message, m.Hello) and phase == "importing" and host is not None:
            if message.protocol != m.PROTOCOL:
                versions = f"protocol {message.protocol}, and the orchestrator {m.PROTOCOL}"
                return m.StartFailed("stage", f"its worker speaks {versions}: restart the program")
            replica.pid = message.pid
            replica.clock = now - message.clock if replica.remote else 0.0
            assign = host.assignment(replica)
            stores = {self.store_prefix + name: spec for name, spec in assign.stores.items()}
            folder = self._replica_set.folder if replica.remote else None
            replica.send(replace(assign, stores=stores, masters_folder=folder))
        elif isinstance(message, m.Described) and phase == "importing":
            self.traits.setdefault(replica.spec.stage_id, message.traits)
            replica.phase, replica.time_left, replica.due = "imported", replica.due - now, inf
        elif isinstance(message, m.Fetched) and phase == "fetching":
            replica.phase, replica.arguments = "fetched", message.engine_args
            if not replica.remote:
                self.order_of(replica).fetched = message.engine_args
        elif isinstance(message, m.Ready) and phase == "loading":
            self.output_types[replica.spec.stage_id] = message.output_type
            media = stage_input_media(replica.spec, message.input_media)
            self.input_media[replica.spec.stage_id] = media
            replica.phase, replica.due, replica.load_s = "loaded", inf, now - replica.loading_since
            replica.batch, replica.followers = message.max_batch_size, message.followers
        return None

    def on_files(self, replica: Replica, used: m.FilesUsed) -> str | None:
        """Returns why the worker must not serve: its code is not what the stage's others run.

        A headless worker is then sent away. The first to import a file sets the standard; before
        that, the master's own copy does.
        """
        if used.variables:
            remember_secrets({os.fsdecode(k): os.fsdecode(v) for k, v in used.variables.items()})
        theirs, standard = os.fsdecode(used.folder), self._code.setdefault(replica.position, {})
        ours = self._replica_set.folder or theirs
        if SHIPPED in theirs.split(os.sep):
            self._shipped.add(replica.position)

        def here(path: bytes) -> str:
            name = os.fsdecode(path)
            if not replica.remote:
                return name
            return counterpart_path(project_name(name, theirs), theirs, ours)

        modules = {here(path): digest for path, digest in used.modules.items()}
        for path, digest in modules.items():
            expected = standard.get(path) or (replica.remote and digest_file(path)) or digest
            if digest != expected:
                return _refuse(replica, project_name(path, ours))
        standard.update(modules)
        if written := [*map(here, used.written)]:
            self.on_written(replica.position, written)
        if self._on_files is not None:
            self._on_files(replica.spec.stage_id, modules, written)
        return None

    def renew_code(self, position: int) -> None:
        """Before a reload: the stage's next workers are to run its files as they are now."""
        for path, digest in self._code.get(position, {}).items():
            if position in self._shipped and digest_file(path) not in (digest, None):
                raise OmniError(
                    f"{path} has changed since it was sent to Ray's nodes, and a reload does not "
                    "send it again. Restore it, or start the pipeline anew."
                )
        if position not in self._shipped:
            self._code.pop(position, None)

    def order_of(self, replica: Replica) -> LoadConfig:
        return replica.order or self.configs[replica.position]

    def fetch(self) -> None:
        """Move on those that have imported."""
        replicas = self._replica_set.replicas
        for replica in self._waiting("imported"):
            order = self.order_of(replica)
            if not order.fetches:
                replica.phase, replica.arguments = "fetched", _arguments(replica, order)
            elif order.fetched is not None and not replica.remote:
                replica.phase, replica.arguments = "fetched", order.fetched
            elif replica.remote or not any(
                each.phase == "fetching" and not each.remote and self.order_of(each) is order
                for each in replicas
            ):
                replica.phase = "fetching"
                replica.send(m.Fetch(_arguments(replica, order)))

    def load(self, now: float) -> None:
        """Move on those that have their models."""
        replicas = self._replica_set.replicas
        for replica in self._waiting("fetched"):
            if any(each.phase == "loading" and _share_a_device(replica, each) for each in replicas):
                continue
            assert replica.host is not None
            replica.phase, replica.due = "loading", now + replica.time_left
            replica.loading_since = now
            own: dict[str, Any] = {"engine_args": replica.arguments, "arena": replica.host.arena()}
            own["watches_writes"] = self._on_files is not None
            if replica.spec.connector.kind == "own":
                own["store"] = f"{self.store_prefix}{replica.spec.stage_id}"
            replica.send(replace(self.order_of(replica).load, clock=replica.clock, **own))

    def _waiting(self, phase: Phase) -> list[Replica]:
        """A host may have gone since, and the news of its worker's end be still on the way."""
        return [r for r in self._replica_set.replicas if r.phase == phase and r.host is not None]


def make_order(spec: StageSpec, traits: StageTraits, traced: bool) -> LoadConfig:
    load = m.Load(
        engine_args=packed(spec, spec.engine_args, "engine_args"),
        default_params=packed(spec, spec.default_sampling_params, "default_sampling_params"),
        sources=spec.engine_input_source,
        connector=replace(spec.connector, code=None, args={}),
        arena=m.NO_ARENA,
        max_batch_size=spec.runtime.max_batch_size,
        batch_wait_s=spec.runtime.batch_wait_ms / 1000,
        timed=spec.runtime.timeout_s is not None,
        reruns=spec.runtime.max_retries > 0,
        output_type=spec.final_output_type,
        traced=traced,
        label=spec.label,
    )
    return LoadConfig(load, spec.engine_args, traits.fetches)


def reorder(spec: StageSpec, order: LoadConfig, changes: dict[str, Any]) -> LoadConfig:
    engine_args = {**order.engine_args, **changes}
    load = replace(order.load, engine_args=packed(spec, engine_args, "engine_args"))
    return LoadConfig(load, engine_args, order.fetches, order.reloaded.union(changes))


def packed(spec: StageSpec, value: dict[str, Any], root: str) -> m.Payload:
    try:
        return INLINE.pack(value, root)[0]
    except CodecError as error:
        raise ConfigError(f"{spec.label}: {error}") from None


def _refuse(replica: Replica, file: str) -> str:
    file = file if file.isprintable() else ascii(file)
    if not replica.remote:
        return f"{file} has changed since the stage started. Restore it, or reload the stage"
    reason = f"its {file} differs from the one that the master runs. Give both sides the same files"
    log.warning("a headless worker was refused: %s.", reason)
    if replica.host is not None:
        replica.host.dismiss(f"the master has refused this worker: {reason}.", True, wrong=True)
    return reason


def _arguments(replica: Replica, order: LoadConfig) -> m.Payload:
    """Another host has its own paths and environment, so its reading of the file wins."""
    assert replica.host is not None
    theirs = replica.host.own_arguments().items()
    own = {k: v for k, v in theirs if k in order.engine_args and k not in order.reloaded}
    if not own:
        return order.load.engine_args
    return packed(replica.spec, {**order.engine_args, **own}, "engine_args")


def _share_a_device(one: Replica, other: Replica) -> bool:
    return one.host_name == other.host_name and bool(_devices(one) & _devices(other))


def _devices(replica: Replica) -> set[str]:
    ranks = (replica.place, *replica.place.followers)
    return {device for rank in ranks for device in rank.devices or ()}
