"""One worker from its handshake to its end, in a process of its own or on a thread.

The start has three steps, so that every stage's arguments are checked, and every download has
succeeded, before any model loads: `Assign` (import), `Fetch` (download) and `Load` (construct).
"""

from __future__ import annotations

import os
import threading
from collections import deque
from functools import partial
from time import monotonic
from typing import Any

from orchestrator.config.graph import OUTPUT_TYPES, StageTraits
from orchestrator.connectors import stores
from orchestrator.connectors.reader import unpack
from orchestrator.connectors.writers import INLINE
from orchestrator.errors import ConfigError, InvalidRequest
from orchestrator.wire import messages as m
from orchestrator.worker import loading
from orchestrator.worker.blame import Stopped, log, summary, trace
from orchestrator.worker.calls import CallDriver
from orchestrator.worker.driver import Driver
from orchestrator.worker.intake import Hooks, make_params
from orchestrator.worker.link import Link
from orchestrator.worker.stage import Stage
from orchestrator.worker.steps import StepDriver


class Life:
    def __init__(self, link: Link, epoch: int, turn: threading.Lock | None = None) -> None:
        """Inline stages take turns to import and load: few libraries can on two threads."""
        self._turn = turn or threading.Lock()
        self._link = link
        self._epoch = epoch
        self._inbox = deque[m.ToWorker]()
        self._stage: Stage | None = None
        self.closing = False

    def run(self) -> None:
        try:
            self._start().serve()
        except Stopped:
            pass
        finally:
            self.closing = True
            self._close()

    def _start(self) -> Driver:
        self._say(m.Hello(m.PROTOCOL, os.getpid(), monotonic()))
        try:
            assign = self._next()
            assert isinstance(assign, m.Assign)
            with self._turn:
                target = loading.resolve(assign.stage, assign.folder)
                hooks = {k: loading.resolve(ref, assign.folder) for k, ref in assign.hooks.items()}
                stores.offer(assign.stores, partial(loading.resolve, beside=assign.folder))
            traits = loading.describe(target, assign.stage.text)
            self._say(m.Described(traits))
            while isinstance(order := self._next(), m.Fetch):
                with self._turn:
                    engine_args = target.fetch_models(unpack(order.engine_args))
                self._say(m.Fetched(INLINE.pack(dict(engine_args), "engine_args")[0]))
            assert isinstance(order, m.Load)
            with self._turn:
                return self._load(target, traits, hooks, order)
        except loading.MissingPackage as error:
            self._say(m.StartFailed("missing", str(error)))
        except ConfigError as error:
            self._say(m.StartFailed("config", str(error)))
        except Exception as error:
            self._say(m.StartFailed("stage", summary(error), trace(error)))
        while True:  # To exit now could overtake the message.
            self._next()

    def _load(self, target: Any, traits: StageTraits, hooks: Hooks, load: m.Load) -> Driver:
        try:
            if traits.params_type is not None:
                make_params(target.params_type, unpack(load.default_params))
        except InvalidRequest as error:
            raise ConfigError(f"default_sampling_params: {error}") from None
        stage = self._stage = loading.construct(target, unpack(load.engine_args))
        if load.max_batch_size is not None:
            stage.max_batch_size = load.max_batch_size
        if not isinstance(stage.max_batch_size, int) or stage.max_batch_size < 1:
            raise ConfigError(f"max_batch_size must be 1 or more, not {stage.max_batch_size!r}")
        if stage.output_type not in (None, *OUTPUT_TYPES):
            raise ConfigError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}")
        stage.warmup()
        driver = make_driver(stage, traits, load, hooks, self._link, self._epoch)
        together = traits.stepped or traits.batches
        self._say(m.Ready(stage.max_batch_size if together else 1, stage.output_type))
        return driver

    def _close(self) -> None:
        stage, self._stage = self._stage, None
        if stage is not None:
            try:
                stage.close()
            except Exception:
                log.exception("close() raised")

    def _say(self, message: m.Handshake) -> None:
        self._link.send(m.Report(self._epoch, [message]))

    def _next(self) -> m.ToWorker:
        while not self._inbox:
            self._inbox.extend(self._link.receive())
        if isinstance(message := self._inbox.popleft(), m.Stop):
            raise Stopped
        return message


def make_driver(
    stage: Stage, traits: StageTraits, load: m.Load, hooks: Hooks, link: Link, epoch: int
) -> Driver:
    driver = StepDriver if traits.stepped else CallDriver
    return driver(stage, load, hooks, link, epoch, traits.takes_whole)
