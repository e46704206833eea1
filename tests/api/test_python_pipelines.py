"""Pipelines of the caller's own functions and classes, in real worker processes."""

import asyncio
import collections
import dataclasses
import enum
import functools
import operator
import os
import random
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import toy_stages

from orchestrator import AsyncOmni, ConfigError, Omni, Stage
from orchestrator.server.payloads.values import to_json
from support import kill_worker, run, values

LOCK = threading.Lock()  # It can't be pickled, and need not be: a worker imports this module.


def guarded(text, suffix=""):
    with LOCK:
        return text + suffix


class Repeater:
    def __init__(self, times):
        self.times = times

    def __call__(self, text):
        return text * self.times

    def count(self, text):
        return f"{text}{self.times}"


def test_every_kind_of_callable_runs_in_a_worker_and_survives_its_death():
    seen = []

    def closure(text):
        seen.append(text)
        return text, len(seen), os.getpid()

    def remember(text, prompt):
        seen.append(prompt)  # A stage and its hooks share their variables.
        return text

    def done(text, prompt):
        return text.endswith("..")

    stages = [
        functools.partial(guarded, suffix="-"),
        {"stage_type": Repeater(2), "runtime": {"num_replicas": 2}},
        {"stage_type": Repeater(7).count, "when": lambda value, prompt: prompt["prompt"] == "a"},
        {"stage_type": lambda text: text + ".", "repeat": {"until": done, "max_rounds": 3}},
        {"stage_type": closure, "custom_process_input_func": remember},
    ]
    with Omni(stages) as omni:
        seen.append("too late")
        [(text, count, pid)] = values(run(omni, "a"))
        assert (text, count) == ("a-a-7..", 2) and pid != os.getpid()
        kill_worker(omni, 4)
        assert values(run(omni, "a"))[0][:2] == ("a-a-7..", 2)
    assert seen == ["too late"]


def test_the_environment_and_the_global_random_generators_are_the_workers_own():
    environ, choice, uniform, rand = os.environ, random.choice, random.random, np.random.rand

    def draw(seed):
        random.seed(seed)
        np.random.seed(seed)
        return environ.get("COLOUR"), choice(range(10**9)), uniform(), rand()

    with Omni([{"stage_type": draw, "runtime": {"env": {"COLOUR": "red"}}}]) as omni:
        [drawn] = values(run(omni, [7]))
    plain, numpy = random.Random(7), np.random.RandomState(7)
    assert drawn == ("red", plain.choice(range(10**9)), plain.random(), numpy.rand())


def test_arguments_are_any_objects_through_a_fetch_and_a_reload():
    class Replace(Stage):
        def __init__(self, pattern, counts, by, choose):
            self.replace = lambda text: (pattern.sub(choose(by), text), counts["unseen"])

        @classmethod
        def fetch_models(cls, engine_args):
            return engine_args | {"by": engine_args["by"] + engine_args["pattern"].pattern}

        def process(self, request):
            return self.replace(request.input)

    arguments = {"pattern": re.compile("a"), "counts": collections.Counter(), "by": "x"}
    stage = {"stage_type": Replace, "engine_args": arguments | {"choose": lambda by: by.upper()}}
    with Omni([stage], overrides=["Replace.engine_args.by=y"]) as omni:
        assert values(run(omni, "cat")) == [("cYAt", 0)]
        omni.reload("Replace", by="z", counts={"unseen": 5})
        assert values(run(omni, "cat")) == [("cZAt", 5)]


@pytest.mark.models
def test_each_rank_of_a_group_gets_the_closure():
    weight = 10

    def total(number):
        import torch

        torch.distributed.all_reduce(summed := torch.tensor(number * weight))
        return summed.item()

    with Omni([{"stage_type": total, "runtime": {"group_size": 2, "devices": "cpu"}}]) as omni:
        assert values(run(omni, [3])) == [60]


def test_an_inline_stage_uses_the_callers_own_objects():
    seen, lock = [], threading.Lock()

    def note(text, into):
        with lock:
            into.append(text)
            seen.append(text)

    async def main():
        stage = {"stage_type": note, "engine_args": {"into": queue}}
        async with AsyncOmni({"stage_args": [stage]}, worker_backend="inline") as omni:
            assert [out.error async for out in omni.generate("a")] == [None]

    queue = collections.deque()
    asyncio.run(main())
    assert seen == list(queue) == ["a"]


def test_captured_secrets_stay_out_of_errors():
    password, headers = "correct-horse-9", {"Authorization": "Bearer battery-staple-8"}
    held = "sk4f9Zq81LmXw02Rt7Yb"

    @dataclasses.dataclass
    class Account:
        api_key: str

    account = Account("open-sesame-77")

    def leak(text):
        raise ValueError(f"{password} {headers['Authorization'][7:]} {held} {account.api_key}")

    with Omni([leak]) as omni:
        [output] = run(omni, "a")
    assert output.error.message == "stage 0 (leak): ValueError: " + " ".join(["<hidden>"] * 4)


def test_another_version_of_python_can_import_a_function_but_not_run_a_lambda(monkeypatch):
    monkeypatch.setattr("orchestrator.wire.unpickling.PYTHON", "cpython 3.4")
    runtime = {"python": sys.executable}  # It does not get this process's sys.path.
    with pytest.raises(ConfigError, match=r"compiled by cpython 3\.4.*move the code to a module"):
        Omni([{"stage_type": lambda text: text, "runtime": runtime}])
    with Omni([{"stage_type": toy_stages.same, "runtime": runtime}]) as omni:
        assert values(run(omni, "a")) == ["a"]


def test_enums_are_plain_json_and_compare_as_before_where_their_class_is_missing(tmp_path):
    class Mood(str, enum.Enum):
        GLAD = "glad"

    members = [Mood.GLAD, enum.IntEnum("Level", "LOW").LOW, enum.Enum("Size", {"BIG": 2.5}).BIG]
    (file := tmp_path / "look.py").write_text(
        "def look(given):\n    return given, [each in ('glad', 1, 2.5) for each in given]"
    )
    with Omni([f"{file}:look"]) as omni:
        [(returned, equal)] = values(run(omni, [{"prompt": members}]))
    assert all(map(operator.is_, returned, members)) and equal == [True, True, False]
    assert [(type(each), each) for each in to_json(returned)] == [
        (str, "glad"),
        (int, 1),
        (float, 2.5),
    ]


def test_a_partial_of_a_class_is_refused():
    with pytest.raises(ConfigError, match="Give its arguments as engine_args"):
        Omni([functools.partial(Stage)], worker_backend="inline")


PROGRAM = """
import dataclasses, enum, functools, threading, typing
import beside
from orchestrator import Omni

print("started")

class Mood(str, enum.Enum):
    GLAD = "glad"

class Span(typing.NamedTuple):
    start: int

@dataclasses.dataclass
class Question:
    text: str
    @functools.cached_property
    def loud(self): return self.text.upper()

@dataclasses.dataclass(frozen=True, slots=True)
class Answer:
    text: str
    mood: Mood
    span: Span
    def marked(self): return dataclasses.replace(self, text=self.text + "!")

@functools.cache
def lock():
    return threading.Lock()

def answer(question):
    with lock():
        return Answer(beside.twice(question.loud), Mood.GLAD, Span(1))

def check(found):
    assert type(found) is Answer and found.mood is Mood.GLAD
    return found

with Omni([answer, lambda found: found.marked(), check]) as omni:
    [output] = omni.generate(Question("a"), use_tqdm=False)
assert output.value == Answer("AA!", Mood.GLAD, Span(1)), output
assert output.value.mood is Mood.GLAD and type(output.value.span) is Span
"""


@pytest.mark.parametrize("way", ["script", "-c"])
def test_an_unguarded_program_runs_once_and_gets_its_own_classes_back(tmp_path, way):
    (tmp_path / "beside.py").write_text("def twice(text):\n    return text * 2")
    (tmp_path / "program.py").write_text(PROGRAM)
    words, folder = (
        ([tmp_path / "program.py"], "/") if way == "script" else ([way, PROGRAM], tmp_path)
    )
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n", "")
