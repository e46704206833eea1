import logging
import multiprocessing
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from orchestrator import ConfigError, EngineDeadError, Omni, StartupError
from orchestrator.engine.cluster_options import pipeline_arguments
from orchestrator.transport.tcp_port import TcpPort
from support import (
    PATIENCE_S,
    STAGE_FOLDER,
    gone,
    kill_worker,
    linux_only,
    log,
    ref,
    run,
    scripted,
    stage,
    until,
    until_idle,
    values,
    workers,
)
from support.cluster import APART, TOKEN, impatient
from support.group import group, notes, pids

CONTROL = STAGE_FOLDER / "control_stages.py"


def states(omni, position=1):
    return [each["state"] for each in workers(omni, position)]


@pytest.fixture
def chain(write_pipeline, tmp_path):
    """Its ends run in the master itself, which spares each test the start of two workers."""
    first, last = (stage("same", name=name, runtime={"process": False}) for name in ("a", "z"))
    return write_pipeline(first, scripted("Scripted", tmp_path), last)


@pytest.fixture
def joined(chain, master, headless):
    """A master of stages 0 and 2, and a headless worker for stage 1."""

    def start(env=APART, **keywords):
        port, starting = master(chain, stage_id=[0, 2], **keywords)
        worker = headless(chain, 1, port, env=env)
        return starting.result(), worker, port

    return start


@pytest.mark.parametrize(("env", "route"), [(APART, "tcp"), ({}, "shared memory")])
def test_values_cross_equal_by_the_route_that_the_hosts_have(joined, caplog, env, route):
    caplog.set_level(logging.INFO, "omni_run")
    omni, _, _ = joined(env, overrides=["*.runtime.process=true"])
    assert f"large payloads go by {route}" in caplog.text
    noise = np.random.default_rng(0).integers(0, 255, 2**23 + 1, np.uint8)
    value = [noise, "é" * 200_000, noise[:70_001], noise[:5], list(range(100_000))]
    for out in run(omni, [{"prompt": value, "name": "big"}] * 3):
        assert all(np.array_equal(a, b) for a, b in zip(out.value, value, strict=True))
    [[echoed]] = omni.collective_rpc(lambda stage, x: x, args=(noise,), stage_ids=1)
    assert np.array_equal(echoed, noise)
    assert values(run(omni, [str(n) for n in range(500)])) == [str(n) for n in range(500)]
    until_idle(omni)
    assert omni.status()["master"]["dropped"] == 0


BOXES = """
from dataclasses import dataclass

@dataclass
class Box:
    text: str

def pack(text):
    return Box(text)

def repack(box):
    assert type(box) is Box
    return Box(box.text + "!")
"""


def test_a_class_is_the_same_in_a_copy_of_the_pipeline_at_another_path(master, headless, tmp_path):
    for folder in (here := tmp_path / "here", there := tmp_path / "there"):
        folder.mkdir()
        (folder / "boxes.py").write_text(BOXES)
        (folder / "boxes.yaml").write_text(
            "stage_args: [{stage_type: boxes.py:pack}, {stage_type: boxes.py:repack},"
            " {stage_type: boxes.py:repack, name: again}]"
        )
    port, starting = master(here / "boxes.yaml", stage_id=[0, 2])
    headless(there / "boxes.yaml", 1, port, env=APART)
    [box] = values(run(starting.result(), "a"))
    assert box.text == "a!!"


def test_streams_cross_in_both_directions_and_a_full_pool_sends_inline(
    write_pipeline, master, headless, tmp_path
):
    echo = scripted("Echo", tmp_path, tag="echo", async_chunk=True)
    stages = [scripted("Counter", tmp_path), echo, {**echo, "name": "again"}]
    pipeline = write_pipeline(*stages, runtime={"shm_limit": "1MiB"})
    port, starting = master(pipeline, stage_id=[0, 2])
    headless(pipeline, 1, port, env=APART)
    for out in run(starting.result(), [{"count": 40, "size": 40_000}] * 4):
        assert [set(chunk) for chunk in out.value] == [{n} for n in range(40)]


def test_the_master_prints_a_command_without_secrets(write_pipeline, master, caplog):
    pipeline = write_pipeline("same", stage("suffix", engine_args={"end": "!"}))
    settings = ["suffix.engine_args.end=it's", "suffix.runtime.env.HF_TOKEN=hunter2"]
    port, starting = master(pipeline, overrides=settings, init_timeout=0.5)
    with pytest.raises(StartupError, match=r"no worker for stage 1 \(suffix\) joined within"):
        starting.result()
    assert "waiting for stage 1 (suffix)" in caplog.text
    assert f"omni-run {pipeline} --set 'suffix.engine_args.end=it'\"'\"'s' --set" in caplog.text
    assert f"--stage-id 1 --omni-master-address 127.0.0.1 --omni-master-port {port}" in caplog.text
    assert TOKEN not in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        *("a.engine_args.tokenizer=gpt2", "a.default_sampling_params.max_tokens=null"),
        *("a.engine_args.eos_token=</s>", "a.engine_args.keyword=sky", "a.engine_args.key=text"),
        *("a.engine_args.api_key=${oc.env:KEY}", "keys.engine_args={token: '${oc.env:KEY}'}"),
        *("a.engine_args.api_key=@", "a.runtime.env.HF_TOKEN=@", "a.engine_args.password=@"),
        *("a.engine_args={n: 1, api_key: @, m: 2}", "a.engine_args.url=http://h/v1?key=@&n=1"),
    ],
)
def test_the_printed_command_hides_secrets_and_nothing_else(setting):
    _, shown = pipeline_arguments(None, None, [setting.replace("@", "1234567")])
    assert shown == setting.replace("@", "YOUR_SECRET")


def test_the_printed_command_gives_the_worker_the_masters_group_size(
    write_pipeline, master, caplog, tmp_path
):
    (code := tmp_path / "split.py").write_text("def split(x, tensor_parallel_size=1): return x")
    pipeline = write_pipeline(stage("split", code))
    _, starting = master(pipeline, stage_id=[], tensor_parallel_size=2, init_timeout=0.1)
    assert isinstance(starting.exception(), StartupError)
    assert f"omni-run {pipeline} --tensor-parallel-size 2 --headless" in caplog.text


def test_a_worker_may_start_first_and_rejoins_a_restarted_master(joined, chain, tmp_path):
    omni, worker, port = joined()
    pid = workers(omni, 1)[0]["pid"]
    omni.close()
    worker.until_it_says("waiting for the master", times=2)
    assert gone(pid)
    with Omni(chain, stage_id=[0, 2], omni_master_port=port) as omni:
        assert values(run(omni, "a")) == ["a"]


def test_a_worker_outlives_a_master_that_is_killed(chain, headless, tmp_path):
    flags = ["--stage-id", "0", "--stage-id", "2", "-omp", "0", "-o", str(tmp_path / "out")]
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "held", "do": "gate open"}')
    command = [sys.executable, "-m", "orchestrator", chain, str(prompts), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as killed:
        try:
            port = next(line for line in killed.stderr if "--headless" in line).split()[-1]
            worker = headless(chain, 1, port, env=APART)
            until(lambda: log(tmp_path))
            [pid] = (each.pid for each in worker.family() if "boot.py" in str(each.cmdline()))
        finally:
            killed.kill()
    worker.until_it_says("waiting for the master", times=2)
    assert gone(pid)
    (tmp_path / "open").touch()
    command[command.index("-omp") + 1] = port
    subprocess.run(command, check=True, timeout=PATIENCE_S)
    assert '"held"' in (tmp_path / "out" / "results.jsonl").read_text()
    assert TOKEN not in (tmp_path / "out" / "run.json").read_text()


def test_a_crash_restarts_the_stage_on_its_host_and_says_why(joined):
    omni, worker, _ = joined()
    prompts = ["a", {"prompt": "b", "do": "once exit"}, {"prompt": "c", "do": "exit"}, "d"]
    outputs = run(omni, prompts)
    assert values(outputs) == ["a", "b", "worker_died", "d"]
    assert "exited with code 3" in outputs[2].error.message
    assert "about to exit" not in outputs[2].error.message and "about to exit" in worker.said


def test_more_workers_take_load_and_sigterm_drains_one(joined, headless, chain, tmp_path):
    omni, first, port = joined()
    with ThreadPoolExecutor() as threads:
        held = threads.submit(run, omni, {"prompt": "held", "do": "gate open"})
        until(lambda: log(tmp_path))
        headless(chain, 1, port, env=APART)
        assert values(run(omni, ["a", "b"])) == ["a", "b"]
        first.process.terminate()
        first.until_it_says("finishing its requests")
        assert values(run(omni, "c")) == ["c"] and first.process.poll() is None
        (tmp_path / "open").touch()
        assert values(held.result()) == ["held"]
    assert first.status() == 0 and log(tmp_path).count("do held") == 1
    assert states(omni) == ["ready"]


def test_a_vanished_workers_requests_wait_for_a_replacement(joined, headless, chain, tmp_path):
    omni, worker, port = joined()
    with ThreadPoolExecutor() as threads:
        held = threads.submit(run, omni, [{"prompt": "held", "do": "gate open"}, "next"])
        until(lambda: log(tmp_path))
        family = worker.family()
        worker.close()
        until(lambda: states(omni) == ["dead"] and all(gone(each.pid) for each in family))
        (tmp_path / "open").touch()
        headless(chain, 1, port, env=APART)
        assert values(held.result()) == ["held", "next"]
    assert workers(omni, 1)[0]["restarts"] == 1


def test_the_wait_for_a_replacement_is_bounded_and_a_late_one_still_serves(
    write_pipeline, headless
):
    pipeline = write_pipeline("same")
    with socket.socket() as placeholder:  # Holds a free port, so that the worker can start first.
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        worker = headless(pipeline, 0, port := placeholder.getsockname()[1])
        worker.until_it_says("waiting for the master")
        omni = Omni(pipeline, stage_id=[], omni_master_port=port, init_timeout=5)
    with omni:
        worker.process.terminate()
        assert worker.status() == 0
        [out] = run(omni, "a")
        assert out.error.code == "worker_died" and "none joined within" in out.error.message
        with pytest.raises(EngineDeadError):
            omni.check_health()
        headless(pipeline, 0, port)
        until(lambda: states(omni, 0) == ["ready"])
        omni.check_health()
        assert values(run(omni, "b")) == ["b"]


def test_a_frozen_host_is_noticed_and_its_late_answers_are_dropped(
    joined, headless, chain, tmp_path
):
    omni, frozen, port = joined()
    with ThreadPoolExecutor() as threads:
        held = threads.submit(run, omni, {"prompt": "held", "do": "gate open"})
        until(lambda: log(tmp_path))
        for process in (family := frozen.family()):
            process.suspend()
        try:
            with impatient():
                until(lambda: states(omni) == ["dead"], "the master to notice")
            headless(chain, 1, port, env=APART)
            (tmp_path / "open").touch()
            assert values(held.result()) == ["held"]
        finally:
            for process in family:
                process.resume()
    until(lambda: states(omni) == ["ready", "ready"], "it to rejoin")
    assert values(run(omni, list("abcd"))) == list("abcd")
    frozen.close()
    until(lambda: states(omni) == ["ready"], "the place of a spare that was killed to go")
    assert values(run(omni, "e")) == ["e"]


@pytest.mark.models
def test_a_group_runs_on_its_host_and_is_restarted_whole(
    write_pipeline, master, headless, tmp_path
):
    pipeline = write_pipeline(group("Calls", tmp_path))
    port, starting = master(pipeline, stage_id=[], init_timeout=120)
    worker = headless(pipeline, 0, port, env=APART)
    omni = starting.result()
    assert values(run(omni, [1, 2])) == [1 + 2, 2 + 4]
    ranks = pids(omni)
    assert len(ranks) == 2 and set(ranks) < {each.pid for each in worker.family()}
    kill_worker(omni, 0, 1)
    assert all(map(gone, ranks)) and values(run(omni, 3)) == [3 + 6]
    worker.process.terminate()
    assert worker.status() == 0
    assert notes(tmp_path, 0)[-1] == notes(tmp_path, 1)[-1] == "close"


def test_a_joiner_catches_up_and_reads_its_own_environment(
    write_pipeline, master, headless, tmp_path, monkeypatch
):
    arguments = {"folder": str(tmp_path), "weight": "${oc.decode:${oc.env:WEIGHT}}"}
    pipeline = write_pipeline("same", stage("Model", CONTROL, engine_args=arguments))
    monkeypatch.setenv("WEIGHT", "2")
    port, starting = master(pipeline)
    headless(pipeline, 1, port, env={"WEIGHT": "3"})
    omni = starting.result()
    assert values(run(omni, 1)) == [3]
    omni.reload(1, weight=4)
    assert values(run(omni, 1)) == [4]
    omni.collective_rpc("set_weight", args=(5,), replay="weights")
    omni.sleep()
    headless(pipeline, 1, port, env=APART)
    until(lambda: states(omni) == ["sleeping"] * 2)
    kill_worker(omni, 1)
    omni.wake_up()
    assert [each["weight"] for each in omni.collective_rpc("state")[1]] == [5, 5]


def test_a_wrong_graph_stage_or_secret_is_refused_where_it_can_be_mended(
    joined, headless, chain, caplog
):
    omni, _, port = joined()
    wrong = {
        "Scripted.engine_args.tag": headless(chain, 1, port, "--set", "1.engine_args.tag=other"),
        "no stage has the id 7": headless(chain, 7, port),
        "does not accept this secret": headless(chain, 1, port, env={"OMNI_RUN_TOKEN": "guess"}),
    }
    for reason, worker in wrong.items():
        assert worker.status() == 2 and reason in worker.said and "Traceback" not in worker.said
    assert omni.status()["master"]["refused"] >= 3 and "was refused" in caplog.text
    assert states(omni) == ["ready"] and values(run(omni, "a")) == ["a"]


def test_a_stage_that_cannot_start_is_reported_on_both_sides(chain, master, headless, tmp_path):
    (tmp_path / "broken-do").touch()
    port, starting = master(chain, stage_id=[0, 2])
    worker = headless(chain, 1, port)
    with pytest.raises(StartupError, match=r"worker 0 on .* did not start.*the weights are gone"):
        starting.result()
    assert worker.status() == 1 and "the weights are gone" in worker.said


def test_a_spare_worker_that_cannot_start_does_not_end_the_start(
    write_pipeline, master, headless, tmp_path, caplog
):
    (code := tmp_path / "picky.py").write_text(
        "import os\nassert 'BROKEN' not in os.environ, 'a bad host'\ndef same(x): return x"
    )
    pipeline = write_pipeline(stage("same", code), "same")
    port, starting = master(pipeline)
    spare = headless(pipeline, 0, port, env={"BROKEN": "1"})
    assert spare.status() == 1 and "a bad host" in spare.said
    headless(pipeline, 1, port)
    assert values(run(starting.result(), "a")) == ["a"]
    assert "goes on without it" in caplog.text


def test_without_a_token_a_private_file_is_made_and_shared(joined, monkeypatch, tmp_path):
    monkeypatch.delenv("OMNI_RUN_TOKEN")
    omni, worker, port = joined()
    file = tmp_path / "config" / "omni-run" / "token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    shown = worker.said + str([each.cmdline() for each in worker.family()]) + str(omni.status())
    assert file.read_text().strip() not in shown
    listening = [c.laddr for c in psutil.Process().net_connections() if c.laddr.port == port]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    worker.process.send_signal(signal.SIGINT)
    assert worker.status() == 130


def test_wrong_keywords_are_refused(chain, tmp_path, monkeypatch):
    wrong = [
        ({"stage_id": 0}, "stage_id needs omni_master_port"),
        ({"omni_master_port": "80"}, "a number from 0 to 65535"),
        ({"omni_master_port": 0, "omni_master_address": "tcp://x"}, "a host's name or address"),
        ({"omni_master_port": 0, "stage_id": "Scriptd"}, "Did you mean 'Scripted'"),
    ]
    for keywords, message in wrong:
        with pytest.raises(ConfigError, match=message):
            Omni(chain, **keywords)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigError, match="in use"),
    ):
        Omni(chain, omni_master_port=taken.getsockname()[1])
    monkeypatch.delenv("OMNI_RUN_TOKEN")
    (file := tmp_path / "config" / "omni-run" / "token").parent.mkdir(parents=True)
    file.write_text("known to all")
    file.chmod(0o644)
    with pytest.raises(ConfigError, match="chmod 600"):
        Omni(chain, omni_master_port=0)


@pytest.mark.parametrize("on_the_prompt", [False, True])
def test_a_prompt_crosses_the_network_once_for_all_its_items(
    write_pipeline, master, headless, monkeypatch, on_the_prompt
):
    same = stage("same", runtime={"process": False})
    each = stage("same", name="each", for_each=True)
    pipeline = write_pipeline(*([each, same] if on_the_prompt else [same, each]))
    port, starting = master(pipeline, stage_id=int(on_the_prompt))
    headless(pipeline, int(not on_the_prompt), port, env=APART)
    omni, sent, send = starting.result(), [], TcpPort.send
    monkeypatch.setattr(TcpPort, "send", lambda *args: sent.append(len(args[2])) or send(*args))
    items = list(range(100))
    assert values(run(omni, {"prompt": items, "document": "x" * 10**6})) == [items]
    assert 10**6 < sum(sent) < 3 * 10**6
    until_idle(omni)


@linux_only
def test_a_forked_child_does_not_keep_the_port(write_pipeline):
    pipeline = write_pipeline("same")
    with Omni(pipeline, omni_master_address="127.0.0.1", omni_master_port=0) as omni:
        port = omni.status()["master"]["port"]
        pool = multiprocessing.get_context("fork").Pool(1)
        pool.apply(int)  # It has started.
    with pool, Omni(pipeline, omni_master_address="127.0.0.1", omni_master_port=port) as omni:
        assert values(run(omni, "a")) == ["a"]


def test_loops_templates_and_drops_work_in_a_headless_worker(write_pipeline, master, headless):
    file = STAGE_FOLDER / "loop_stages.py"
    looping = stage(
        "drop_midway",
        file,
        input_template="{{ input }}{{ marks[round] }}",
        repeat={"until": ref("enough", file), "max_rounds": 3},
    )
    pipeline = write_pipeline(stage("same", runtime={"process": False}), looping)
    port, starting = master(pipeline)
    headless(pipeline, 1, port, env=APART)
    rows = [("abc", 2), ("abc", 9), ("axc", 3), ("a", 2)]
    outputs = run(starting.result(), [{"prompt": "", "marks": m, "rounds": n} for m, n in rows])
    assert values(outputs) == ["ab", "loop_limit", None, "invalid_request"]
    assert outputs[2].dropped == "saw x"
