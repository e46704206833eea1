"""Checks the reports that come over TCP, since the scheduler trusts whatever it is given.

Decoding has checked their types and most ranges. This checks them against the worker's state.
"""

from __future__ import annotations

from collections import Counter

from orchestrator.scheduler.interface import WorkerView
from orchestrator.transport.fragments import MalformedMessage, payload_buffers
from orchestrator.wire import messages as m

_MAX_SECONDS = 1e12


def validate_report(report: m.Report, worker: WorkerView, shares_memory: bool) -> None:
    """Raises `MalformedMessage` if a correct worker in this state could not have sent it."""
    _require(0 <= report.busy < _MAX_SECONDS, "a time is out of range")
    answers = Counter(each.number for each in report.messages if isinstance(each, m.RpcReply))
    _require(answers <= Counter(list(worker.rpcs)), "a call was answered that was not made")
    released = Counter[int]()
    for message in report.messages:
        _require(not isinstance(message, m.Handshake), "a handshake came in the middle of work")
        if isinstance(message, m.SlotRelease):
            released[message.slot] += 1
            held = len(worker.pinned.get(message.slot, ()))
            _require(released[message.slot] <= held, "a slot was released that was not held")
        elif isinstance(message, m.TimedOut):
            _require(worker.spec.runtime.timeout_s is not None, "the stage has no timeout_s")
        elif isinstance(message, m.SlotRequest):
            _require(
                shares_memory and message.size > 0, "a slot was asked for that could not be used"
            )
        elif isinstance(message, m.Parts | m.Skipped | m.Checked):
            _check_mode(message, worker)
        for buffer in payload_buffers([message]):
            if isinstance(buffer, m.Span):
                _check_span(buffer, worker, released[buffer.slot])


def _check_mode(message: m.Parts | m.Skipped | m.Checked, worker: WorkerView) -> None:
    if (mode := worker.mode_of(message.attempt_id)) is None:
        return
    if isinstance(message, m.Skipped):
        _require(mode in (m.WHOLE, m.SPLIT, m.EXPAND), "a task was skipped that must run")
    elif isinstance(message, m.Checked):
        _require(mode == m.CHECK, "a verdict came that was not asked for")
    elif mode == m.EXPAND:
        _require(len(message.names) == len(message.parts), "a companion has no name")
    else:
        _require(mode == m.SPLIT, "parts came that were not asked for")


def _check_span(span: m.Span, worker: WorkerView, released: int) -> None:
    if span.store is not None:
        _require(worker.spec.connector.kind == "own", "the stage has no connector class")
        return
    leases = worker.pinned.get(span.slot, [])
    _require(len(leases) > released, "a buffer is in a slot that is not held")
    inside = span.slot <= span.start and span.start + span.length <= span.slot + leases[0].size
    _require(inside and span.slot >= 0, "a buffer lies outside its slot")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise MalformedMessage(otherwise)
