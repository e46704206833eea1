"""The interfaces of the two ends of a channel between the orchestrator and one worker.

A channel is three one-way queues: the *inbox* and the *control* queue lead to the worker, and the
*reports* queue leads back. `wire/messages.py` says which messages travel on which. There are three
implementations: `zmq_ipc.py` for a process on this machine, `zmq_tcp.py` for one on another host
(or on a system other than Linux), and `inproc.py` for a thread of the orchestrator.
"""

from __future__ import annotations

from typing import Any, Protocol

from orchestrator.wire.messages import Report, ToWorker


class Channel(Protocol):
    """The orchestrator's end, for a worker process. Its reports arrive through the event loop."""

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments with which the worker opens its end."""

    def launched(self) -> None:
        """Called once the worker's process has started and has inherited its descriptors."""

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        """Queue messages for the worker. Never blocks."""

    def close(self) -> None: ...


class WorkerChannel(Protocol):
    """The worker's end."""

    def send(self, report: Report) -> None:
        """Queue a report for the orchestrator. Never blocks."""

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        """All that is in the inbox. Waits for some, or until `timeout` ends or `fd` is readable."""

    def receive_control(self) -> list[ToWorker]:
        """Wait for control messages. A thread other than the one that calls `receive` does this."""
