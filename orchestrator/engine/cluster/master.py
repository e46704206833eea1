"""The master's side of the agents: who may join, who is still there, and launching through them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import msgspec

from orchestrator.config.fingerprint import difference, fingerprint, shared_files
from orchestrator.config.graph import Pipeline, StageSpec
from orchestrator.connectors.writers import INLINE
from orchestrator.engine.cluster import sharing
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.handles import WorkerHandle
from orchestrator.engine.workers.process import OnExit
from orchestrator.engine.workers.replicas import Replica, ReplicaSet
from orchestrator.redaction import remember_secrets
from orchestrator.transport.fragments import FRAGMENT
from orchestrator.transport.zmq_tcp import DECODE_ERRORS, TcpChannel, TcpTransport
from orchestrator.wire import cluster as c
from orchestrator.wire import messages as m
from orchestrator.wire.codec import CodecError

_ENCODE = msgspec.msgpack.Encoder().encode
_DECODE = msgspec.msgpack.Decoder(c.ToMaster).decode


class ClusterMaster:
    def __init__(self, pipeline: Pipeline, replica_set: ReplicaSet, tcp: TcpTransport) -> None:
        self.replica_set = replica_set
        self.tcp = tcp
        self.hosts: dict[bytes, RemoteHost] = {}
        self.vacated = set[Replica]()  # Their hosts have gone.
        self._stages = {spec.stage_id: spec for spec in pipeline.stages}
        self._fingerprint = fingerprint(pipeline)
        self._shared_files = partial(shared_files, pipeline)
        for spec in pipeline.stages:
            self._shared_files(spec)  # Reads the large ones now, and not while requests wait.
        self._last_beat = 0.0

    def say(self, name: bytes, message: c.ToAgent) -> bool:
        return self.tcp.port.send(name, _ENCODE(message))

    def on_frame(self, name: bytes, frame: memoryview, now: float) -> None:
        try:
            message = _DECODE(frame) if len(frame) <= 8 * FRAGMENT else None
        except DECODE_ERRORS:
            message = None
        if message is None:
            self.tcp.port.count("dropped")
        elif (host := self.hosts.get(name)) is not None:
            host.heard = now
            host.on_message(message)
        elif isinstance(message, c.Knock) and message.protocol == m.PROTOCOL:
            self.say(name, sharing.offer(self.tcp.pool.spec))
        elif isinstance(message, c.Knock):
            versions = f"it speaks protocol {message.protocol}, and the master {m.PROTOCOL}"
            self._refuse(name, f"{versions}. Install the same omni-run on both.")
        elif isinstance(message, c.Join):
            self._join(name, message, now)
        else:
            self.say(name, c.Dismiss("the master had taken this worker for gone", again=True))

    def beat(self, now: float) -> float:
        """Find those that have gone, and return when to look again."""
        if self.vacated:
            self._drop_spares()
        if not self.hosts:
            return inf
        if (waited := now - self._last_beat) >= c.BEAT_S:
            self._last_beat = now
            for name, host in list(self.hosts.items()):
                if waited > c.SILENCE_S / 2:  # It is this process that has not been listening.
                    host.heard = now
                if not self.say(name, c.Beat()):
                    host.lose(f"is gone: the connection to {host.name} has closed")
                elif now - host.heard > c.SILENCE_S:
                    host.lose(f"is cut off: nothing has come from {host.name} in {c.SILENCE_S:g} s")
        return self._last_beat + c.BEAT_S

    def close(self) -> None:
        for name in self.hosts:
            self.say(name, c.Dismiss("the master has ended", again=True))
        self.hosts.clear()

    def _drop_spares(self) -> None:
        """A place beyond the stage's `num_replicas` goes with its host: nobody waits for it."""
        for replica in [each for each in self.vacated if each.handle is None or each.host]:
            self.vacated.remove(replica)
            peers = self.replica_set.of(replica.position)
            is_spare = replica in peers and len(peers) > replica.spec.runtime.num_replicas
            if is_spare and replica.host is None and replica.phase == "down":
                self.replica_set.replicas.remove(replica)

    def _join(self, name: bytes, join: c.Join, now: float) -> None:
        spec = self._stages.get(join.place.stage_id)
        if differs := difference(self._fingerprint, join.fingerprint):
            self._refuse(name, differs)
        elif spec is None:
            known = ", ".join(each.label for each in self._stages.values())
            self._refuse(name, f"the master has no stage {join.place.stage_id}, only {known}.")
        elif len(join.place.followers) + 1 != spec.runtime.group_size:
            self._refuse(name, f"the master's {spec.label} has another group_size. Set the same.")
        elif problem := _unsendable(join.engine_args) or self._other_file(spec, join):
            self._refuse(name, problem)
        else:
            remember_secrets(join.engine_args)
            host = self.hosts[name] = RemoteHost(self, name, join, now)
            self.say(name, c.Welcome())
            route = "shared memory" if join.arena.views else "tcp"
            log.info("%s has joined; large payloads go by %s", host.replica.label, route)

    def _other_file(self, spec: StageSpec, join: c.Join) -> str | None:
        """A file that only one side has is no difference: a master needs no worker's model."""
        for name, digest in self._shared_files(spec).items():
            if join.files.get(name, digest) != digest:
                return (
                    f"its {name} differs from the master's. Give both sides the same file; or, if "
                    "each host has its own, name it by an interpolation such as ${oc.env:NAME}."
                )
        return None

    def _refuse(self, name: bytes, reason: str) -> None:
        log.warning("a headless worker was refused: %s", _printable(reason, 1000))
        self.say(name, c.Dismiss(f"the master has refused this worker: {reason}", True, wrong=True))


class RemoteHost:
    """One agent, and so one replica."""

    def __init__(self, master: ClusterMaster, name: bytes, join: c.Join, now: float) -> None:
        self.name = _printable(join.host, 100)
        self.heard = now
        self._master = master
        self._connection = name
        self._say = partial(master.say, name)
        self._join = join
        self._token = b""
        self._on_exit: dict[int, OnExit] = {}  # For the worker that has yet to end.
        self.replica = master.replica_set.seat(join.place, self)

    def launch(self, replica: Replica, on_exit: OnExit) -> WorkerHandle:
        channel = TcpChannel(
            self._master.tcp, replica.worker_id, self._on_break, self._join.arena.views
        )
        self._token = channel.token
        self._on_exit[replica.worker_id] = on_exit
        self._say(c.Launch(replica.worker_id, channel.token))
        return _RemoteHandle(channel, self._kill)

    def assignment(self, replica: Replica) -> m.Assign:
        return self._join.assign

    def own_arguments(self) -> dict[str, Any]:
        return self._join.engine_args

    def arena(self) -> m.ArenaSpec:
        return self._join.arena

    def dismiss(self, reason: str, failed: bool, wrong: bool = False) -> None:
        self._say(c.Dismiss(reason, failed, wrong))
        self.lose("was stopped")

    def on_message(self, message: c.ToMaster) -> None:
        if isinstance(message, c.Beat) and message.memory is not None:
            self.replica.memory = message.memory
        elif isinstance(message, c.Ended) and message.worker_id in self._on_exit:
            self._on_exit.pop(message.worker_id)(message.cause)
        elif isinstance(message, c.Leave):
            self.replica.departing = self._master.replica_set.unsettled = True

    def lose(self, cause: str) -> None:
        if self._master.hosts.pop(self._connection, None) is None:
            return
        self._kill()
        self.replica.host, self.replica.departing = None, False
        if self.replica.phase == "down":  # Its launch may have been due.
            self.replica.due = inf
        self._master.replica_set.unsettled = True
        self._master.vacated.add(self.replica)
        while self._on_exit:
            self._on_exit.popitem()[1](cause)

    def _on_break(self) -> None:
        """Whether a worker can start is not yet known, so this must not end the engine's start."""
        if self.replica.worker is not None:
            self._kill()
            return
        self._say(c.Dismiss("the master could not read its worker", again=True))
        self.lose("sent what the master could not read")

    def _kill(self) -> None:
        for worker_id in self._on_exit:
            self._say(c.Kill(worker_id))
            # Its slots are about to be lent to others, and its agent may be frozen.
            if self._join.arena.views and (pid := self.replica.pid):
                sharing.kill_worker(pid, self._token)


class _RemoteHandle:
    """At the engine's end its agent does the waiting and the killing."""

    pid = None
    is_process = False

    def __init__(self, channel: TcpChannel, kill: Callable[[], None]) -> None:
        self._channel = channel
        self._kill = kill

    def send(self, inbox: list[m.ToWorker], control: list[m.ToWorker]) -> None:
        self._channel.send(inbox, control)

    def terminate(self) -> None:
        pass

    def kill(self) -> None:
        self._kill()

    def join(self, seconds: float | None) -> bool:
        return True

    def close(self) -> None:
        self._channel.close()


def _unsendable(engine_args: dict[str, Any]) -> str | None:
    try:
        INLINE.pack(engine_args, "engine_args")
    except CodecError as error:
        return str(error)
    return None


def _printable(text: str, length: int) -> str:
    return "".join(each if each.isprintable() else "?" for each in text[:length])
