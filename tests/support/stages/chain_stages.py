"""Small stages and hooks for the tests of a plain chain: its data, its start and its end.

NumPy is imported where it is used, because most workers that load this file never need it.
"""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

from orchestrator import (
    Companion,
    ConfigError,
    InvalidRequest,
    Output,
    RequestFailed,
    SamplingParams,
    Stage,
)
from orchestrator import OmniDiffusionSamplingParams as DiffusionParams


def wait_for(path, request=None):
    while not os.path.exists(path) and not (request and request.cancelled):
        time.sleep(0.002)


def note(path, line):
    with open(path, "a") as log:
        log.write(f"{line}\n")


def pattern(size, seed):
    """Bytes that differ from page to page and from seed to seed, and are never 255."""
    import numpy as np

    return np.resize(((np.arange(251) + seed) % 251).astype(np.uint8), size)


# Functions and hooks.


def same(value):
    return value


def shout(text, suffix="!"):
    return text.upper() + suffix


def each(items):
    """Streams a list. The item "raise" raises instead."""
    for item in items:
        if isinstance(item, str) and item == "raise":
            raise ValueError("in the middle of a stream")
        yield item


def in_a_pool(method):
    """Leave a process pool while one of its processes is busy, so that the pool sends SIGTERM."""
    import multiprocessing

    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.apply_async(time.sleep, [3600])
        return pool.apply(shout, [method])


def environment(names):
    return {name: os.environ.get(name) for name in names}


def named(prompt, params):
    return [Companion("", *prompt["names"])]


def with_topic(value, prompt):
    return f"{prompt['topic']}: {value}"


def vllm_form(stage_list, engine_input_source, prompt=None, requires_multimodal_data=False):
    (output,) = stage_list[engine_input_source[0]].engine_outputs
    made = {"text": output.outputs[0].text, "ids": output.outputs[0].token_ids}
    return [{**made, "topic": prompt["topic"]}] * prompt.get("copies", 1)


@dataclass
class Reading:
    label: str
    samples: object


def relabel(value):
    if isinstance(value, Reading):
        return Reading(value.label.upper(), value.samples)
    return Reading(value, pattern(100_000, 0))


# Stages that do what the prompt says.


class Awkward(Exception):
    def __str__(self):
        raise RuntimeError("this exception can't even be printed")


class Actor(Stage):
    """Applies to its input each `(method, *arguments)` that the prompt lists under `tag`."""

    def __init__(self, tag):
        self.tag = tag
        self.kept_values = []
        self.buffer = None

    def process(self, request):
        value = request.input
        for name, *arguments in request.prompt.get(self.tag, ()):
            if name == "wait":
                wait_for(*arguments, request)
            else:
                value = getattr(self, name)(value, *arguments)
        return value

    def touch(self, value, path):
        Path(path).touch()
        return value

    def give(self, value, other):
        return other

    def wrap(self, value, meta, params):
        return Output(value, meta=meta, params=params)

    def fail(self, value, how):
        if how == "unsendable":
            return {"deep": [value, threading.Lock()]}
        if how == "circular":
            (loop := []).append(loop)
            return loop
        raise {
            "raise": ValueError("as asked"),
            "refuse": InvalidRequest("as asked"),
            "stop-iteration": StopIteration(),
            "surrogate": FileNotFoundError("no file \udcff.wav"),
            "unprintable": Awkward(),
            "memory": MemoryError(),
            "passed-on": RequestFailed("overloaded", OSError("as asked")),
        }[how]

    def make(self, value, size, seed):
        """Refills one buffer for every output."""
        if self.buffer is None or len(self.buffer) != size:
            self.buffer = pattern(size, seed)
        else:
            self.buffer[:] = pattern(size, seed)
        return self.buffer

    def again(self, value):
        return self.buffer

    def write(self, value, where=(None,)):
        value[slice(*where)] = 255
        return value

    def part(self, value, *where):
        return value[slice(*where)]

    def parts(self, value, *wheres):
        return [value[slice(*where)] for where in wheres]

    def write_first(self, values):
        values[0][:] = 255
        return values

    def keep(self, value):
        self.kept_values.append(value)
        return value

    def write_kept(self, value):
        for kept in self.kept_values:
            kept[:] = 255
        return value

    def hand_over(self, value):
        kept, self.kept_values = self.kept_values, []
        return kept

    def total(self, value):
        return int(value.sum(dtype="uint64"))

    def no_gc(self, value):
        gc.disable()
        return value

    def trace(self, value):
        import numpy  # noqa: F401 - its import is not to be counted.

        tracemalloc.start()
        return value

    def peak(self, value):
        """Appends the peak of allocated memory since `trace`."""
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return [*value, peak]

    def modules(self, value):
        return [*value, sorted(sys.modules)]

    def chatter(self, value):
        print("from print")
        print("from stderr", file=sys.stderr)
        os.write(1, b"from the descriptor\n")
        subprocess.run(["echo", "from a child"], check=True)
        return value


class Report(Stage):
    def process(self, request):
        request.state["visits"] = request.state.get("visits", 0) + 1
        fields = ("id", "input", "prompt", "params", "meta", "state", "session", "cancelled")
        return {name: getattr(request, name) for name in fields}


class Noter(Stage):
    """Streams its input's items; a dict is meta and parameters, with no chunk."""

    def process(self, request):
        request.progress(0, request.prompt.get("total", 1))
        for item in request.input:
            yield Output(None, item, item) if isinstance(item, dict) else Output(*item)


class Listener(Stage):
    def process_chunk(self, request, chunk):
        yield chunk, dict(request.meta), request.params


class Batcher(Stage):
    """Answers with its input and its batch's size. Some inputs fail, or fail the batch."""

    max_batch_size = 4

    def __init__(self, log=None):
        self.log = log

    def process_batch(self, requests):
        texts = [request.input for request in requests]
        if self.log:
            note(self.log, len(requests))
        for request in requests:
            if "gate" in request.prompt:
                wait_for(request.prompt["gate"])
            if "array" in request.prompt:
                request.prompt["array"] += 1
        if "raise" in texts:
            raise ValueError("the whole call fails")
        if "not a list" in texts:
            return None
        special = {
            "exception": ValueError("this place fails"),
            "refuse": InvalidRequest("this place is wrong"),
            "unsendable": threading.Lock(),
        }
        results = [
            special.get(text, (request.prompt.get("array", text), len(requests)))
            for text, request in zip(texts, requests, strict=True)
        ]
        return results[1:] if "short" in texts else results + [None] * ("long" in texts)


class Numberer(Stage):
    """Passes each chunk on with its number, and ends with how many there were."""

    def process_chunk(self, request, chunk):
        number = request.state["count"] = request.state.get("count", 0) + 1
        if isinstance(chunk, str) and chunk == "choke":
            raise ValueError("a bad chunk")
        if not (isinstance(chunk, str) and chunk == "swallow"):
            yield number, chunk

    def finish(self, request):
        if request.prompt.get("bad_end"):
            raise ValueError("a bad end")
        yield "end", request.state.get("count", 0)


class Teller(Stage):
    """Streams the prompt's words as a language model would. It stops at a `gate` after one."""

    params_type = SamplingParams
    output_type = "text"

    def process(self, request):
        words = str(request.input).split()[: request.params.max_tokens]
        for count, word in enumerate(words, 1):
            yield Output(f"{word} ", meta={"token_ids": list(range(count))})
            if "gate" in request.prompt:
                wait_for(request.prompt["gate"], request)
        ending = {"finish_reason": "stop", "temperature": request.params.temperature}
        return Output(None, meta=ending)


class Painter(Stage):
    params_type = DiffusionParams

    def process(self, request):
        from PIL import Image

        params = request.params
        size = (params.width, params.height)
        return [Image.new("RGB", size) for _ in range(params.num_outputs_per_prompt)]


class Hummer(Stage):
    """Yields ten samples for each chunk, and logs the request if its prompt has a `log`."""

    output_type = "audio"

    def process_chunk(self, request, chunk):
        from orchestrator import Audio

        if "log" in request.prompt:
            note(request.prompt["log"], request.id)
        yield Audio([request.params["level"]] * 10, 8000)


# Starting and stopping.


def misbehave(how, folder):
    """Signal `busy` in the folder, and then hang in the way that `how` names."""
    if how == "children":
        for new_session in (False, True):
            stubborn = "trap '' TERM; sleep 3600 & echo; wait"
            child = subprocess.Popen(
                ["sh", "-c", stubborn], stdout=subprocess.PIPE, start_new_session=new_session
            )
            child.stdout.readline()
    elif how == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    elif how == "gil":  # A PyDLL keeps the GIL, and `system` returns for no signal.
        ctypes.PyDLL(None).system(f"touch '{folder}/busy'; sleep 3600".encode())
    Path(folder, "busy").touch()
    time.sleep(3600)


class Lifelike(Stage):
    """Logs each step of its life in `folder/log`, and does what it is told to at each.

    An order is `raise`, `refuse`, `exit`, `segv`, `thread`, `meet` (wait until two have come), or a
    way to `misbehave`. In `process` it is the input.
    """

    def __init__(self, folder, init=None, warmup=None, close=None, weights=None):
        self.folder, self.orders, self.weights = folder, {"warmup": warmup, "close": close}, weights
        self.step(folder, "init", init)

    @staticmethod
    def step(folder, name, order):
        note(Path(folder, "log"), f"{name} {os.getpid()}")
        if order == "raise":
            raise RuntimeError(f"no luck in {name}")
        if order == "refuse":
            raise ConfigError("there is no such model. Check its name.")
        if order == "exit":
            print("the last words", end="")
            os._exit(7)
        if order == "segv":
            os.kill(os.getpid(), signal.SIGSEGV)
        if order == "meet":
            while Path(folder, "log").read_text().count(name) < 2:
                time.sleep(0.002)
        if order == "thread":
            threading.Thread(target=time.sleep, args=(3600,)).start()
        if order in ("sleep", "children", "deaf", "gil"):
            misbehave(order, folder)

    def warmup(self):
        self.step(self.folder, "warmup", self.orders["warmup"])

    def process(self, request):
        self.step(self.folder, "process", request.input)
        if request.input == "until cancelled":
            Path(self.folder, "busy").touch()
            wait_for(Path(self.folder, "never"), request)
        return self.weights or request.input

    def close(self):
        self.step(self.folder, "close", self.orders["close"])


class Downloader(Lifelike):
    """Its `weights` name says how the download goes: a number is the seconds that it takes."""

    @classmethod
    def fetch_models(cls, engine_args):
        weights = engine_args["weights"]
        cls.step(engine_args["folder"], "fetch", weights)
        time.sleep(weights if isinstance(weights, int) else 0)
        return {**engine_args, "weights": f"/cache/{weights}"}
