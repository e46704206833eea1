"""Ten times the work takes the scheduler about ten times the steps, and drains stay bounded."""

import sys
from concurrent.futures import Future

import pytest

from orchestrator.config.graph import StageRuntime
from orchestrator.engine.control.operations import OperationRunner
from orchestrator.scheduler import dispatch, streams
from orchestrator.scheduler.interface import SessionHandle
from orchestrator.scheduler.state import CALLER_BUFFER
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
    handles = [SessionHandle(None, **keys) for _ in range(count)]
    for handle in handles:
        bench.scheduler.open_session(handle)
        bench.turn()
    return [bench.state.sessions[handle] for handle in handles]


def step(bench, session):
    bench.post(str(id(session)), session=session.handle)


def answer_one_by_one(bench, worker):
    bench.turn()
    while worker.tasks:
        bench.report(worker, m.Done(worker.tasks[0].attempt_id, SMALL), busy=1.0)
        bench.turn()


def one_slot():
    return Bench(reads(final_output=True, runtime=StageRuntime(max_sessions=1)))


def waiting_sessions(count):
    bench = one_slot()
    for session in join_queue(bench, count):
        assert session.workers
        bench.scheduler.close_session(session.handle)
        bench.turn()


def steps_that_wait_for_one_of_two_replicas(count):
    bench = Bench(reads(final_output=True))
    bench.add_worker(0)
    for session in join_queue(bench, 2 * count)[::2]:
        step(bench, session)
    answer_one_by_one(bench, bench.workers[0])
    assert not bench.scheduler.in_flight


def sessions_closed_during_a_pause(count):
    bench = Bench(reads(final_output=True))
    opened = join_queue(bench, count)
    bench.scheduler.set_paused(True)
    for session in opened:
        step(bench, session)
    for session in opened:
        bench.scheduler.close_session(session.handle)
    assert not bench.scheduler.in_flight


def items_that_a_join_waits_for(count):
    bench = Bench(reads(for_each=True), reads(), reads(0, 1, final_output=True))
    bench.submit("a")
    bench.say(1, m.Done(bench.attempt_id(1, "a"), m.Payload(bytes(dispatch.BACKLOG_BYTES))))
    bench.say(0, m.Parts(bench.attempt_id(0, "a"), [SMALL] * count))
    answer_one_by_one(bench, bench.workers[0])
    assert bench.attempt_id(2, "a")


def operations_under_way_at_once(count):
    runner = OperationRunner()
    for number in range(count):
        runner.pending[runner.until(lambda number=number: runner.now >= number / 1000)] = None
    for turn in range(count):
        runner.advance(turn / 1000)
    assert not runner.pending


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
    bench = one_slot()
    queue = join_queue(bench, 700)
    assert [session.place for session in queue] == list(range(700))
    while queue:
        leaves = queue.pop(len(queue) // 3 if len(queue) % 5 == 0 else 0)
        bench.scheduler.close_session(leaves.handle)
        bench.turn()
        for place, session in enumerate(queue):
            assert place <= session.place <= place * (1 if place <= 64 else 1.25)


def draining_stream(chunk_bytes):
    """An unread stream that has run as far ahead as a drain lets it."""
    bench = Bench(reads(final_output=True), merge_limit=256 * MIB)
    request, chunk = bench.submit("unread"), m.Payload(bytes(chunk_bytes))
    bench.scheduler.set_draining(True)
    while not bench.state.requests["unread"].stalled:
        bench.say(0, m.Chunk(bench.attempt_id(0, "unread"), chunk))
    return bench, request


@pytest.mark.parametrize("chunk_bytes", [MIB, 16 * MIB])
def test_a_drain_lets_a_stream_run_ahead_by_merge_limit(chunk_bytes):
    bench, _ = draining_stream(chunk_bytes)
    assert 256 * MIB <= len(bench.events) * chunk_bytes <= 257 * MIB


def test_a_drain_ends_a_stream_only_once_nobody_reads_it():
    bench, request = draining_stream(MIB)
    patience = streams.DRAIN_PATIENCE_S
    bench.scheduler.set_time(patience - 1)
    bench.scheduler.on_chunks_read(request, CALLER_BUFFER)
    bench.scheduler.set_time(patience + 1)
    bench.settle()
    assert not bench.errors()
    bench.scheduler.set_time(2 * patience)
    bench.settle()
    assert bench.errors() == {"unread": "overloaded"}


def test_an_operation_behind_many_that_wait_is_not_held_up():
    runner = OperationRunner()
    runner.pending = {runner.until(lambda: False): None for _ in range(100)}
    due = runner.advance(0.0)
    runner.pending[runner.until(lambda: True)] = done = Future()
    runner.advance(due)
    assert due < 0.1 and done.result(0)
