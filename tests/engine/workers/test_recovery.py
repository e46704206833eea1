"""Workers that die or hang."""

import errno
import os
import queue
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import zmq

from orchestrator import EngineDeadError
from support import (
    gone,
    kill_worker,
    linux_only,
    log,
    run,
    scripted,
    stage,
    until,
    until_idle,
    values,
    workers,
)


def until_restarted(omni, position, times):
    def back():
        worker = workers(omni, position)[0]
        return worker["state"] == "ready" and worker["restarts"] == times

    until(back, "the restart")


def test_a_crash_fails_no_request_and_shows_in_the_status(start, tmp_path):
    omni = start("same", scripted("Scripted", tmp_path), "upper")
    before = workers(omni, 1)[0]
    prompts = [{"prompt": f"p{i}", "do": "once exit" if i == 20 else ""} for i in range(50)]
    assert values(run(omni, prompts)) == [f"P{i}" for i in range(50)]
    after = workers(omni, 1)[0]
    assert (before["restarts"], after["restarts"], after["state"]) == (0, 1, "ready")
    assert after["pid"] != before["pid"]
    assert workers(omni, 0)[0]["restarts"] == workers(omni, 2)[0]["restarts"] == 0


@pytest.mark.parametrize("kind", ["Scripted", "ScriptedBatch"])
@pytest.mark.parametrize(
    ("action", "cause"),
    [("exit", ["code 3"]), ("sys.exit", ["code 4"]), ("segv", ["SIGSEGV"])],
)
def test_a_prompt_that_crashes_its_worker_fails_alone_and_never_uses_up_restarts(
    start, tmp_path, kind, action, cause
):
    omni = start(scripted(kind, tmp_path, runtime={"max_restarts": 0}))
    run(omni, ["warm"] * 500)
    outputs = run(omni, [{"prompt": i, "do": action if i in (7, 8) else ""} for i in range(20)])
    assert values(outputs) == ["worker_died" if i in (7, 8) else i for i in range(20)]
    for words in ("stage 0", *cause):
        assert words in outputs[7].error.message
    omni.check_health()


@pytest.mark.parametrize(("retries", "runs"), [(0, 1), (1, 2), (3, 4)])
def test_max_retries_counts_the_reruns(start, tmp_path, retries, runs):
    omni = start(scripted("Scripted", tmp_path, runtime={"max_retries": retries}))
    assert values(run(omni, {"prompt": "deadly", "do": "exit"})) == ["worker_died"]
    assert log(tmp_path) == ["do deadly"] * runs


def test_without_retries_nothing_runs_twice_and_only_one_request_is_lost(start, tmp_path):
    omni = start(scripted("Scripted", tmp_path, runtime={"max_retries": 0}))
    prompts = [{"prompt": i, "do": "exit" if i == 200 else ""} for i in range(300)]
    assert values(run(omni, prompts)) == ["worker_died" if i == 200 else i for i in range(300)]
    assert log(tmp_path) == [f"do {i}" for i in range(300)]


def test_an_output_outlives_its_worker_and_an_input_its_reader(start, tmp_path):
    omni = start("block", scripted("Scripted", tmp_path), "checksum")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, omni, {"prompt": 2**22, "do": "gate open"})
        until(lambda: log(tmp_path))
        for position in (0, 1):
            os.kill(workers(omni, position)[0]["pid"], signal.SIGKILL)
            until_restarted(omni, position, 1)
        (tmp_path / "open").touch()
        assert values(call.result()) == [14 + 2**22]
    until_idle(omni)


@pytest.mark.parametrize("dying", ["do", "echo"])
def test_a_stream_is_rerun_without_repeating_a_chunk(start, tmp_path, dying):
    echo = scripted("Echo", tmp_path, "echo", async_chunk=True)
    omni = start(scripted("Counter", tmp_path), echo)
    deadly = {"count": 600, "at": 300, "echo_at": 300, dying: "once exit"}
    whole = "".join(f"{number} " for number in range(600))
    assert values(run(omni, [{"count": 600}, deadly, {"count": 600}])) == [whole] * 3


def test_a_reader_that_dies_gets_the_very_text_that_the_caller_got(start, tmp_path):
    echo = scripted("Echo", tmp_path, async_chunk=True, final_output=True)
    omni = start(stage("Unique", final_output=True), echo)
    outputs = run(omni, {"prompt": "p", "do": "gate open", "echo_at": 3}, py_generator=True)
    text = next(outputs).value
    until(lambda: log(tmp_path))
    os.kill(workers(omni, 1)[0]["pid"], signal.SIGKILL)
    until_restarted(omni, 1, 1)
    (tmp_path / "open").touch()
    assert values(outputs) == [text]


def test_a_stream_that_has_reached_the_caller_fails_instead(start, tmp_path):
    omni = start(scripted("Counter", tmp_path))
    stream = omni.stream({"at": 1, "do": "gate never"})
    assert next(stream).delta == "0 "
    kill_worker(omni)
    (last,) = stream
    assert last.error.code == "worker_died" and "reached the caller" in last.error.message


def test_a_streamed_prompt_fails_instead(start, tmp_path):
    omni = start(scripted("Echo", tmp_path))
    (output,) = run(omni, {"prompt": iter("abc"), "do": "once exit"})
    assert output.error.code == "worker_died" and "streamed" in output.error.message


def test_a_stage_that_blocks_times_out_and_one_that_yields_is_left_alone(start, tmp_path):
    omni = start(scripted("Counter", tmp_path, runtime={"timeout_s": 1}))
    hung = workers(omni, 0)[0]["pid"]
    blocked, slow = run(omni, [{"do": "hang"}, {"count": 15, "pause": 0.1}])
    assert (blocked.error.code, blocked.error.stage_id) == ("timeout", 0)
    assert slow.value.split() == [str(number) for number in range(15)]
    assert gone(hung) and workers(omni, 0)[0]["restarts"] == 1


@pytest.mark.parametrize(
    ("kind", "hang"),
    [("Scripted", "hang"), ("Scripted", "hang-with-gil"), ("ScriptedBatch", "hang")],
)
def test_only_the_request_that_hangs_in_a_fast_stage_times_out(start, tmp_path, kind, hang):
    omni = start(scripted(kind, tmp_path, runtime={"timeout_s": 1}))
    prompts = [*range(2001), {"prompt": "stuck", "do": hang}, *range(100)]
    assert values(run(omni, prompts)) == [*range(2001), "timeout", *range(100)]


def test_finished_results_do_not_wait_behind_a_slow_request(start, tmp_path):
    omni = start(scripted("Scripted", tmp_path))
    run(omni, range(2000))
    outputs = run(omni, ["a", "b", {"prompt": "c", "do": "gate open"}], py_generator=True)
    assert [next(outputs).value, next(outputs).value] == ["a", "b"]
    (tmp_path / "open").touch()
    assert values(outputs) == ["c"]


def test_a_stage_that_cannot_start_again_is_given_up(start, tmp_path):
    failures = queue.Queue()
    omni = start(
        stage("upper", final_output=True, final_output_type="text"),
        scripted("Scripted", tmp_path, final_output=True, runtime={"max_restarts": 2}),
        keywords={"on_failure": failures.put},
    )
    (tmp_path / "broken-do").touch()
    waiting = run(omni, [{"prompt": "p", "do": "exit"}, "q"])
    assert values(waiting) == ["P", "worker_died", "Q", "worker_died"]
    with pytest.raises(EngineDeadError, match=r"(?s)stage 1 .*the weights are gone"):
        omni.check_health()
    assert workers(omni, 1)[0]["state"] == "dead"
    assert values(run(omni, "r")) == ["worker_died"]
    assert values(run(omni, {"prompt": "r", "modalities": ["text"]})) == ["R"]
    seen = [failures.get(timeout=60) for _ in range(4)]
    assert [(each.stage_id, each.given_up) for each in seen] == [(1, False)] * 3 + [(1, True)]


def test_a_replica_that_is_given_up_leaves_the_other_serving(start):
    omni = start(stage("pid", runtime={"num_replicas": 2, "max_restarts": 0}))
    failures = queue.Queue()
    omni.on_failure(lambda failure: 1 / 0)
    omni.on_failure(lambda failure: failures.put((failure, omni.status())))
    first, second = (worker["pid"] for worker in workers(omni, 0))
    os.kill(first, signal.SIGKILL)
    failure, status = failures.get(timeout=60)
    assert (failure.pid, failure.replica, failure.given_up) == (first, 0, True)
    assert "SIGKILL" in failure.message and "out of memory" in failure.message
    assert [worker["state"] for worker in status["stages"][0]["workers"]] == ["dead", "ready"]
    assert set(values(run(omni, range(20)))) == {second}
    omni.check_health()


def test_a_new_worker_starts_where_and_as_the_first_did(start, tmp_path, monkeypatch):
    monkeypatch.setenv("WHOSE", "the first engine's")
    omni = start("same")
    before = os.getcwd()
    monkeypatch.setenv("WHOSE", "the next engine's")
    monkeypatch.chdir(tmp_path)
    kill_worker(omni)
    worker = psutil.Process(workers(omni, 0)[0]["pid"])
    assert (worker.environ()["WHOSE"], worker.cwd()) == ("the first engine's", before)


@linux_only
def test_sockets_that_cannot_be_made_cost_a_stage_and_not_the_engine(start, monkeypatch):
    def refuse(*arguments):
        raise zmq.ZMQError(errno.EMFILE)

    text = stage("upper", final_output=True, final_output_type="text")
    omni = start(text, stage("pid", final_output=True, runtime={"max_restarts": 1}))
    pid = run(omni, "p")[1].value
    monkeypatch.setattr(zmq.Context, "socket", refuse)
    os.kill(pid, signal.SIGKILL)
    failed = run(omni, "q")[-1].error
    assert failed.code == "worker_died" and "could not be started" in failed.message
    assert values(run(omni, {"prompt": "r", "modalities": ["text"]})) == ["R"]


@linux_only
@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_more_workers_than_the_limit_on_open_files_allows(write_pipeline, tmp_path, kind):
    pipeline = write_pipeline(stage("upper", runtime={"num_replicas": 10}))
    limited = f'ulimit {"-Sn" if kind == "soft" else "-n"} 40 && exec "$@"'
    command = [sys.executable, "-m", "orchestrator", pipeline, "-p", "wide"]
    done = subprocess.run(
        ["sh", "-c", limited, "sh", *command], cwd=tmp_path, capture_output=True, text=True
    )
    if kind == "soft":
        assert (done.returncode, done.stdout) == (0, "WIDE\n"), done.stderr
    else:
        assert done.returncode != 0 and "raise `ulimit -n`" in done.stderr, done.stderr


@linux_only
def test_the_files_that_a_program_has_open_are_counted(write_pipeline):
    pipeline = write_pipeline(stage("upper", runtime={"num_replicas": 8}))
    program = (
        "import os, resource, orchestrator\n"
        "hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (700, hard))\n"
        "held = [os.dup(0) for _ in range(670)]\n"
        f"with orchestrator.Omni({pipeline!r}) as omni:\n"
        "    print(omni.generate('wide')[0].value)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "WIDE\n"), done.stderr


def test_out_of_memory_costs_a_request_and_a_poisoned_device_its_worker(start, tmp_path):
    omni = start(scripted("Poisonable", tmp_path))
    before, failed, same = values(run(omni, ["a", "out of memory", "b"]))
    assert (failed, same) == ("stage_error", before)
    poisoned, *after = values(run(omni, ["poison", "c", "d"]))
    assert poisoned == "stage_error"
    assert after == [workers(omni, 0)[0]["pid"]] * 2 and after[0] != before


@pytest.mark.gpu
def test_the_same_on_a_real_device(start):
    omni = start("OnCuda")
    before, failed, same = values(run(omni, ["a", "out of memory", "b"]))
    assert (failed, same) == ("stage_error", before)
    poisoned, after = values(run(omni, ["poison", "c"]))
    assert poisoned == "stage_error" and after == workers(omni, 0)[0]["pid"] != before


def test_killing_and_restarting_one_pipeline_leaves_its_neighbour_alone(start, tmp_path):
    stages = ("block", scripted("Scripted", tmp_path), "same")
    neighbour = start(*stages)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, neighbour, {"prompt": 2**22, "do": "gate open"})
        until(lambda: log(tmp_path))
        for _ in range(2):
            other = start(*stages)
            for position in range(3):
                os.kill(workers(other, position)[0]["pid"], signal.SIGKILL)
            assert len(run(other, 2**22)[0].value) == 2**22
            other.close()
        (tmp_path / "open").touch()
        assert np.array_equal(call.result()[0].value, np.full(2**22, 7))
    assert not any(workers(neighbour, position)[0]["restarts"] for position in range(3))
