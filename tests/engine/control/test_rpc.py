import asyncio
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from orchestrator import EngineDeadError, InvalidRequest, LoRARequest, RpcError
from support import kill_worker, log, run, until, until_idle, values, workers


@pytest.mark.parametrize("backend", ["multi_process", "inline"])
def test_every_worker_answers_by_name_or_callable(start, toy, backend):
    omni = start(toy(num_replicas=2), "same", keywords={"worker_backend": backend})
    pids = [[each["pid"] for each in workers(omni, at)] for at in (0, 1)]
    assert omni.collective_rpc("set_weight", args=(5,)) == [pids[0], [None]]
    assert values(run(omni, [1, 2, 3])) == [5, 10, 15]
    assert omni.collective_rpc(lambda stage, n: os.getpid() + n, args=(0,)) == pids
    echoed = omni.collective_rpc("echo", args=["ab"], kwargs={"times": 2}, stage_ids=["Model"])
    assert echoed == [["abab", "abab"]]
    with pytest.raises(RpcError, match="no method 'ecko' on stage 0"):
        omni.collective_rpc("ecko")


def test_large_arguments_and_results_cross_in_shared_memory(start, toy):
    omni = start(toy(num_replicas=2))
    big = np.arange(2**21, dtype=np.float32)
    [answers] = omni.collective_rpc("echo", args=(big,), kwargs={"times": 2})
    assert [np.array_equal(each, big * 2) for each in answers] == [True, True]
    until_idle(omni)
    omni.collective_rpc("echo", args=(big,), replay="kept")
    until(lambda: omni.status()["shared_bytes"] == big.nbytes, "the kept argument alone")
    assert [omni.forget_replay("kept"), omni.forget_replay("kept")] == [True, False]
    until_idle(omni)


def test_one_workers_failure_is_named_beside_anothers_success(start, toy, tmp_path):
    omni = start(toy(num_replicas=2))
    pid = workers(omni, 0)[1]["pid"]
    (tmp_path / f"set_weight-{pid}").touch()
    with pytest.raises(RpcError) as caught:
        omni.collective_rpc("set_weight", args=(7,))
    assert str(caught.value).splitlines() == [
        "'set_weight' failed on 1 of 2 workers:",
        f"  stage 0 (Model), worker 1 (pid {pid}) raised RuntimeError: set_weight was told to fail",
    ]
    assert "in trip" in caught.value.traceback


def test_a_timeout_names_the_worker_and_a_late_answer_harms_nothing(start, toy, tmp_path):
    omni = start(toy())
    with pytest.raises(RpcError, match=r"worker 0 \(pid \d+\) did not answer in time"):
        omni.collective_rpc("wait", timeout=0.2, args=("open",))
    (tmp_path / "open").touch()
    assert omni.collective_rpc("echo", args=(4,)) == [[4]]
    assert workers(omni, 0)[0]["restarts"] == 0


def test_a_crash_in_a_call_is_named_and_uses_up_no_restart(start, toy):
    omni = start(toy(max_restarts=0))
    for _ in range(2):
        with pytest.raises(RpcError, match=r"worker 0 .* did not answer: it exited with code 3"):
            omni.collective_rpc("die")
    assert values(run(omni, 3)) == [6]


def test_a_call_waits_for_the_running_request_and_calls_keep_their_order(
    start_async, toy, tmp_path
):
    omni = start_async(toy())

    async def main():
        async def request():
            return [out.value async for out in omni.generate({"prompt": 1, "gate": "open"})]

        running = asyncio.create_task(request())
        await asyncio.to_thread(until, lambda: "waiting" in log(tmp_path))
        calls = asyncio.gather(*(omni.collective_rpc("set_weight", args=(n,)) for n in range(20)))
        await asyncio.sleep(0)
        (tmp_path / "open").touch()
        await calls
        return await running, await omni.collective_rpc("state")

    before, [[state]] = asyncio.run(main())
    assert (before, state["weight"]) == ([2], 19)


def test_a_call_runs_between_the_steps_of_a_request(start, toy):
    omni = start(toy("Ticker"))
    seen = set()
    for out in omni.stream(""):
        if not out.finished and out.delta not in seen:
            seen.add(out.delta)
            omni.collective_rpc("set_weight", args=({1: 2, 2: 0, 0: 0}[out.delta],))
    assert seen == {0, 1, 2}


def test_the_last_call_under_a_key_is_replayed_before_a_new_worker_takes_work(start, toy):
    omni = start(toy())
    for weight in (3, 4):
        omni.collective_rpc("set_weight", args=(weight,), replay="weights")
    omni.collective_rpc("set_weight", args=(9,))
    psutil.Process(workers(omni, 0)[0]["pid"]).kill()
    assert values(run(omni, [1] * 20)) == [4] * 20


def test_a_call_that_failed_is_not_replayed(start, toy, tmp_path):
    omni = start(toy())
    omni.collective_rpc("set_weight", args=(3,), replay="weights")
    with pytest.raises(RpcError, match="TypeError"):
        omni.collective_rpc("set_weight", args=(4, 5), replay="weights")
    kill_worker(omni)
    assert values(run(omni, 1)) == [3]


def test_a_worker_that_cannot_catch_up_never_serves(start, toy, tmp_path):
    omni = start(toy(max_restarts=1))
    omni.collective_rpc("set_weight", args=(3,), replay="weights")
    (tmp_path / "set_weight").touch()
    psutil.Process(workers(omni, 0)[0]["pid"]).kill()
    [out] = run(omni, 1)
    assert out.error.code == "worker_died"
    assert "could not catch up: set_weight raised RuntimeError" in out.error.message
    with pytest.raises(RpcError, match="has no worker"):
        omni.collective_rpc("state")
    with pytest.raises(RpcError, match="has no worker"):
        omni.add_lora(LoRARequest("red", 1, "red"))
    (tmp_path / "set_weight").unlink()
    omni.reload(0)
    assert values(run(omni, 1)) == [3], "a reload brings back a stage that was given up"


def test_closing_ends_a_call_that_waits(start, toy, tmp_path):
    omni = start(toy())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(omni.collective_rpc, "wait", args=("never",))
        until(lambda: "in a call" in log(tmp_path))
        omni.close()
        assert isinstance(waiting.exception(), EngineDeadError)
    with pytest.raises(EngineDeadError):
        omni.collective_rpc("state")


def test_wrong_calls_are_refused_and_the_engine_goes_on(start, toy):
    omni = start(toy())
    wrong = [
        ({"args": "ab"}, "args must be"),
        ({"args": (object(),)}, "object"),
        ({"stage_ids": [3]}, "no stage 3. The pipeline has stage 0"),
        ({"timeout": -1}, "timeout must be"),
        ({"replay": ([],)}, "replay must be"),
    ]
    for keywords, message in wrong:
        with pytest.raises(InvalidRequest, match=message):
            omni.collective_rpc("echo", **keywords)
    lock = threading.Lock()
    with pytest.raises(InvalidRequest, match="can't be sent"):
        omni.collective_rpc(lambda stage: lock)
    with pytest.raises(RpcError, match="public method"):
        omni.collective_rpc("__init__")
    with pytest.raises(RpcError, match=r"result\[0\]"):
        omni.collective_rpc(lambda stage: stage)
    with pytest.raises(InvalidRequest, match="abort takes"):
        omni.abort([["a"]])
    omni.abort(["a", "b"])
    assert values(run(omni, 3)) == [6]


@pytest.mark.models
def test_a_profile_of_chosen_stages_holds_their_operators(start, toy, tmp_path):
    omni = start("same", toy("Matmul"), keywords={"profile_dir": tmp_path / "profiles"})
    omni.start_profile(stages=[1])
    run(omni, "x")
    found = omni.stop_profile()
    [trace], [table] = found["traces"], found["tables"]
    assert os.path.dirname(trace) == str(tmp_path / "profiles") and "stage1" in trace
    with open(trace) as events, open(table) as rows:
        assert "aten::matmul" in {each.get("name") for each in json.load(events)["traceEvents"]}
        assert "aten::mm" in rows.read()
    assert omni.stop_profile() == {"traces": [], "tables": []}
