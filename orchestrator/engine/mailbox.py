"""The base of `EngineClient`: the part of it that the loop sees and writes. It needs no lock."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from orchestrator.engine.status import EngineStatus, StartedPipeline, WorkerFailure
from orchestrator.metrics.snapshot import ReplicaSnapshot
from orchestrator.transport.poller import Waker


class Mailbox:
    # The loop publishes these, once the pipeline has started, by replacing one frozen value.
    info: StartedPipeline
    max_in_flight: tuple[int, int]  # For one caller: the least, and the most that helps.
    last_status: EngineStatus  # From the start, and then from the end.

    def __init__(self) -> None:
        # Any thread appends a request, a command, or news of a worker. Only the loop takes them.
        self.queue = deque[Any]()
        self.waker = Waker()
        self.woken = False  # The loop will look at the queue without another wake-up.
        self.closing = False
        self.wants_max_in_flight = False  # Asks for a new value before the next outputs.
        self.failure_callbacks: list[Callable[[WorkerFailure], object]] = []

        self.starting_replicas: tuple[ReplicaSnapshot, ...] = ()  # Until `status` can be asked.
        self.sleeping = False
        self.ended: str | None = None  # Why the engine takes no more work.
        self.finished = threading.Event()  # Set after `ended`, once `last_status` is up to date.

    def put(self, item: Any) -> bool:
        """Queue an item, and wake the loop. If this returns True, the loop is sure to take it."""
        if self.ended is None:
            self.queue.append(item)
            self.waker.wake()
        return self.ended is None
