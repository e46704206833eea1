"""After any restart, the replicas of a stage are in one state, or the difference is named."""

import asyncio
import os
import queue
import signal

import pytest

from orchestrator import LoRARequest, RpcError, StartupError
from support import engine_parts, kill_worker, log, on_loop, run, until, values, workers


def weights(omni):
    return omni.collective_rpc(lambda stage: stage.weight)


@pytest.mark.parametrize(("method", "replay"), [("set_weight", "key"), ("push", None)])
def test_calls_keep_their_order_on_a_worker_that_restarts_between_them(
    start_async, toy, tmp_path, method, replay
):
    omni = start_async(toy(num_replicas=2))

    async def call(weight):
        return await omni.collective_rpc(method, args=(weight,), replay=replay)

    async def request():
        return [out async for out in omni.generate({"prompt": 1, "gate": "open"})]

    def unanswered(parts):
        return [len(each.worker.rpcs) for each in parts.replica_set.replicas if each.worker]

    async def main():
        busy = asyncio.create_task(request())
        await asyncio.to_thread(until, lambda: "waiting" in log(tmp_path))
        replicas = engine_parts(omni).replica_set.replicas
        idle = [bool(each.worker.task_count) for each in replicas].index(False)
        first = asyncio.create_task(call(10))
        await asyncio.to_thread(until, lambda: sorted(on_loop(omni, unanswered)) == [0, 1])
        await asyncio.to_thread(kill_worker, omni, 0, idle)
        second = asyncio.create_task(call(20))
        await asyncio.to_thread(until, lambda: max(on_loop(omni, unanswered)) == 2)
        (tmp_path / "open").touch()
        await asyncio.gather(busy, first, second)
        assert await weights(omni) == [[20, 20]]
        await asyncio.to_thread(kill_worker, omni)
        assert await weights(omni) == [[20, 20]]

    asyncio.run(main())


def test_a_later_call_that_ends_sooner_is_still_replayed_last(start_async, toy, tmp_path):
    omni = start_async(toy(), {**toy(), "name": "second"})

    async def main():
        busy = asyncio.create_task(omni.collective_rpc("wait", args=("open",), stage_ids=1))
        both = asyncio.create_task(omni.collective_rpc("push", args=(10,)))
        one = asyncio.create_task(omni.collective_rpc("push", args=(20,), stage_ids=0))
        await asyncio.sleep(0)
        assert await omni.collective_rpc(lambda stage: stage.weight, stage_ids=0) == [[20]]
        (tmp_path / "open").touch()
        await asyncio.gather(busy, both, one)
        for position in (0, 1):
            await asyncio.to_thread(kill_worker, omni, position)
        assert await weights(omni) == [[20], [10]], "and each stage keeps its own last call"

    asyncio.run(main())


def test_a_marked_method_is_replayed_with_no_key_also_where_it_is_overridden(start, toy):
    omni = start(toy("Tunable"))
    omni.collective_rpc("push", args=(3,))
    with pytest.raises(RpcError):
        omni.collective_rpc("push")
    omni.collective_rpc("push", args=(4,), replay=False)
    kill_worker(omni)
    assert values(run(omni, 1)) == [3]
    omni.sleep(level=2)
    omni.wake_up()
    assert values(run(omni, 1)) == [3]
    assert omni.forget_replay("push")
    kill_worker(omni)
    assert values(run(omni, 1)) == [2]


@pytest.mark.parametrize("replay", [None, "key"])
def test_a_call_that_set_some_parts_is_replayed_until_all_are_set_again(
    start, toy, tmp_path, replay
):
    omni = start(toy())
    for layers in ("ab", "cd", "a", "bc", "a"):
        omni.collective_rpc("set_layers", args=(layers,), replay=replay)
    kill_worker(omni)
    assert log(tmp_path)[-4:] == ["load 2", "set cd", "set bc", "set a"]


def test_a_reload_keeps_pushed_weights_unless_it_loads_another_model(start, toy):
    omni = start(toy("Tunable", process=False))
    omni.collective_rpc("update_weights", args=(5,))
    with pytest.raises(StartupError):
        omni.reload(0, model="broken")
    omni.reload(0, megabytes=1)
    assert weights(omni) == [[5]]
    omni.reload(0, model=7)
    assert weights(omni) == [[7]]
    omni.reload(0)
    assert weights(omni) == [[7]]


def test_a_restart_names_the_calls_that_the_new_worker_lacks(start, toy, tmp_path, caplog):
    failures = queue.Queue()
    omni = start(toy(), "same", keywords={"on_failure": failures.put})

    def message_after_killing(position):
        kill_worker(omni, position)
        return failures.get(timeout=60).message

    omni.collective_rpc("push", args=(3,))
    omni.collective_rpc("set_weight", args=(4,))
    with pytest.raises(RpcError, match="may still run"):
        omni.collective_rpc("wait", args=("open",), timeout=0.1, stage_ids=0, replay="late")
    (tmp_path / "open").touch()
    assert "not replayed: 'set_weight', 'wait'. " in message_after_killing(0)
    assert "lacks" not in message_after_killing(1), "it has no such methods"
    caplog.clear()
    omni.reload(0)
    assert "not replayed: 'set_weight', 'wait'. " in caplog.text
    assert "lacks" not in message_after_killing(0), "since the reload, no worker has had them"


@pytest.mark.parametrize("method", ["add_lora", "update_weights"])
def test_a_new_worker_is_refused_weights_that_have_been_overwritten(start, toy, tmp_path, method):
    failures = queue.Queue()
    stage = toy("Tunable", num_replicas=2, max_restarts=1)
    omni = start(stage, keywords={"on_failure": failures.put})
    folder = tmp_path / "output"
    (folder / "checkpoint-1").mkdir(parents=True)
    weights, *others = (folder / name for name in ("a.bin", "train.log", "checkpoint-1/a.bin"))
    for file in (weights, *others):
        file.write_text("first")
    if method == "add_lora":
        omni.add_lora(LoRARequest("red", 1, str(folder)))
    else:
        omni.collective_rpc("update_weights", args=(str(folder),))
    for file in others:
        file.write_text("second")
    weights.chmod(0o600)
    kill_worker(omni)
    failures.get(timeout=60)

    weights.write_text("second")
    os.kill(workers(omni, 0)[1]["pid"], signal.SIGKILL)
    _death, refusal = (failures.get(timeout=60) for _ in range(2))
    assert refusal.given_up and f"{method} read {folder}, which has since" in refusal.message
    omni.reload(0)
    kill_worker(omni)
    assert [each["state"] for each in workers(omni, 0)] == ["ready", "ready"]


def test_weights_may_be_overwritten_while_the_stage_has_dropped_them(start, toy, tmp_path, caplog):
    omni = start(toy("Tunable"))
    (file := tmp_path / "step.safetensors").write_text("first")
    omni.collective_rpc("update_weights", args=(str(file),))
    omni.sleep(level=2)
    file.write_text("second")
    kill_worker(omni)
    omni.wake_up()
    assert f"update_weights was replayed from {file}, which has changed" in caplog.text
    kill_worker(omni)


def test_any_replayed_call_is_refused_a_file_that_has_been_overwritten(start, toy, tmp_path):
    failures = queue.Queue()
    omni = start(toy(num_replicas=2, max_restarts=1), keywords={"on_failure": failures.put})
    (file := tmp_path / "weight.txt").write_text("5")
    omni.collective_rpc("load_file", kwargs={"source": {"path": str(file)}})
    file.write_text("66")
    os.kill(workers(omni, 0)[1]["pid"], signal.SIGKILL)
    _death, refusal = (failures.get(timeout=60) for _ in range(2))
    assert f"load_file read {file}, which has since" in refusal.message
    assert weights(omni) == [[5, None]]
    omni.reload(0)
    assert weights(omni) == [[66, 66]]


def test_a_file_that_the_stage_writes_itself_may_change(start, toy, tmp_path):
    omni = start(toy())
    for method in ("export", "log_to"):
        (file := tmp_path / f"{method}.txt").touch()
        omni.collective_rpc(method, args=(str(file),))
    for _ in range(2):
        omni.collective_rpc("write_log")
        kill_worker(omni)
    assert weights(omni) == [[2]]
    assert (tmp_path / "export.txt").read_text().split() == ["exported"] * 3


def test_a_restart_names_what_only_earlier_calls_of_a_replayed_method_set(start, toy):
    failures = queue.Queue()
    omni = start(toy(), keywords={"on_failure": failures.put})

    def message_after(*states, **keywords):
        for state in states:
            omni.collective_rpc("load", args=(state,), kwargs=keywords)
        kill_worker(omni)
        return failures.get(timeout=60).message

    message = message_after({"a": 1, "b": 1}, [("b", 2), ("c", 2)], {"b": 3}, d=1)
    assert "may lack what earlier calls of 'load' set for 'a', 'c', as only" in message
    assert "lack" not in message_after({"a": 4, "b": 4, "c": 4}, d=2)
