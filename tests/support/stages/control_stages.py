"""Small stages for the tests of calls, sleep, adapters, reloads and sessions."""

import os
import subprocess
import time
from pathlib import Path

import numpy as np
from toy_stages import note, wait_at

from orchestrator import Stage, StepStage, replayed


class Model(Stage):
    """Multiplies by its weight. A file `folder/HOOK` or `folder/HOOK-PID` makes that hook raise."""

    def __init__(self, folder, weight=2, megabytes=0, lora_path=None):
        self.folder, self.initial, self.megabytes = folder, weight, megabytes
        if weight == "broken" or Path(folder, f"refuse-{weight}").exists():
            raise RuntimeError("no such checkpoint")
        self.weight, self.version, self.asleep = weight, 0, set()
        self.memory = np.ones(megabytes * 2**20, np.uint8)
        self.adapters, self.stack = {0: lora_path} if lora_path else {}, []
        note(folder, f"load {weight}")

    def trip(self, hook):
        if any(Path(self.folder, name).exists() for name in (hook, f"{hook}-{os.getpid()}")):
            raise RuntimeError(f"{hook} was told to fail")

    def process(self, request):
        assert not self.asleep, "it ran asleep"
        if gate := request.prompt.get("gate"):
            note(self.folder, "waiting")
            wait_at(self.folder, gate, request)
        if gate := request.prompt.get("deaf_until"):
            self.wait(gate)
        if request.prompt.get("die"):
            os._exit(3)
        time.sleep(request.prompt.get("pause", 0))
        return request.input * self.weight

    def set_weight(self, weight):
        self.trip("set_weight")
        self.weight = weight
        return os.getpid()

    def update_weights(self, weight):
        self.weight, self.version = weight, self.version + 1
        return self.version

    @replayed
    def push(self, weight):
        return self.set_weight(weight)

    @replayed(parts=lambda stage: stage.last_set)
    def set_layers(self, layers):
        note(self.folder, f"set {layers}")
        self.last_set = layers

    @replayed
    def load(self, state=None, **more):
        self.loaded = {**dict(state or {}), **more}

    @replayed
    def load_file(self, source):
        self.weight = int(Path(source["path"]).read_text())

    @replayed
    def export(self, path):
        subprocess.run(["sh", "-c", 'echo exported >> "$0"', path], check=True)

    @replayed
    def log_to(self, path):
        self.log_path = path

    def write_log(self):
        with open(self.log_path, "a") as file:
            file.write("a line")

    def set_weights_version(self, version):
        self.version = version

    def state(self):
        loras = sorted(self.adapters)
        return {
            "weight": self.weight,
            "version": self.version,
            "asleep": sorted(self.asleep),
            "loras": loras,
            "stack": self.stack,
        }

    def echo(self, value, *, times=1):
        return value * times

    def wait(self, gate):
        note(self.folder, "in a call")
        wait_at(self.folder, gate)

    def die(self):
        os._exit(3)

    def sleep(self, level):
        self.trip("sleep")
        self.asleep = {"weights", "kv_cache"}
        if level == 2:
            self.weight = self.memory = None

    def wake_up(self, tags):
        self.trip("wake_up")
        if Path(self.folder, "slow_waking").exists():
            self.wait("woken")
        assert set(tags) <= self.asleep, "it was woken twice"
        self.asleep -= set(tags)
        if "weights" in tags and self.weight is None:
            self.weight, self.memory = self.initial, np.ones(self.megabytes * 2**20, np.uint8)

    def add_lora(self, lora):
        self.trip("add_lora")
        self.adapters[lora.lora_int_id] = lora

    def remove_lora(self, number):
        self.trip("remove_lora")
        self.adapters.pop(number, None)

    def set_lora_stack(self, stack):
        if stack:
            self.trip("set_lora_stack")
        assert {name for name, _ in stack} <= {each.lora_name for each in self.adapters.values()}
        self.stack = stack


class Collector(Model):
    """Takes adapters, but has no `remove_lora`."""

    remove_lora = None


class Tunable(Model):
    """As the built-in stages are: it has a `model`, and its `update_weights` is replayed."""

    def __init__(self, folder, model=2, megabytes=0):
        super().__init__(folder, model, megabytes)

    @replayed
    def update_weights(self, weight):
        return super().update_weights(weight)

    def push(self, weight):
        return super().push(weight)


class Ticker(StepStage):
    """Streams its weight until it has streamed a 0."""

    def __init__(self):
        self.weight, self.active = 1, []

    def set_weight(self, weight):
        self.weight = weight

    def add(self, request):
        self.active.append(request)

    def abort(self, request):
        self.active.remove(request)

    def step(self):
        time.sleep(0.001)
        if self.weight:
            return [request.chunk(self.weight) for request in self.active]
        done, self.active = self.active, []
        return [request.done(0) for request in done]


class Memory(Stage):
    """Returns all that its session has been sent."""

    def __init__(self, folder):
        self.folder = folder

    def open_session(self, session):
        if Path(self.folder, "open_session").exists():
            raise RuntimeError("no room")
        session["heard"] = []
        note(self.folder, "open")

    def close_session(self, session):
        note(self.folder, f"close {session['heard']}")

    def process(self, request):
        if request.session is None:
            return None
        request.session["heard"].append(request.prompt["prompt"])
        if gate := request.prompt.get("gate"):
            note(self.folder, "waiting")
            wait_at(self.folder, gate, request)
        time.sleep(request.prompt.get("pause", 0))
        return os.getpid(), list(request.session["heard"])


class Matmul(Stage):
    def process(self, request):
        import torch

        return float((torch.ones(8, 8) @ torch.ones(8, 8)).sum())
