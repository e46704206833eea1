"""Stages that hang wherever they are told to, or take their time to fail."""

import os
import time
from pathlib import Path

from toy_stages import note, wait_at

from orchestrator import Stage, StepStage


class Hangs(Stage):
    """The file `folder/hang-NAME` makes that hook hang once, on the last rank."""

    def __init__(self, folder, gil=False):
        self.folder, self.gil = folder, gil

    def enter(self, name):
        last = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
        if last and (order := Path(self.folder, f"hang-{name}")).exists():
            order.unlink()
            note(self.folder, f"in {name}")
            if self.gil:
                sum(range(10**15))
            wait_at(self.folder, "release")

    def process(self, request):
        self.enter(str(request.input))
        if request.input == "raise":
            raise ValueError("as asked")
        return self.fail_midway() if request.input == "break" else os.getpid()

    def fail_midway(self):
        yield 1
        raise ValueError("as asked")

    def abort(self, request):
        self.enter("abort")

    def probe_device(self):
        self.enter("probe_device")
        if Path(self.folder, "poisoned").exists():
            time.sleep(0.1)
            raise RuntimeError("the device is lost")

    def sleep(self, level):
        self.enter("sleep")

    def wake_up(self, tags):
        self.enter("wake_up")

    def add_lora(self, lora):
        self.enter("add_lora")

    def open_session(self, session):
        self.enter("open_session")

    def close_session(self, session):
        self.enter("close_session")

    def train(self):
        self.enter("train")
        return "trained"


class HangsInStep(Hangs, StepStage):
    active = ()

    def add(self, request):
        self.active += (request,)

    def step(self):
        active, self.active = self.active, ()
        return [request.done(self.process(request)) for request in active]


def slow_to_fail(how):
    time.sleep(3600 if how == "hang" else 0.3)
    if how == "exit":
        os._exit(3)
    raise ValueError("as asked")


class SlowToFail(Stage):
    def process(self, request):
        slow_to_fail(request.input)


class SlowToFailInStep(StepStage):
    max_batch_size = 1

    def add(self, request):
        self.request = request

    def step(self):
        slow_to_fail(self.request.input)


def shorten_the_limit(value):
    """Shortens the limit on abandoned work. As an inline stage, it runs in the server's process."""
    from orchestrator.scheduler import hangs

    hangs.ABANDONED_S = 0.3
    return value
