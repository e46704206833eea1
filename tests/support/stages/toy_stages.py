"""Small stages and hooks for the tests of graphs, flow control and recovery.

A stage that takes `folder` leaves a line in `folder/log` when it starts a request, and a prompt
that names a gate waits until the file `folder/GATE` exists. So tests wait for events, not times.
"""

import os
import signal
import time
import weakref
from pathlib import Path

import numpy as np

from orchestrator import Companion, Connector, InvalidRequest, Output, Stage, StepStage


def note(folder, line):
    with open(Path(folder, "log"), "a") as log:
        log.write(f"{line}\n")


def wait_at(folder, gate, request=None):
    while not Path(folder, gate).exists() and not (request and request.cancelled):
        time.sleep(0.002)


def same(value):
    return value


def upper(text):
    return text.upper()


def suffix(text, end):
    return f"{text}{end}"


def words(text):
    for word in text.split():
        yield word + " "


def split(text):
    return text.split()


def pid(value):
    return os.getpid()


def block(size):
    return np.full(size, 7, np.uint8)


def checksum(array, delay=0.0):
    time.sleep(delay)
    return int(array[0]) + int(array[-1]) + len(array)


def is_long(value, prompt):
    return len(prompt["prompt"]) > 3


def is_short(value, prompt):
    return len(prompt["prompt"]) <= 3


def negative(prompt, params):
    return [Companion(prompt["negative_prompt"], "negative")] if "negative_prompt" in prompt else []


def collect_negative(request):
    return {"against": request.companions.get("negative")}


class Scripted(Stage):
    """Does what the prompt says under this stage's `tag`, and passes its input on."""

    def __init__(self, folder, tag="do"):
        self.folder, self.tag = folder, tag
        if Path(folder, f"broken-{tag}").exists():
            raise RuntimeError("the weights are gone")

    def act(self, request):
        note(self.folder, f"{self.tag} {request.prompt.get('name', request.prompt.get('prompt'))}")
        action, _, argument = request.prompt.get(self.tag, "").partition(" ")
        if action == "once" and not Path(self.folder, f"once-{request.id}").exists():
            Path(self.folder, f"once-{request.id}").touch()
            action = argument
        if action == "gate":
            wait_at(self.folder, argument, request)
        elif action == "sleep":
            time.sleep(float(argument))
        elif action == "raise":
            raise ValueError("as asked")
        elif action == "refuse":
            raise InvalidRequest("as asked")
        elif action == "exit":
            print("about to exit")
            os._exit(3)
        elif action == "sys.exit":
            raise SystemExit(4)
        elif action == "segv":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif action == "hang":
            time.sleep(3600)
        elif action == "hang-with-gil":
            sum(range(10**15))

    def process(self, request):
        self.act(request)
        return request.input

    def abort(self, request):
        note(self.folder, f"{self.tag} aborted")


class ScriptedBatch(Scripted):
    max_batch_size = 8

    def process_batch(self, requests):
        return [self.process(request) for request in requests]


class Counter(Scripted):
    """Yields `count` chunks, and performs the prompt's scripted action before chunk `at`."""

    def process(self, request):
        prompt = request.prompt
        try:
            for number in range(prompt.get("count", 5)):
                if number == prompt.get("at", 0):
                    self.act(request)
                time.sleep(prompt.get("pause", 0))
                if prompt.get("trace"):
                    note(self.folder, f"yield {number}")
                yield np.full(prompt["size"], number) if "size" in prompt else f"{number} "
        finally:
            note(self.folder, f"{self.tag} closed")


class Echo(Scripted):
    """Passes each chunk on, and performs the scripted action at chunk `echo_at`."""

    def process_chunk(self, request, chunk):
        seen = request.state["seen"] = request.state.get("seen", -1) + 1
        if seen == request.prompt.get("echo_at", 0):
            self.act(request)
        yield chunk


class Unique(Stage):
    """Streams words that differ on every run, as a sampling model's do."""

    def process(self, request):
        for _ in range(5):
            yield os.urandom(4).hex() + " "


class Report(Stage):
    def process(self, request):
        fields = ("id", "input", "params", "meta", "companions")
        return {"pid": os.getpid(), **{name: getattr(request, name) for name in fields}}


class Steps(StepStage):
    """Spells its input, a letter a step; a streamed input is spelled as it comes."""

    def __init__(self, folder=None, cooperative=True):
        self.folder, self.cooperative = folder, cooperative
        self.left, self.open = {}, set()

    def add(self, request):
        if request.input == "refuse":
            raise InvalidRequest("as asked")
        self.left[request] = list(request.input or "")
        if request.streaming:
            self.open.add(request)

    def feed(self, request, chunk):
        self.left[request] += chunk

    def end_input(self, request):
        self.open.remove(request)

    def abort(self, request):
        del self.left[request]
        self.open.discard(request)
        if self.folder:
            note(self.folder, "steps aborted")

    def step(self):
        events = []
        for request, letters in list(self.left.items()):
            most = request.state["most"] = max(request.state.get("most", 0), len(self.left))
            if request.paused and self.cooperative:
                continue
            if (gate := request.prompt.get("gate")) and not Path(self.folder, gate).exists():
                time.sleep(0.002)
                continue
            if request.prompt.get("endless"):
                events.append(request.chunk("x"))
            elif letters and letters[0] == "!":
                raise ValueError("the whole step fails")
            elif letters and letters[0] == "?":
                del self.left[request]
                events.append(request.fail(ValueError("this one fails")))
            elif letters:
                events.append(request.chunk(letters.pop(0)))
            elif request not in self.open:
                del self.left[request]
                events.append(request.done(Output(None, meta={"most": most})))
        return events


class Ponderer(Steps):
    """Like `Steps`, but takes two steps with no events before each letter."""

    steps = 0

    def step(self):
        busy = [request for request, letters in self.left.items() if letters]
        self.steps += bool(busy)
        if not busy or self.steps % 3 == 0:
            return super().step()
        busy[0].progress(self.steps % 3, 3)
        return []


class Poisonable(Scripted):
    """Stands for a stage whose device context an error can ruin."""

    poisoned = False

    def process(self, request):
        if request.input in ("poison", "out of memory"):
            self.poisoned = request.input == "poison"
            raise RuntimeError(request.input)
        assert not self.poisoned
        return os.getpid()

    def probe_device(self):
        if self.poisoned:
            raise RuntimeError("device-side assert triggered")


class OnCuda(Stage):
    def process(self, request):
        import torch

        if request.input == "out of memory":
            torch.empty(2**50, device="cuda")
        index = torch.tensor([10 if request.input == "poison" else 0], device="cuda")
        torch.zeros(1, device="cuda")[index].item()
        return os.getpid()


class Heavy(Stage):
    alive = weakref.WeakSet()  # noqa: RUF012

    def __init__(self):
        self.alive.add(self)
        self.cycle = self  # As most models have somewhere.

    def process(self, request):
        return __name__


class FolderConnector(Connector):
    """Keeps payloads as files, as on a disk that every host has mounted."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def put(self, key, data):
        note(self.folder.parent, "put")
        (self.folder / key).write_bytes(data)

    def get(self, key):
        return (self.folder / key).read_bytes()

    def delete(self, key):
        (self.folder / key).unlink()
