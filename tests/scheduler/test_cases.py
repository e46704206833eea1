"""Orders of events that are too rare for the state machine or for real workers to come upon."""

import pytest

from orchestrator.scheduler.state import CALLER_BUFFER, Request, Result
from orchestrator.wire import messages as m
from support.scheduler import SMALL, Bench, reads


def test_a_stream_that_resumes_beside_a_suspect_keeps_it_from_being_blamed():
    bench = Bench(reads(final_output=True))
    first, second = bench.workers[0], bench.scheduler.add_worker(0, 1)
    stalled = bench.submit("stalled")
    bench.submit("suspect")
    bench.stream(0, "stalled", CALLER_BUFFER)
    bench.scheduler.worker_died(second, "died", 0.0)
    bench.settle()
    assert first.solo.request.id == "suspect"
    bench.scheduler.read(stalled, CALLER_BUFFER, 0.0)
    bench.settle()
    bench.scheduler.worker_died(first, "died", 0.0)
    assert bench.errors() == {"stalled": "worker_died"}


def test_a_stream_is_set_aside_when_another_of_its_request_has_filled_the_callers_buffer():
    silent = reads(1, async_chunk=True, final_output=True)
    bench = Bench(reads(final_output=True), reads(final_output=True), silent)
    bench.submit("stalled")
    bench.stream(1, "stalled", m.WINDOW)  # It now waits for its reader.
    bench.stream(0, "stalled", CALLER_BUFFER)
    bench.say(2, m.Consumed(bench.attempt_id(2, "stalled"), m.WINDOW))
    bench.submit("next")
    assert None not in [bench.attempt_id(position, "next") for position in range(3)]


def test_no_request_is_recalled_whose_reader_may_have_spoken():
    bench = Bench(reads(), reads(0, async_chunk=True, final_output=True), stepped=[1])
    bench.workers[0].credit = 4
    bench.submit("slow")
    bench.submit("greeted")
    bench.stream(1, "greeted", 1)
    bench.say(0, slow=True)
    assert bench.attempt_id(0, "greeted") and not bench.workers[0].control


def test_max_queued_counts_what_was_sent_ahead_to_a_worker():
    bench = Bench(reads(final_output=True), max_queued=2)
    bench.workers[0].credit = 100
    for name in "abcd":
        bench.submit(name)
    assert bench.errors() == {"d": "overloaded"}


def test_with_max_queued_0_a_request_starts_at_once_or_not_at_all():
    bench = Bench(reads(final_output=True), max_queued=0)
    bench.submit("a")
    bench.submit("b")
    bench.say(0, m.Done(bench.attempt_id(0, "a"), SMALL))
    bench.submit("c")
    assert bench.errors() == {"b": "overloaded"} and bench.attempt_id(0, "c")


@pytest.mark.parametrize(("count", "loads"), [(4, [1, 1, 1, 1]), (80, [80, 0, 0, 0])])
def test_quick_replicas_share_a_handful_of_requests_and_not_a_crowd(count, loads):
    bench = Bench(reads(final_output=True))
    replicas = [*bench.workers, *(bench.scheduler.add_worker(0, 1) for _ in range(3))]
    for worker in replicas:
        worker.credit, worker.seconds_each = 100, 1e-6
    for name in map(str, range(count)):
        request = Request(name, 0, Result(SMALL, 1), bench.plan, (None,), None, 0.0)
        bench.scheduler.submit(request, 0.0)
    bench.settle()
    assert [worker.load for worker in replicas] == loads
