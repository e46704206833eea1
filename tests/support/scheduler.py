"""A scheduler that a test drives by hand, on a simulated clock."""

from itertools import count

from orchestrator.config.graph import CodeRef, Pipeline, StageSpec
from orchestrator.scheduler import actions
from orchestrator.scheduler.interface import (
    EncodedValue,
    StreamSubmission,
    WorkerLimits,
)
from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.wire import messages as m

SMALL = m.Payload(b"x")


class Bench:
    """A scheduler with one worker for each stage. It keeps the actions, and performs none."""

    def __init__(self, *stages, stepped=(), workers=True, **limits):
        code = CodeRef(text="code", name="code")
        specs = [
            StageSpec(stage_id=at, name=f"s{at}", stage_type=code, **keys)
            for at, keys in enumerate(stages)
        ]
        pipeline = Pipeline(name="bench", stages=tuple(specs), **limits)
        self.scheduler = Scheduler(pipeline, stepped, lambda size: None)
        self.state = self.scheduler._state
        self.finals = tuple(spec.stage_id for spec in specs if spec.final_output)
        self.events, self.stats, self.replaced, self.control = [], [], [], []
        self._worker_ids = count(1)
        positions = range(len(specs)) if workers else ()
        self.workers = [self.add_worker(at, 8 if at in stepped else 1) for at in positions]

    def add_worker(self, position, batch=1, **limits):
        worker_id = next(self._worker_ids)
        worker = self.scheduler.add_worker(position, worker_id, WorkerLimits(batch, **limits))
        self.scheduler.set_accepting(worker_id, True)
        return worker

    def turn(self):
        for action in self.scheduler.expire() + self.scheduler.dispatch():
            if isinstance(action, actions.DeliverEvents):
                self.events += action.events
            elif isinstance(action, actions.RecordStats):
                self.stats += action.stats
            elif isinstance(action, actions.ReplaceWorker):
                self.replaced.append(action.worker)
            elif isinstance(action, actions.SendToWorker):
                self.control += action.control

    def settle(self):
        self.turn()
        self.scheduler.check_invariants()

    def post(self, name, **fields):
        """Submit a small request, without ending the turn."""
        params, prompt = (None,) * len(self.state.stages), EncodedValue(SMALL, 1)
        submission = StreamSubmission(
            name, 0, prompt, self.finals, params, None, self.state.now, **fields
        )
        self.scheduler.submit(submission)
        return submission

    def submit(self, name):
        submission = self.post(name, wants_chunks=True, bounded=True)
        self.settle()
        return submission

    def attempt_id(self, position, name):
        return attempts_of(self.workers[position]).get(name)

    def report(self, worker, *messages, **fields):
        self.scheduler.on_report(m.Report(worker.worker_id, list(messages), **fields))

    def say(self, position, *messages, slow=False):
        self.report(self.workers[position], *messages, slow=slow)
        self.settle()

    def stream(self, position, name, chunks):
        self.say(position, *[m.Chunk(self.attempt_id(position, name), SMALL)] * chunks)

    def kill(self, worker):
        self.scheduler.on_worker_died(worker.worker_id, "died")
        self.settle()

    def errors(self):
        return {each.request.id: each.error.code for each in self.events if each.error}


def attempts_of(worker):
    """From request id to attempt id, without undoing the worker's batches."""
    held = {task.request.submission.id: task.attempt_id for task in worker._tasks.values()}
    for batch in worker.batches:
        held |= {name: batch.attempt_id + at for at, name in enumerate(batch.request_ids)}
    return held


def reads(*sources, **keys):
    return {"engine_input_source": sources, **keys}
