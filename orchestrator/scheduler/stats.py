"""The one record in which the scheduler tells the metrics what its tasks took."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.wire.messages import UsageDetail


class TaskStats(Struct, gc=False):
    """One row of a `BatchStats`. Times are seconds, on the orchestrator's clock."""

    request_id: str = ""
    position: int = 0
    queued: float = 0.0
    ended: float = 0.0
    compute: float = 0.0
    transfer: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0
    first_chunk: float | None = None
    detail: UsageDetail | None = None


class BatchStats(Struct, frozen=True, gc=False):
    """Tasks that were queued together and ended together on one worker; often just one task.

    It has columns, so that recording many small tasks costs no Python call for each.
    """

    position: int
    worker_id: int
    queued: float
    ended: float
    first_order: int  # The `order` of the first row's request. The others' follow from it.
    request_ids: Sequence[str]
    compute: Sequence[float]
    transfer: Sequence[float]
    bytes_in: Sequence[int]
    bytes_out: Sequence[int]
    first_chunk: float | None = None
    detail: UsageDetail | None = None
    late: bool = False  # Its request had already ended, as after an abort.
    dropped_item: tuple[int, str] | None = None  # Its place in a `for_each`'s list, and the reason.

    def row(self, order: int) -> TaskStats:
        at = order - self.first_order
        return TaskStats(
            self.request_ids[at],
            self.position,
            self.queued,
            self.ended,
            self.compute[at],
            self.transfer[at],
            self.bytes_in[at],
            self.bytes_out[at],
            self.first_chunk,
            self.detail,
        )

    def only(self, order: int) -> BatchStats:
        """A copy with one row."""
        at, columns = order - self.first_order, ("request_ids", "compute", "transfer", "bytes_in")
        row = {name: (getattr(self, name)[at],) for name in (*columns, "bytes_out")}
        return replace(self, first_order=order, **row)

    def rows(self) -> list[TaskStats]:
        return [self.row(self.first_order + at) for at in range(len(self.request_ids))]
