"""All that comes and goes by the orchestrator's TCP port, as the loop sees it."""

from __future__ import annotations

from math import inf
from typing import Any

from orchestrator.connectors.pool import Pool
from orchestrator.engine.cluster.master import Master
from orchestrator.engine.setup import Setup
from orchestrator.engine.workers.replicas import ReplicaSet
from orchestrator.transport import curve
from orchestrator.transport.poller import Hub
from orchestrator.transport.tcp_port import Port
from orchestrator.transport.zmq_tcp import Lines, OnReport


class Gateway:
    def __init__(self, setup: Setup, hub: Hub, pool: Pool, replica_set: ReplicaSet) -> None:
        """Without a cluster it serves this machine's workers alone, on loopback."""
        if (asked := setup.cluster) is None:
            self.port = Port(hub, curve.random_keys(), "127.0.0.1", 0)
        else:
            self.port = Port(hub, asked.keys, asked.address, asked.port)
        self.lines = Lines(self.port, pool)
        self._master = None if asked is None else Master(setup.pipeline, replica_set, self.lines)

    def read(self, on_report: OnReport, now: float) -> None:
        def on_frame(name: bytes, frame: memoryview) -> None:
            if self._master is not None and name[:1] == curve.AGENT:
                self._master.on_frame(name, frame, now)
            else:
                self.lines.on_frame(name, frame, on_report, now)

        self.port.read(on_frame)

    def write(self, now: float) -> float:
        """Returns when there will be more to do."""
        due = inf if self._master is None else self._master.beat(now)
        return now if self.lines.flush() else due

    def status(self) -> dict[str, Any]:
        return {} if self._master is None else {"master": self.port.status()}

    def close(self) -> None:
        if self._master is not None:
            self._master.close()
        self.lines.close()
        self.port.close()
