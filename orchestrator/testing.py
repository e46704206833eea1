"""Test a stage without starting a pipeline.

The stage runs on the calling thread, under the loop that a worker uses, and its inputs and outputs
pass through the real codec. So batching, streaming and errors are what a pipeline would see.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from orchestrator.api.params import Params
from orchestrator.config.graph import ConnectorSpec
from orchestrator.connectors.reader import NO_LEASES, read
from orchestrator.connectors.writers import INLINE
from orchestrator.errors import RequestFailed
from orchestrator.wire import messages as m
from orchestrator.worker.driver import Stopped
from orchestrator.worker.life import make_driver
from orchestrator.worker.link import wait_readable
from orchestrator.worker.loading import FunctionStage, describe
from orchestrator.worker.stage import Stage

__all__ = ["StageResult", "run_stage"]


@dataclass
class StageResult:
    """What a stage made of one input. `value` is None if it failed."""

    value: Any = None
    chunks: list[Any] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)
    error: RequestFailed | None = None


def run_stage(
    stage: Stage | Callable[[Any], Any],
    inputs: Iterable[Any],
    *,
    params: Any = None,
    chunked: bool = False,
) -> list[StageResult]:
    """Run a `Stage` instance or a function over prompts, and return a result for each.

    `params` are sampling parameters for all, or a list with an entry for each input. With
    `chunked`, each input is a list of chunks to stream in. `warmup` and `close` are not called.
    """
    if isinstance(stage, type):
        raise TypeError(f"run_stage takes an instance: pass {stage.__name__}(...)")
    if not isinstance(stage, Stage):
        stage = FunctionStage(stage, {})
    traits = describe(type(stage), type(stage).__name__)
    if chunked and not traits.takes_chunks:
        raise TypeError("with chunked=True the stage must define process_chunk, or feed")
    inputs = list(inputs)
    each_params = params if isinstance(params, list) else [params] * len(inputs)
    runs = [
        _run(ticket, value, own, chunked)
        for ticket, (value, own) in enumerate(zip(inputs, each_params, strict=True), 1)
    ]
    link = _Bench(runs, stage.max_batch_size if traits.stepped else len(runs))
    with open(os.devnull) as nothing:
        arena = m.ArenaSpec(nothing.fileno(), 0, views=False)
        empty, tcp = _packed({}), ConnectorSpec(kind="tcp")
        load = m.Load(empty, empty, (), tcp, arena, None, 0.0, timed=False, reruns=True)
        driver = make_driver(stage, traits, load, {}, link, 0)
    try:
        driver.serve()
    except Stopped:
        pass
    finally:
        link.control.put([m.Stop()])
    return link.results()


def _packed(value: Any) -> m.Payload:
    return INLINE.pack(value, "input")[0]


def _run(ticket: int, value: Any, params: Any, chunked: bool) -> m.Run:
    if isinstance(params, Params):
        params = params.to_dict()
    elif not isinstance(params, Mapping | None):
        params = vars(params)
    run = m.Run(ticket, str(ticket - 1), _packed({} if chunked else value))
    run.params = _packed(dict(params)) if params else None
    if chunked:
        run.mode, run.inputs = m.STREAM, (m.Chunks([_packed(chunk) for chunk in value]),)
    return run


class _Bench:
    """Stands where the orchestrator would, as the worker's link."""

    def __init__(self, runs: list[m.Run], at_once: int) -> None:
        self.control = SimpleQueue[list[m.ToWorker]]()
        self._runs = {run.ticket: run for run in runs}
        self._unsent = list(runs)
        self._at_once = at_once
        self._held: set[int] = set()
        self._said = SimpleQueue[m.FromWorker]()
        self._chunks: dict[int, list[m.Payload]] = {ticket: [] for ticket in self._runs}
        self._units = dict.fromkeys(self._runs, 0)
        self._endings: dict[int, m.Ending] = {}

    def send(self, report: m.Report) -> None:
        for message in report.messages:
            self._said.put(message)

    def receive_control(self) -> list[m.ToWorker]:
        return self.control.get()

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[m.ToWorker]:
        answers: list[m.ToWorker] = []
        while not self._said.empty():
            message = self._said.get()
            if isinstance(message, m.Chunk):
                self._chunks[message.ticket].append(message.chunk)
                self._units[message.ticket] += m.chunk_units(message.chunk.size)
                answers.append(m.Ack(message.ticket, self._units[message.ticket]))
            elif isinstance(message, m.Done | m.End | m.Failed):
                self._held.remove(message.ticket)
                self._endings[message.ticket] = message
        while self._unsent and len(self._held) < self._at_once:
            answers.append(run := self._unsent.pop(0))
            self._held.add(run.ticket)
        if not self._held:
            return [m.Stop()]
        if not answers and timeout is None:
            if fd is None:
                raise RuntimeError("the stage waits for input, and has had it all")
            wait_readable(None, fd, None)
        return answers

    def results(self) -> list[StageResult]:
        self.receive(0)
        return [self._result(ticket) for ticket in self._runs]

    def _result(self, ticket: int) -> StageResult:
        parts, ending = self._chunks[ticket], self._endings.get(ticket)
        result = StageResult(chunks=[read(part, NO_LEASES).value for part in parts])
        if isinstance(ending, m.Done | m.End):
            value = ending.output if isinstance(ending, m.Done) else m.Chunks(parts, ending.notes)
            whole = read(value, NO_LEASES)
            result.value, result.meta = whole.value, whole.meta
        elif isinstance(ending, m.Failed):
            result.error = RequestFailed(ending.code, ending.message, None, ending.traceback)
        else:
            result.error = RequestFailed("worker_died", "the stage's device has failed")
        return result
