"""The messages between a master and an *agent*, which runs one replica on another host.

The agent sends `Connect` and gets an `ArenaOffer`; it sends `Register` and gets `Registered`. Both
sides then send heartbeats, and the master has the agent launch and kill workers. A worker connects
to the master itself, and uses the messages in `messages.py`.
"""

from __future__ import annotations

from typing import Any, Final

import msgspec

from orchestrator.config.resources.placement import WorkerPlace
from orchestrator.wire.messages import ArenaSpec, Assign

HEARTBEAT_INTERVAL_S: Final = 0.5
HEARTBEAT_TIMEOUT_S: Final = 5.0  # After so long a silence, each side takes the other for dead.


class _ClusterMessage(msgspec.Struct, tag=True):
    pass


# Every release must be able to read these two, to say that the protocols differ. So the tags and
# the names of the fields that they have on the wire never change.


class Connect(_ClusterMessage, tag="Knock"):
    protocol: int


class Disconnect(_ClusterMessage, tag="Dismiss"):
    """The agent must stop its worker and close its connection."""

    reason: str
    failed: bool = False
    misconfigured: bool = msgspec.field(default=False, name="wrong")  # The agent's own mistake.
    reconnect: bool = msgspec.field(default=False, name="again")


class ArenaOffer(_ClusterMessage):
    """Where an agent on the master's own machine can open its shared memory."""

    system: str | None
    pid: int
    arena: ArenaSpec
    inode: int


class Register(_ClusterMessage):
    """The replica that the agent would run. The master checks that their pipelines agree."""

    host: str
    fingerprint: dict[str, str]
    place: WorkerPlace
    assign: Assign
    engine_args: dict[str, Any]
    arena: ArenaSpec  # As its workers will know it.
    files: dict[str, str] = {}  # The digests of the stage's input files, in the pipeline's folder.


class Registered(_ClusterMessage):
    pass


class Deregister(_ClusterMessage):
    """Asks the master to drain this replica, and then to disconnect its agent."""


class LaunchWorker(_ClusterMessage):
    worker_id: int
    token: bytes  # Identifies the worker's connections.


class KillWorker(_ClusterMessage):
    worker_id: int


class WorkerEnded(_ClusterMessage):
    worker_id: int
    cause: str


class Heartbeat(_ClusterMessage):
    memory: list[dict[str, int | None]] | None = None  # Now and then, what each rank uses.


ToMaster = Connect | Register | Deregister | WorkerEnded | Heartbeat
ToAgent = ArenaOffer | Registered | Disconnect | LaunchWorker | KillWorker | Heartbeat
