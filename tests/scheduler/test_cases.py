"""Orders of events that are too rare for the state machine or for real workers to come upon."""

import pytest

from orchestrator.config.graph import CodeRef, Pipeline, StageSpec
from orchestrator.scheduler.core import Scheduler
from orchestrator.scheduler.invariants import check_invariants
from orchestrator.scheduler.plans import make_plan
from orchestrator.scheduler.state import CALLER_BUFFER, Request, Result
from orchestrator.wire import messages as m

SMALL = m.Payload(b"x")


class Bench:
    """A scheduler with one worker for each stage."""

    def __init__(self, *stages, stepped=(), max_queued=None):
        code = CodeRef(text="code", name="code")
        specs = [
            StageSpec(stage_id=at, name=f"s{at}", stage_type=code, **keys)
            for at, keys in enumerate(stages)
        ]
        pipeline = Pipeline(name="bench", stages=tuple(specs), max_queued=max_queued)
        self.scheduler = Scheduler(pipeline, stepped, lambda size: None)
        self.board = self.scheduler.board
        batches = [8 if at in stepped else 1 for at in range(len(specs))]
        self.workers = [self.scheduler.add_worker(*each) for each in enumerate(batches)]
        finals = [spec.stage_id for spec in specs if spec.final_output]
        self.plan = make_plan(self.board, finals, False)

    def settle(self):
        self.scheduler.pump()
        check_invariants(self.board)

    def submit(self, name):
        params = (None,) * len(self.workers)
        request = Request(name, 0, Result(SMALL, 1), self.plan, params, None, 0.0)
        request.wants_chunks = request.bounded = True
        self.scheduler.submit(request, 0.0)
        self.settle()
        return request

    def ticket(self, position, name):
        worker = self.workers[position]
        held = {visit.request.id: ticket for ticket, visit in worker.held.items()}
        for convoy in worker.convoys:
            held |= {each.id: convoy.ticket + at for at, each in enumerate(convoy.requests)}
        return held.get(name)

    def say(self, position, *messages, slow=False):
        self.scheduler.report(self.workers[position], m.Report(0, list(messages), slow=slow), 0.0)
        self.settle()

    def stream(self, position, name, chunks):
        self.say(position, *[m.Chunk(self.ticket(position, name), SMALL)] * chunks)

    def errors(self):
        return {each.request.id: each.error.code for each in self.board.events if each.error}


def reads(*sources, **keys):
    return {"engine_input_source": sources, **keys}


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
    bench.say(2, m.Consumed(bench.ticket(2, "stalled"), m.WINDOW))
    bench.submit("next")
    assert None not in [bench.ticket(position, "next") for position in range(3)]


def test_no_request_is_recalled_whose_reader_may_have_spoken():
    bench = Bench(reads(), reads(0, async_chunk=True, final_output=True), stepped=[1])
    bench.workers[0].credit = 4
    bench.submit("slow")
    bench.submit("greeted")
    bench.stream(1, "greeted", 1)
    bench.say(0, slow=True)
    assert bench.ticket(0, "greeted") and not bench.workers[0].control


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
    bench.say(0, m.Done(bench.ticket(0, "a"), SMALL))
    bench.submit("c")
    assert bench.errors() == {"b": "overloaded"} and bench.ticket(0, "c")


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
