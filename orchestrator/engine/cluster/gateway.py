"""Routes each frame that comes to the TCP port to the master, or to a worker's channel."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

from orchestrator.connectors.pool import SlotPool
from orchestrator.engine.cluster.master import ClusterMaster
from orchestrator.engine.cluster.validation import validate_report
from orchestrator.engine.config import EngineConfig
from orchestrator.engine.workers.replicas import Replica, ReplicaSet
from orchestrator.transport import curve
from orchestrator.transport.poller import Poller
from orchestrator.transport.tcp_port import TcpPort
from orchestrator.transport.zmq_tcp import DECODE_ERRORS, TcpChannel, TcpTransport
from orchestrator.wire.messages import Report

OnReport = Callable[[Replica, Report, float], None]


class Gateway:
    def __init__(
        self, config: EngineConfig, poller: Poller, pool: SlotPool, replica_set: ReplicaSet
    ) -> None:
        """Without a cluster it serves this machine's workers alone, on loopback."""
        if (cluster := config.cluster) is None:
            self.port = TcpPort(poller, curve.random_keys(), "127.0.0.1", 0)
        else:
            self.port = TcpPort(poller, cluster.keys, cluster.address, cluster.port)
        self._replica_set = replica_set
        self._tcp = TcpTransport(self.port, pool)
        self._master = (
            None if cluster is None else ClusterMaster(config.pipeline, replica_set, self._tcp)
        )

    def open_local_channel(self, worker_id: int, kill: Callable[[], None]) -> TcpChannel:
        """A channel for a worker of this machine, on a system where ipc:// is not used."""
        return TcpChannel(self._tcp, worker_id, kill, shares_memory=True)

    def read(self, on_report: OnReport, now: float) -> None:
        """Handle the frames that have arrived, and pass on each complete and valid report."""

        def on_frame(routing_id: bytes, frame: memoryview) -> None:
            if self._master is not None and routing_id[:1] == curve.AGENT:
                self._master.on_frame(routing_id, frame, now)
            elif (channel := self._tcp.channel_for(routing_id)) is not None:
                replica = self._replica_set.by_worker_id[channel.worker_id]
                try:
                    report = _checked_report(channel, replica, routing_id[:1], frame)
                except DECODE_ERRORS as error:
                    self.port.count("dropped", f": {error!s:.200}")
                    channel.fail()
                    return
                if report is not None:
                    on_report(replica, report, now)

        self.port.read(on_frame)

    def write(self, now: float) -> float:
        """Send heartbeats and waiting fragments. Returns when to call this again."""
        due = inf if self._master is None else self._master.check_heartbeats(now)
        return now if self._tcp.flush() else due

    def status(self) -> dict[str, Any]:
        return {} if self._master is None else {"master": self.port.status()}

    def close(self) -> None:
        if self._master is not None:
            self._master.close()
        self._tcp.close()


def _checked_report(
    channel: TcpChannel, replica: Replica, kind: bytes, frame: memoryview
) -> Report | None:
    worker = replica.worker  # None until it has loaded, and the scheduler knows it.
    if (complete := channel.feed(kind, frame, may_borrow=worker is not None)) is None:
        return None
    report, lease = complete
    if worker is not None:
        if lease is not None:
            worker.adopt(report, [lease])
        validate_report(report, worker, channel.shares_memory)
    return report
