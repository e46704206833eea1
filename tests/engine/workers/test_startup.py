"""The start: its order, its time limits, and what a user is told when it fails."""

import os
import shutil
import sys
import time
import venv
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import chain_stages
import psutil
import pytest

from orchestrator import ConfigError, Omni, StartupError
from support import ROOT, gone, run, stage, until, values, workers

chain = partial(stage, file=chain_stages.__file__)
LIMIT_S = 3  # A time limit that a toy worker meets, even on a busy machine.


@pytest.fixture
def lifelike(life):
    def make(name, kind="Lifelike", runtime=None, **orders):
        arguments = {"folder": life.folder, **orders}
        return chain(kind, name=name, engine_args=arguments, runtime=runtime or {})

    return make


@pytest.fixture
def refused(write_pipeline):
    """Returns the error of a start that must fail, once it is sure that no worker is left."""

    def attempt(kind, *stages, **keywords):
        before = set(psutil.Process().children())
        with pytest.raises(kind) as caught:
            Omni(write_pipeline(*stages), **keywords).close()
        assert set(psutil.Process().children()) <= before
        return caught.value

    return attempt


def test_stages_load_side_by_side_and_warm_up_before_the_first_request(start, lifelike, life):
    omni = start(lifelike("a", init="meet"), lifelike("b", init="meet"))
    assert life.steps() == ["init", "init", "warmup", "warmup"]
    assert life.pids() == {workers(omni, 0)[0]["pid"], workers(omni, 1)[0]["pid"]}
    assert len(life.pids() - {os.getpid()}) == 2
    assert [workers(omni, position)[0]["state"] for position in (0, 1)] == ["ready", "ready"]


@pytest.mark.parametrize(
    ("orders", "causes"),
    [
        ({"init": "raise"}, ["RuntimeError: no luck in init", "chain_stages.py"]),
        ({"warmup": "raise"}, ["RuntimeError: no luck in warmup", "chain_stages.py"]),
        ({"init": "exit"}, ["code 7", "the last words"]),
        ({"init": "segv"}, ["SIGSEGV"]),
    ],
    ids=["constructor", "warmup", "exit", "crash"],
)
def test_a_failed_start_gives_its_cause_without_waiting_for_siblings(
    refused, lifelike, orders, causes
):
    stages = lifelike("endless", init="sleep"), lifelike("culprit", **orders)
    error = refused(StartupError, *stages, init_timeout=3600)
    assert error.stage_id == 1
    for part in ("culprit", *causes):
        assert part in str(error)
    assert str(ROOT / "orchestrator") not in error.traceback


def test_stages_that_were_constructed_are_closed_when_the_start_fails(refused, lifelike, life):
    refused(StartupError, lifelike("fine", warmup="meet"), lifelike("culprit", warmup="raise"))
    assert life.steps().count("close") == 2


@pytest.mark.parametrize("backend", ["multi_process", "inline"])
def test_a_stage_that_blames_its_arguments_shows_no_traceback(refused, lifelike, backend):
    error = refused(ConfigError, lifelike("picky", init="refuse"), worker_backend=backend)
    assert "picky" in str(error)
    assert str(error).endswith("there is no such model. Check its name.")
    assert "\n" not in str(error)


@pytest.mark.parametrize("limit", ["init_timeout", "stage_init_timeout"])
def test_a_stage_that_outlasts_a_time_limit_is_named(refused, lifelike, life, limit):
    stages = lifelike("quick"), lifelike("endless", init="children")
    error = refused(StartupError, *stages, **{limit: LIMIT_S})
    assert f" {limit} " in str(error)
    assert "endless" in str(error)
    assert "quick" not in str(error)
    assert error.stage_id == 1
    assert all(map(gone, life.pids()))


@pytest.mark.parametrize("limit", ["init_timeout", "stage_init_timeout"])
def test_an_import_that_hangs_counts_toward_the_limits(refused, tmp_path, limit):
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(3600)")
    error = refused(StartupError, {"stage_type": "stuck.py:Stuck"}, **{limit: 0.3})
    assert f" {limit} " in str(error)


def test_an_interpreter_that_hangs_counts_toward_the_stages_limit(refused, tmp_path):
    python = write_wrapper(tmp_path, "exec sleep 3600")
    stuck = chain("same", runtime={"python": python})
    error = refused(StartupError, stuck, stage_init_timeout=0.3, init_timeout=20)
    assert "stage_init_timeout" in str(error)


def test_models_are_fetched_once_before_any_load_and_outside_the_limits(start, lifelike, life):
    seconds = LIMIT_S + 1
    omni = start(
        lifelike("other"),
        lifelike("fetcher", "Downloader", {"num_replicas": 2}, weights=seconds),
        keywords={"init_timeout": LIMIT_S, "stage_init_timeout": LIMIT_S},
    )
    assert life.steps()[0] == "fetch"
    assert sorted(life.steps()[1:]) == ["init"] * 3 + ["warmup"] * 3
    assert values(run(omni, ["x"] * 200)) == [f"/cache/{seconds}"] * 200


@pytest.mark.parametrize(("weights", "kind"), [("refuse", ConfigError), ("raise", StartupError)])
def test_a_failed_download_loads_nothing(refused, lifelike, life, weights, kind):
    error = refused(kind, lifelike("other"), lifelike("fetcher", "Downloader", weights=weights))
    assert "fetcher" in str(error)
    assert life.steps() == ["fetch"]


@pytest.mark.parametrize(
    ("keys", "keywords", "wrong", "right"),
    [
        ({"final_ouput": True}, {}, "final_ouput", "final_output"),
        ({"runtime": {"max_batchsize": 2}}, {}, "max_batchsize", "max_batch_size"),
        ({"engine_args": {"sufix": "?"}}, {}, "sufix", "suffix"),
        ({}, {"sufix": "?"}, "sufix", "suffix"),
        ({}, {"overrides": ["shout.engine_args.sufix=?"]}, "sufix", "suffix"),
        ({}, {"init_timout": 5}, "init_timout", "init_timeout"),
        ({}, {"worker_backend": "inlin"}, "inlin", "inline"),
    ],
    ids=["key", "runtime", "engine_args", "keyword", "override", "own keyword", "backend"],
)
def test_a_typo_is_refused_by_name_before_anything_loads(
    refused, lifelike, life, keys, keywords, wrong, right
):
    stages = lifelike("fetcher", "Downloader", weights="w"), chain("shout", **keys)
    message = str(refused(ConfigError, *stages, **keywords))
    assert wrong in message
    assert f"'{right}'" in message
    assert life.steps() == []


@pytest.mark.parametrize("value", [0, -1, "soon", float("nan"), True])
@pytest.mark.parametrize("limit", ["init_timeout", "stage_init_timeout"])
def test_a_time_limit_must_be_a_positive_number(refused, limit, value):
    assert limit in str(refused(ConfigError, chain("same"), **{limit: value}))


def test_a_wrong_default_parameter_fails_the_start_and_not_each_request(refused):
    error = refused(ConfigError, chain("Teller", default_sampling_params={"temperature": -1}))
    assert "temperature" in str(error)


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("def Mine(x) return", StartupError, "SyntaxError"),
        ("import no_such_package", ConfigError, "no_such_package"),
        ("def Mime(x): return x", ConfigError, "Did you mean 'Mime'"),
        ("Mine = 3", ConfigError, "not a function"),
        ("class Mine: pass", ConfigError, "Stage"),
        ("from orchestrator import Stage\nclass Mine(Stage): pass", ConfigError, "process"),
        (
            "from orchestrator import Stage\nclass Mine(Stage):\n"
            "    async def process_batch(self, requests): pass",
            ConfigError,
            "async",
        ),
        ("def Mine(x, size): return x", ConfigError, "size"),
        ("import sys\nsys.exit('usage: mine.py FILE')", StartupError, "usage: mine.py FILE"),
    ],
    ids=["syntax", "import", "name", "number", "class", "empty", "async", "required", "exits"],
)
def test_a_mistake_in_a_stages_file_is_named(refused, tmp_path, source, kind, cause):
    (tmp_path / "mine.py").write_text(source)
    message = str(refused(kind, {"stage_type": "mine.py:Mine"}))
    assert cause in message
    assert str(ROOT / "orchestrator") not in message


def test_a_worker_of_another_protocol_is_refused(script, write_pipeline, tmp_path):
    """As when omni-run is upgraded under a running program."""
    shutil.copytree(ROOT / "orchestrator", tmp_path / "orchestrator")
    program = script(
        """
        from orchestrator import Omni, StartupError
        from orchestrator.wire import messages

        assert messages.__file__.startswith(os.getcwd())
        with open(messages.__file__, "a") as source:
            source.write("PROTOCOL += 1000\\n")
        try:
            Omni(sys.argv[1])
        except StartupError as error:
            print(messages.PROTOCOL + 1000, error, sep="\\n")
        """,
        arguments=[write_pipeline(chain("same"))],
    )
    theirs, message = program.finish().splitlines()
    assert f"protocol {theirs}" in message


def test_a_temporary_folder_with_a_very_long_name_is_no_obstacle(start, tmp_path, monkeypatch):
    (folder := tmp_path / ("long " * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert values(run(start(chain("shout")), "a")) == ["A!"]


# Another interpreter.


def write_wrapper(folder, line):
    path = folder / "wrapper"
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return str(path)


def make_venv(folder, *packages):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for package in packages:
        source = Path(find_spec(package).origin).parent
        for each in (source, *source.parent.glob(f"*{package}.libs")):
            (site / each.name).symlink_to(each)
    return str(folder / "bin" / "python"), site


def test_a_stage_can_have_a_venv_of_its_own(start, tmp_path):
    python, site = make_venv(tmp_path / "other", "zmq", "msgspec")
    (site / "only_there.py").write_text(
        "import importlib.util, sys\n"
        "def look(data):\n"
        "    return data, sys.prefix, importlib.util.find_spec('pytest')\n"
    )
    omni = start({"stage_type": "only_there:look", "runtime": {"python": python}})
    large = os.urandom(1_000_000)
    assert values(run(omni, [large])) == [(large, str(tmp_path / "other"), None)]


@pytest.mark.parametrize(("has", "lacks"), [((), "msgspec pyzmq"), (("msgspec",), "pyzmq")])
def test_a_venv_without_our_packages_gets_the_install_command(refused, tmp_path, has, lacks):
    python, _ = make_venv(tmp_path / "bare", *has)
    message = str(refused(StartupError, chain("same", runtime={"python": python})))
    assert f"{python} -m pip install {lacks}" in message
    assert "Traceback" not in message


def test_an_interpreter_that_is_not_there_is_named(refused):
    error = refused((ConfigError, StartupError), chain("same", runtime={"python": "/no/python"}))
    assert "/no/python" in str(error)


@pytest.mark.parametrize("how", ["exec", ""], ids=["exec", "as a child"])
def test_a_wrapper_script_can_stand_for_the_interpreter(start, lifelike, life, tmp_path, how):
    python = write_wrapper(tmp_path, f"export WRAPPED=yes; {how} '{sys.executable}' \"$@\"; exit")
    omni = start(lifelike("a", runtime={"python": python}), chain("environment"))
    assert values(run(omni, [{"prompt": ["WRAPPED"]}])) == [{"WRAPPED": None}]
    (pid,) = life.pids()
    assert psutil.Process(pid).environ()["WRAPPED"] == "yes"
    omni.close()
    until(lambda: gone(pid), "the worker to end")
    assert life.steps()[-1] == "close"


# Idling.


@pytest.mark.slow
def test_an_idle_engine_uses_under_1_percent_of_a_core(script, write_pipeline):
    stages = chain("same"), chain("each"), chain("Numberer", async_chunk=True)
    timed = chain("same", runtime={"timeout_s": 60})
    inline = chain("same", runtime={"process": False})
    program = script(
        """
        from orchestrator import Omni
        omni = Omni(sys.argv[1])
        outputs = omni.generate([{"prompt": ["a", bytes(1_000_000)]}] * 20)
        print("idle", all(out.error is None for out in outputs))
        sys.stdin.read()
        """,
        arguments=[write_pipeline(*stages, timed, inline)],
    )
    program.until_printed("idle True")
    everyone = [psutil.Process(pid) for pid in (program.process.pid, *program.descendants())]

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in everyone)

    before = cpu_seconds()
    time.sleep(10)
    assert cpu_seconds() - before < 0.1
    program.finish()
