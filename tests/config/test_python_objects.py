"""A pipeline written as Python lists and dicts: how it reads, and what is refused at once."""

import abc
import collections
import copy
import dataclasses
import functools
import sys
import threading
import types

import httpx
import msgspec
import pytest
import yaml

from orchestrator import ConfigError, Omni, Stage
from orchestrator.config import limits
from orchestrator.config.load import load_pipeline
from orchestrator.engine.cluster import shipping


def shout(text, **arguments):
    return text.upper()


class Counter(Stage):
    def process(self, request):
        return len(request.input)


class Tool:
    def __call__(self, text):
        return text

    def use(self, text):
        return text


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    monkeypatch.setattr("orchestrator.api.options.EngineClient", None)


def refusal(pipeline, **keywords):
    with pytest.raises(ConfigError) as caught:
        Omni(pipeline, **keywords)
    return str(caught.value)


def test_a_dict_is_the_file_and_a_list_its_stages(tmp_path):
    stages = ["asr", {"stage_type": "tts", "engine_args": {"voice": "amy"}}]
    (file := tmp_path / "file.yaml").write_text(yaml.safe_dump({"stage_args": stages}))
    expected = load_pipeline(file, overrides=["asr.runtime.threads=2"]).stages
    assert [stage.name for stage in expected] == ["asr", "tts"]
    assert expected[0].runtime.threads == 2 and expected[1].engine_args == {"voice": "amy"}
    for given in (stages, tuple(stages), {"stage_args": stages}):
        assert load_pipeline(given, overrides=["asr.runtime.threads=2"]).stages == expected


def test_default_names():
    given = [shout, Counter, lambda x: x, lambda x: x, functools.partial(shout), Tool(), Tool().use]
    names = [stage.name for stage in load_pipeline([*given, str.title]).stages]
    assert names == [
        "shout_0",
        "Counter",
        "lambda_2",
        "lambda_3",
        "shout_4",
        "Tool",
        "use",
        "title",
    ]


def test_the_callers_objects_are_left_as_they_were():
    arguments = {"nested": {"a": [1]}, "async_chunk": False}
    given = {"stage_args": [shout, {"stage_type": Counter, "engine_args": arguments}]}
    before = copy.deepcopy(given)
    overrides = ["Counter.engine_args.nested.a.0=2", "*.runtime.threads=1", "shout.stage_type=asr"]
    pipeline = load_pipeline(given, overrides=overrides)
    assert given == before
    assert pipeline.stages[1].engine_args["nested"] == {"a": [2]}
    assert list(pipeline.objects) == [1]


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "echo ${x:-1} \\${y} ${", "???"])
def test_text_is_never_interpolated(text):
    arguments = {"example": text, "examples": [{"answer": text}]}
    entry = {"stage_type": shout, "engine_args": arguments, "input_template": text}
    [stage] = load_pipeline([entry | {"default_sampling_params": {"stop": [text]}}]).stages
    assert (stage.engine_args, stage.input_template) == (arguments, text)
    assert stage.default_sampling_params == {"stop": [text]}


def test_an_argument_keeps_its_type():
    @dataclasses.dataclass
    class Settings:
        tool: Tool

    given = {"counts": collections.Counter("${"), "settings": Settings(Tool()), "pair": ("${", 1)}
    pipeline = load_pipeline([{"stage_type": shout, "engine_args": given}])
    assert all(pipeline.objects[0].values[f"engine_args.{k}"] is given[k] for k in given)


def holding_itself():
    arguments = {}
    arguments["again"] = arguments
    return arguments


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "stage_args: there are no stages"),
        ({"stages": [shout]}, "stages: unknown key 'stages'"),
        ([shout, {"stage_typ": shout}], "stage_args[1].stage_typ: unknown key"),
        ([{"runtime": {"threads": 0}}], "stage_args[0].runtime.threads: threads must be"),
        ([shout, 3], "stage_args[1]: this int can't be called"),
        ([{"stage_type": shout, "when": True}], "stage_args[0].when: this bool can't be called"),
        ([Counter()], "Give the class Counter itself"),
        (["voice"], "stage_args[0]: 'voice' is not a built-in stage type"),
        ([{"engine_args": holding_itself()}], "stage_args[0].engine_args.again: nested over 64"),
    ],
)
def test_a_mistake_names_its_entry_and_key(given, message):
    assert message in refusal(given)


def test_a_headless_master_is_refused():
    assert "omni_master_port needs a pipeline file" in refusal([shout], omni_master_port=0)


def test_what_cannot_be_pickled_is_named():
    client, lock = httpx.AsyncClient(), threading.Lock()

    def helper(url):
        return fetch, client.get(url)

    def fetch(url):
        return helper(url)

    class Base(Stage, abc.ABC):
        __slots__ = ("unused",)

        @staticmethod
        def make():
            return Locked()

        @property
        def guard(self):
            return Locked, lock

    class Locked(Base):
        pass

    class Row(msgspec.Struct):
        text: str

    tool = Tool()
    tool.guard = lock
    script = {"__name__": "__main__", "rows": (each for each in "ab")}
    exec("def read(text): return [next(rows) for _ in text]", script)
    for entry, message in [
        (
            fetch,
            "[0]: stage 0 (fetch) uses the variable 'client' (httpx.AsyncClient, through 'helper')",
        ),
        (script["read"], "the variable 'rows' (generator), which can't be pickled"),
        (Locked, "the variable 'lock' (_thread.lock, through 'guard')"),
        (tool.use, "the variable 'guard' (_thread.lock)"),
        (functools.partial(shout, held=[lock]), "the variable 'held' (_thread.lock)"),
        (
            {"stage_type": shout, "when": lambda v, p, a=lock: a},
            "[0].when: stage 0 (shout) uses the variable 'a'",
        ),
        (
            {"stage_type": shout, "engine_args": {"a": lock}},
            "[0].engine_args.a: stage 0 (shout) is given an object (_thread.lock)",
        ),
    ]:
        said = refusal([entry])
        assert message in said and "Make it in the worker" in said

    assert "@functools.cache\n    def get_client():" in refusal([fetch])

    def annotated(row: Row):
        return row

    for entry in (lambda text: Row(text), annotated):
        assert "Row), a msgspec.Struct, which can't be pickled" in refusal([entry])


def test_a_refusal_does_not_quote_the_object():
    class Connection:
        def __reduce__(self):
            raise TypeError("cannot pickle the connection of swordfish")

    connection = Connection()
    said = refusal([lambda text: connection])
    assert "'connection'" in said and "swordfish" not in said


def test_too_much_captured_data_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "PICKLED_BYTES", 2**20)
    small, index = bytes(100), bytes(2**20)
    said = refusal([lambda text: (small, index)])
    assert "the variable 'index' (bytes), over the limit of 1 MiB" in said


def test_only_code_and_named_files_are_shipped_from_a_notebooks_folder(tmp_path, monkeypatch):
    wanted = {"beside.py", "used/__init__.py", "used/more.py", "words.txt"}
    for name in (*wanted, "taxes.csv", "used/data.csv", "unused/other.py", ".hidden.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    monkeypatch.setitem(sys.modules, "used", used := types.ModuleType("used"))
    used.__file__ = str(tmp_path / "used/__init__.py")
    pipeline = load_pipeline([{"stage_type": shout, "engine_args": {"words_file": "words.txt"}}])
    assert set(shipping.pack(pipeline).files) == {str(tmp_path / name) for name in wanted}
