"""One worker from its handshake to its end, in a process of its own or on a thread.

The start has three steps, so that every stage's arguments are checked, and every download has
succeeded, before any model loads: `Assign` (import), `Fetch` (download) and `Load` (construct).
"""

from __future__ import annotations

import os
import threading
from collections import deque
from time import monotonic
from typing import Any

from orchestrator.config.graph import StageTraits
from orchestrator.connectors.reader import unpack
from orchestrator.connectors.writers import INLINE
from orchestrator.transport.channel import WorkerChannel
from orchestrator.wire import messages as m
from orchestrator.worker.blame import Fault, Stopped, fault
from orchestrator.worker.file_use import FileUse
from orchestrator.worker.loader import Tenant
from orchestrator.worker.loading import FunctionStage
from orchestrator.worker.runners.base import Driver
from orchestrator.worker.runners.call import CallDriver
from orchestrator.worker.runners.functions import FunctionDriver
from orchestrator.worker.runners.intake import Hooks
from orchestrator.worker.runners.step import StepDriver
from orchestrator.worker.stage import Stage


class Life:
    def __init__(
        self,
        channel: WorkerChannel,
        worker_id: int,
        turn: threading.Lock | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        """Inline stages take turns to import and load: few libraries can on two threads.

        A process has `settings`, from which it makes those of a group's other ranks.
        """
        self._turn = turn or threading.Lock()
        self._channel = channel
        self._worker_id = worker_id
        self._settings = settings or {}
        self._inbox = deque[m.ToWorker]()
        self._tenant = Tenant(inline=settings is None)
        self._files: FileUse | None = None
        self._speaking = threading.Lock()
        self._said_all = False
        self.closing = False
        self.listener: threading.Thread | None = None  # The driver's, which may outlast `run`.

    def run(self) -> None:
        driver = None
        try:
            driver = self._start()
            driver.serve()
        except Stopped:
            pass
        finally:
            self.closing = True
            self.listener = None if driver is None else driver.listener
            self._tenant.close()

    def _start(self) -> Driver:
        self._say(m.Hello(m.PROTOCOL, os.getpid(), monotonic()))
        try:
            assign = self._next()
            assert isinstance(assign, m.Assign)
            if assign.followers:
                from orchestrator.worker.group.leader import Group

                self._tenant = Group(assign.followers, self._settings, self._group_broke)
            with self._turn:
                self._files = FileUse(assign)
                self._tenant.import_code(assign)
            self._say(m.Described(self._tenant.traits))
            while isinstance(order := self._next(), m.Fetch):
                with self._turn:
                    engine_args = self._tenant.target.fetch_models(unpack(order.engine_args))
                self._say(m.Fetched(INLINE.pack(dict(engine_args), "engine_args")[0]))
            assert isinstance(order, m.Load)
            with self._turn:
                return self._load(order)
        except Exception as error:
            self._say(fault(error).start_failed())
        while True:  # To exit now could overtake the message.
            self._next()

    def _load(self, load: m.Load) -> Driver:
        tenant, files = self._tenant, self._files
        assert files is not None
        if load.watches_writes:
            files.watch_writes([unpack(load.engine_args), unpack(load.default_params)])
        stage, traits = tenant.load(load), tenant.traits
        parts = stage, traits, load, tenant.hooks, self._channel, self._worker_id
        if tenant.followers:
            from orchestrator.worker.group.driving import make_group_driver

            driver: Driver = make_group_driver(tenant, *parts)
        else:
            driver = make_driver(*parts)
        batch = stage.max_batch_size if traits.stepped or traits.batches else 1
        media = None if stage.input_media is None else tuple(stage.input_media)
        self._say(m.Ready(batch, stage.output_type, tenant.followers, media))
        driver.outbox.take_files_used = files.take
        return driver

    def _group_broke(self, cause: str, blame: Fault | None) -> None:
        self._say(blame.start_failed() if blame else m.StartFailed("stage", f"its worker {cause}"))

    def _say(self, message: m.Handshake) -> None:
        with self._speaking:  # A group's break is told from another thread.
            if not self._said_all:
                files = self._files.take() if self._files else None
                self._channel.send(m.Report(self._worker_id, [message], files=files))
            self._said_all |= isinstance(message, m.Ready | m.StartFailed)

    def _next(self) -> m.ToWorker:
        while not self._inbox:
            self._inbox.extend(self._channel.receive())
        if isinstance(message := self._inbox.popleft(), m.Stop):
            raise Stopped
        return message


def make_driver(
    stage: Stage,
    traits: StageTraits,
    load: m.Load,
    hooks: Hooks,
    channel: WorkerChannel,
    worker_id: int,
) -> Driver:
    if isinstance(stage, FunctionStage) and not hooks and not load.traced:
        return FunctionDriver(stage, load, hooks, channel, worker_id, True)
    driver = StepDriver if traits.stepped else CallDriver
    return driver(stage, load, hooks, channel, worker_id, traits.takes_whole)
