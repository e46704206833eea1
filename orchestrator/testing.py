"""Test a stage without starting a pipeline.

The stage runs under the loop that a worker uses, and its inputs and outputs pass through the real
codec. So batching, streaming and errors are what a pipeline would see. It runs on the calling
thread; or, if it is async, on the event loop that inline stages share.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from orchestrator.api.stage_params import given_fields
from orchestrator.config.graph import ConnectorSpec, StageRuntime
from orchestrator.connectors.reader import NO_LEASES, read
from orchestrator.connectors.writers import INLINE
from orchestrator.errors import RequestFailed
from orchestrator.transport.poller import Waker
from orchestrator.transport.sockets import wait_readable
from orchestrator.wire import messages as m
from orchestrator.wire.codec import CodecError
from orchestrator.worker.functions import function_stage
from orchestrator.worker.loader import describe, runner_type
from orchestrator.worker.stage import Stage

__all__ = ["StageResult", "run_stage"]


@dataclass
class StageResult:
    """What a stage made of one input. `value` is None if it failed or was dropped."""

    value: Any = None
    chunks: list[Any] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)
    error: RequestFailed | None = None
    dropped: str | None = None  # The reason, if it returned a `Drop`.


def run_stage(
    stage: Stage | Callable[..., Any],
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
    traits = describe(type(stage) if isinstance(stage, Stage) else stage, type(stage).__name__)
    if not isinstance(stage, Stage):
        stage = function_stage(stage, {})
    if chunked and not traits.takes_chunks:
        raise TypeError("with chunked=True the stage must define process_chunk, or feed")
    if isinstance(inputs, str | bytes | Mapping):
        raise TypeError("run_stage takes a list of inputs: put this one in a list")
    inputs = list(inputs)
    each_params = params if isinstance(params, list) else [params] * len(inputs)
    if len(each_params) != len(inputs):
        raise ValueError(f"params has {len(each_params)} entries, for {len(inputs)} inputs")
    at_once = StageRuntime().max_concurrency if traits.asynchronous else stage.max_batch_size
    channel = _LocalOrchestrator(at_once if traits.interleaves else len(inputs))
    empty, tcp = _packed({}), ConnectorSpec(kind="tcp")
    load = m.Load(empty, empty, (), tcp, m.NO_ARENA, None, 0.0, timeout_s=None, reruns=True)
    try:
        for value, own in zip(inputs, each_params, strict=True):
            channel.add(value, own, chunked)
        runner_type(traits, inline=True)(stage, traits, load, {}, channel, 0).serve()
    finally:
        channel.close()
    return channel.results()


def _packed(value: Any) -> m.Payload:
    return INLINE.pack(value, "input")[0]


@dataclass
class _TestInput:
    """One input, and what the runner has sent back for it."""

    run: m.Run | None
    alone: bool = False  # It shared a step that raised, so it is rerun by itself.
    chunks: list[m.Payload] = field(default_factory=list)
    units: int = 0
    ending: m.Ending | None = None

    def result(self) -> StageResult:
        result = StageResult(chunks=[read(part, NO_LEASES).value for part in self.chunks])
        if isinstance(ending := self.ending, m.Done | m.End):
            value = (
                ending.output if isinstance(ending, m.Done) else m.Chunks(self.chunks, ending.notes)
            )
            whole = read(value, NO_LEASES)
            result.value, result.meta = whole.value, whole.meta
        elif isinstance(ending, m.Dropped):
            result.dropped = ending.reason
        elif isinstance(ending, m.Failed):
            result.error = RequestFailed(ending.code, ending.message, None, ending.traceback)
        else:
            result.error = RequestFailed("worker_died", "the stage's device has failed")
        return result


class _LocalOrchestrator:
    """The runner's channel. It sends the inputs, acknowledges chunks, and collects the answers."""

    def __init__(self, max_running: int) -> None:
        self._control = SimpleQueue[list[m.ToWorker]]()
        self._max_running = max_running
        self._inputs: list[_TestInput] = []
        self._unsent = deque[_TestInput]()
        self._running: dict[int, _TestInput] = {}
        self._attempt_ids = count(1)
        self._from_runner = deque[m.FromWorker]()  # The watchdog's thread sends too.
        self._waker = Waker()

    def add(self, value: Any, params: Any, chunked: bool) -> None:
        try:
            run = m.Run(0, str(len(self._inputs)), _packed({} if chunked else value))
            if params is not None:
                given = dict(params) if isinstance(params, Mapping) else given_fields(params)
                run.params = _packed(given)
            if chunked:
                run.mode, run.inputs = m.STREAM, (m.Chunks([_packed(chunk) for chunk in value]),)
        except CodecError as error:
            self._inputs.append(_TestInput(None, ending=m.Failed(0, "invalid_request", str(error))))
        else:
            self._inputs.append(entry := _TestInput(run))
            self._unsent.append(entry)

    def send(self, report: m.Report) -> None:
        self._from_runner.extend(report.messages)
        if report.messages:
            self._waker.wake()

    def close(self) -> None:
        self._control.put([m.Stop()])
        self._waker.close()

    def receive_control(self) -> list[m.ToWorker]:
        return self._control.get()

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[m.ToWorker]:
        messages = self._read_reports()
        while self._unsent and len(self._running) < self._max_running:
            together = [*self._running.values(), self._unsent[0]]
            if len(together) > 1 and any(each.alone for each in together):
                break
            entry = self._running[attempt_id := next(self._attempt_ids)] = self._unsent.popleft()
            assert entry.run is not None
            messages.append(replace(entry.run, attempt_id=attempt_id))
        if not self._running:
            return [m.Stop()]
        if not messages and timeout is None:
            if fd is None:
                raise RuntimeError("the stage waits for input, and has had it all")
            if self._waker.fd in wait_readable([fd, self._waker.fd], None):
                self._waker.drain()
        return messages

    def _read_reports(self) -> list[m.ToWorker]:
        acks: list[m.ToWorker] = []
        while self._from_runner:
            message = self._from_runner.popleft()
            if isinstance(message, m.Chunk):
                entry = self._running[message.attempt_id]
                entry.chunks.append(message.chunk)
                entry.units += m.chunk_units(message.chunk.size)
                acks.append(m.Ack(message.attempt_id, entry.units))
            elif isinstance(message, m.Failed) and message.shared:
                entry = self._running.pop(message.attempt_id)
                entry.alone, entry.chunks, entry.units = True, [], 0
                self._unsent.appendleft(entry)
            elif isinstance(message, m.Done | m.End | m.Dropped | m.Failed):
                self._running.pop(message.attempt_id).ending = message
            elif isinstance(message, m.WorkerFault):
                acks.append(m.Stop())
        return acks

    def results(self) -> list[StageResult]:
        self._read_reports()
        return [entry.result() for entry in self._inputs]
