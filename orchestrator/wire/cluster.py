"""What a master and an *agent* say to each other. An agent runs one replica on another host.

It knocks, is offered the master's shared memory, and joins. From then on the master has it launch
and kill workers, which connect to the master themselves and speak the usual protocol.
"""

from __future__ import annotations

from typing import Any, Final

import msgspec

from orchestrator.config.resources.placement import WorkerPlace
from orchestrator.wire.messages import ArenaSpec, Assign

BEAT_S: Final = 0.5
SILENCE_S: Final = 5.0  # After this, each side takes the other for gone.


class _Message(msgspec.Struct, tag=True):
    pass


class Knock(_Message):
    """This and `Dismiss` must stay readable by every version."""

    protocol: int


class Offer(_Message):
    """Where a process on the master's own system finds its shared memory."""

    system: str | None
    pid: int
    arena: ArenaSpec
    inode: int


class Join(_Message):
    host: str
    fingerprint: dict[str, str]
    place: WorkerPlace
    assign: Assign
    engine_args: dict[str, Any]
    arena: ArenaSpec  # As its workers will know it.
    files: dict[str, str] = {}  # The digests of the stage's input files, in the pipeline's folder.


class Welcome(_Message):
    pass


class Dismiss(_Message):
    """Stop the worker. With `again`, the agent goes back to knocking."""

    reason: str
    failed: bool = False
    wrong: bool = False  # The agent's own arguments or file are at fault.
    again: bool = False


class Launch(_Message):
    worker_id: int
    token: bytes


class Kill(_Message):
    worker_id: int


class Ended(_Message):
    worker_id: int
    cause: str


class Beat(_Message):
    memory: list[dict[str, int | None]] | None = None


class Leave(_Message):
    """Drain this replica, and then dismiss its agent."""


ToMaster = Knock | Join | Ended | Beat | Leave
ToAgent = Offer | Welcome | Dismiss | Launch | Kill | Beat
