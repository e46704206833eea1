"""A scheduler that a test drives by hand."""

from orchestrator.config.graph import CodeRef, Pipeline, StageSpec
from orchestrator.scheduler.invariants import check_invariants
from orchestrator.scheduler.plans import make_plan
from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.scheduler.state import Result, TrackedRequest
from orchestrator.wire import messages as m

SMALL = m.Payload(b"x")


class Bench:
    """A scheduler with one worker for each stage."""

    def __init__(self, *stages, stepped=(), **limits):
        code = CodeRef(text="code", name="code")
        specs = [
            StageSpec(stage_id=at, name=f"s{at}", stage_type=code, **keys)
            for at, keys in enumerate(stages)
        ]
        pipeline = Pipeline(name="bench", stages=tuple(specs), **limits)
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
        request = TrackedRequest(name, 0, Result(SMALL, 1), self.plan, params, None, 0.0)
        request.wants_chunks = request.bounded = True
        self.scheduler.submit(request, 0.0)
        self.settle()
        return request

    def attempt_id(self, position, name):
        worker = self.workers[position]
        held = {task.request.id: attempt_id for attempt_id, task in worker.held.items()}
        for batch in worker.batches:
            held |= {each.id: batch.attempt_id + at for at, each in enumerate(batch.requests)}
        return held.get(name)

    def say(self, position, *messages, slow=False):
        self.scheduler.report(self.workers[position], m.Report(0, list(messages), slow=slow), 0.0)
        self.settle()

    def stream(self, position, name, chunks):
        self.say(position, *[m.Chunk(self.attempt_id(position, name), SMALL)] * chunks)

    def errors(self):
        return {each.request.id: each.error.code for each in self.board.events if each.error}


def reads(*sources, **keys):
    return {"engine_input_source": sources, **keys}
