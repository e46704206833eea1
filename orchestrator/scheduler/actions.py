"""What the scheduler asks the loop to do."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from orchestrator.scheduler.interface import EncodedValue, RequestEvent, SessionHandle, WorkerView
from orchestrator.scheduler.stats import BatchStats
from orchestrator.wire.messages import RpcReply, ToWorker


class SendToWorker(Struct, frozen=True):
    """Send one frame on each of a worker's two queues, if there is anything for that queue."""

    worker_id: int
    inbox: list[ToWorker]
    control: list[ToWorker]


class DeliverEvents(Struct, frozen=True):
    """Hand each event to its request's sink, in order."""

    events: list[RequestEvent]


class RecordStats(Struct, frozen=True):
    stats: list[BatchStats]


class NotifySession(Struct, frozen=True):
    """A session has moved to `place` in the queue, is open, or is lost for `reason`."""

    session: SessionHandle
    kind: Literal["place", "open", "lost"]
    place: int = 0
    reason: str = ""


class CompleteRpc(Struct, frozen=True):
    reply: RpcReply
    values: EncodedValue | None


class ReplaceWorker(Struct, frozen=True):
    """Kill a worker that is `stuck`. The scheduler has already retried or failed its tasks."""

    worker: WorkerView


Action = SendToWorker | DeliverEvents | RecordStats | NotifySession | CompleteRpc | ReplaceWorker
