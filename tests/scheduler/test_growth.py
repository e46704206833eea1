"""Ten times the work takes the scheduler about ten times the steps, and drains stay bounded."""

import sys
from concurrent.futures import Future

import pytest

from orchestrator.config.graph import StageRuntime
from orchestrator.engine.control.rpc import Calls
from orchestrator.scheduler import admission, dispatch, sessions, streams
from orchestrator.scheduler.state import CALLER_BUFFER, Request, Result, Session
from orchestrator.wire import messages as m
from support.scheduler import SMALL, Bench, reads

MIB = 2**20


def lines_run(work, count):
    lines, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        work(count)
    finally:
        sys.settrace(earlier)
    return lines


def join_queue(bench, count, **keys):
    queue = [Session(None, **keys) for _ in range(count)]
    for session in queue:
        sessions.request_slots(bench.board, session)
        bench.scheduler.pump()
    return queue


def step(bench, session):
    request = Request(str(id(session)), 0, Result(SMALL, 1), bench.plan, (None,), None, 0.0)
    request.session = session
    bench.scheduler.submit(request, 0.0)


def answer_one_by_one(bench, worker):
    bench.scheduler.pump()
    while worker.held:
        done = m.Done(next(iter(worker.held)), SMALL)
        bench.scheduler.report(worker, m.Report(0, [done], busy=1.0), 0.0)
        bench.scheduler.pump()


def one_seat():
    return Bench(reads(final_output=True, runtime=StageRuntime(max_sessions=1)))


def waiting_sessions(count):
    bench = one_seat()
    for session in join_queue(bench, count):
        assert session.workers
        sessions.close(bench.board, session)
        bench.scheduler.pump()


def steps_that_wait_for_one_of_two_replicas(count):
    bench = Bench(reads(final_output=True))
    bench.scheduler.add_worker(0, 1)
    for session in join_queue(bench, 2 * count)[::2]:
        step(bench, session)
    answer_one_by_one(bench, bench.workers[0])
    assert not bench.board.requests


def sessions_closed_during_a_pause(count):
    bench = Bench(reads(final_output=True))
    opened = join_queue(bench, count)
    admission.hold(bench.board, True)
    for session in opened:
        step(bench, session)
    for session in opened:
        sessions.close(bench.board, session)
    assert not bench.board.requests


def items_that_a_join_waits_for(count):
    bench = Bench(reads(for_each=True), reads(), reads(0, 1, final_output=True))
    bench.submit("a")
    bench.say(1, m.Done(bench.attempt_id(1, "a"), m.Payload(bytes(dispatch.BACKLOG_BYTES))))
    bench.say(0, m.Parts(bench.attempt_id(0, "a"), [SMALL] * count))
    answer_one_by_one(bench, bench.workers[0])
    assert bench.attempt_id(2, "a")


def operations_under_way_at_once(count):
    calls = Calls(Bench(reads(final_output=True)).scheduler)
    for number in range(count):
        calls.operations[calls.until(lambda number=number: calls.now >= number / 1000)] = None
    for turn in range(count):
        calls.advance(turn / 1000)
    assert not calls.operations


@pytest.mark.parametrize(
    "work",
    [
        waiting_sessions,
        steps_that_wait_for_one_of_two_replicas,
        sessions_closed_during_a_pause,
        items_that_a_join_waits_for,
        operations_under_way_at_once,
    ],
)
def test_ten_times_the_work_takes_about_ten_times_the_steps(work):
    assert lines_run(work, 3000) < 17 * lines_run(work, 300)


def test_a_place_in_the_queue_is_exact_near_the_head_and_close_further_back():
    bench = one_seat()
    queue = join_queue(bench, 700)
    assert [session.place for session in queue] == list(range(700))
    while queue:
        sessions.close(bench.board, queue.pop(len(queue) // 3 if len(queue) % 5 == 0 else 0))
        bench.scheduler.pump()
        for place, session in enumerate(queue):
            assert place <= session.place <= place * (1 if place <= 64 else 1.25)


def draining_stream(chunk_bytes):
    """An unread stream that has run as far ahead as a drain lets it."""
    bench = Bench(reads(final_output=True), merge_limit=256 * MIB)
    request, chunk = bench.submit("unread"), m.Payload(bytes(chunk_bytes))
    admission.let_streams_run(bench.board, True)
    while not request.stalled:
        bench.say(0, m.Chunk(bench.attempt_id(0, "unread"), chunk))
    return bench, request


@pytest.mark.parametrize("chunk_bytes", [MIB, 16 * MIB])
def test_a_drain_lets_a_stream_run_ahead_by_merge_limit(chunk_bytes):
    bench, _ = draining_stream(chunk_bytes)
    assert 256 * MIB <= len(bench.board.events) * chunk_bytes <= 257 * MIB


def test_a_drain_ends_a_stream_only_once_nobody_reads_it():
    bench, request = draining_stream(MIB)
    patience = streams.DRAIN_PATIENCE_S
    bench.scheduler.read(request, CALLER_BUFFER, patience - 1)
    bench.scheduler.expire(patience + 1)
    assert not bench.errors()
    bench.scheduler.expire(2 * patience)
    assert bench.errors() == {"unread": "overloaded"}


def test_an_operation_behind_many_that_wait_is_not_held_up():
    calls = Calls(Bench(reads(final_output=True)).scheduler)
    calls.operations = {calls.until(lambda: False): None for _ in range(100)}
    due = calls.advance(0.0)
    calls.operations[calls.until(lambda: True)] = done = Future()
    calls.advance(due)
    assert due < 0.1 and done.result(0)
