import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import InvalidRequest, OmniError, RpcError
from support import kill_worker, log, run, scripted, until, values, workers


def states(omni, key):
    return [each[key] for each in omni.collective_rpc("state")[0]]


def test_a_running_call_loses_nothing_to_sleep_and_nothing_runs_asleep(start, toy):
    omni = start(toy(num_replicas=2), toy())
    prompts = [{"prompt": n, "pause": 0.002} for n in range(300)]
    outputs = []
    for out in run(omni, prompts, py_generator=True):
        outputs.append(out)
        if len(outputs) % 100 == 1:
            omni.sleep(level=2)
            assert {w["state"] for at in (0, 1) for w in workers(omni, at)} == {"sleeping"}
            with pytest.raises(OmniError, match=r"asleep\. Call wake_up"):
                run(omni, 1)
            omni.wake_up()
    assert sorted(values(outputs)) == [4 * n for n in range(300)]


def test_the_rest_of_another_threads_call_waits_for_every_tag(start, toy):
    omni = start(toy())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(run, omni, [{"prompt": n, "pause": 0.005} for n in range(200)])
        until(lambda: omni.status()["in_flight"])
        omni.sleep()
        omni.wake_up(["weights"])
        omni.wake_up("weights")
        assert omni.is_sleeping() and states(omni, "asleep") == [["kv_cache"]] and not call.done()
        omni.wake_up(["kv_cache"])
        omni.wake_up()
        assert not omni.is_sleeping()
        assert values(call.result()) == [2 * n for n in range(200)]


def test_sleep_waits_aborts_or_times_out(start, toy, tmp_path):
    omni = start(toy())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(run, omni, {"prompt": 1, "gate": "never"})
        until(lambda: "waiting" in log(tmp_path))
        with pytest.raises(OmniError, match="nothing has changed"):
            omni.sleep(timeout=0.1)
        assert not omni.is_sleeping() and not call.done()
        omni.sleep(mode="abort")
        assert values(call.result()) == ["aborted"] and omni.is_sleeping()


def test_a_thread_can_sleep_in_the_middle_of_its_own_stream(start, tmp_path):
    omni = start(scripted("Counter", tmp_path))
    stream = omni.stream({"count": 5000})
    next(stream)
    omni.sleep()
    assert list(stream)[-1].value.split() == [str(n) for n in range(5000)]


def test_sleep_reports_what_it_really_freed(start, toy):
    omni = start(toy(engine_args={"megabytes": 64}))
    [[kept]] = omni.sleep(level=1)
    [[freed]] = omni.sleep(level=2)
    assert kept["host_bytes"] < 2**23 and 2**26 - 2**22 < freed["host_bytes"] < 2**26 + 2**22


@pytest.mark.parametrize("woken", [[], ["weights"], ["kv_cache"]])
def test_a_restarted_worker_is_as_asleep_as_the_last(start, toy, woken):
    omni = start(toy())
    omni.collective_rpc("set_weight", args=(5,), replay="weights")
    omni.sleep(level=2)
    omni.wake_up(woken)
    before = omni.collective_rpc("state")
    kill_worker(omni)
    assert omni.collective_rpc("state") == before and workers(omni, 0)[0]["state"] == "sleeping"
    omni.wake_up()
    assert values(run(omni, 1)) == [5]


def test_waking_does_not_undo_an_update_made_while_asleep(start, toy):
    omni = start(toy())
    omni.collective_rpc("set_weight", args=(5,), replay="weights")
    omni.sleep(level=2)
    omni.collective_rpc("set_weight", args=(6,))
    omni.wake_up()
    assert values(run(omni, 1)) == [6]


def test_waking_repeats_each_key_whatever_was_called_while_asleep(start, toy):
    omni = start(toy(), {**toy(), "name": "second"})
    omni.collective_rpc(lambda stage: stage.set_weight(5), stage_ids=0, replay="a")
    omni.collective_rpc("set_weight", args=(7,), stage_ids=1, replay="b")
    omni.sleep(level=2)
    omni.collective_rpc(lambda stage: None)
    omni.collective_rpc("echo", args=(1,), replay="c")
    omni.wake_up()
    assert values(run(omni, 1)) == [35]


def test_waking_repeats_nothing_on_a_stage_that_does_not_sleep(start, toy):
    omni = start(toy("Ticker", process=False))
    omni.collective_rpc("set_weight", args=(5,), replay="weights")
    omni.collective_rpc("set_weight", args=(6,))
    omni.sleep(level=2)
    omni.wake_up()
    assert omni.collective_rpc(lambda stage: stage.weight) == [[6]]


def test_a_failed_sleep_leaves_all_awake_and_a_failed_waking_can_be_repeated(start, toy, tmp_path):
    omni = start(toy(num_replicas=2))
    pid = workers(omni, 0)[1]["pid"]
    (trip := tmp_path / f"sleep-{pid}").touch()
    with pytest.raises(RpcError, match="worker 1"):
        omni.sleep()
    assert not omni.is_sleeping() and states(omni, "asleep") == [[], []]
    trip = trip.rename(tmp_path / f"wake_up-{workers(omni, 0)[1]['pid']}")
    omni.sleep()
    with pytest.raises(RpcError, match="worker 1"):
        omni.wake_up()
    assert omni.is_sleeping() and [w["state"] for w in workers(omni, 0)] == ["ready", "sleeping"]
    trip.unlink()
    omni.wake_up()
    assert values(run(omni, [1] * 10)) == [2] * 10


def test_an_update_that_comes_during_the_waking_is_not_undone_by_it(start_async, toy, tmp_path):
    omni = start_async(toy())

    async def main():
        await omni.collective_rpc("set_weight", args=(5,), replay="weights")
        await omni.sleep(level=2)
        (tmp_path / "slow_waking").touch()
        waking = asyncio.create_task(omni.wake_up())
        await asyncio.to_thread(until, lambda: "in a call" in log(tmp_path))
        update = asyncio.create_task(omni.collective_rpc("set_weight", args=(6,), replay="weights"))
        with pytest.raises(RpcError, match="while the weights were waking"):
            await omni.collective_rpc("state", timeout=0.05)
        (tmp_path / "woken").touch()
        await asyncio.gather(waking, update)
        return [out.value async for out in omni.generate(1)]

    assert asyncio.run(main()) == [6]


def test_a_worker_whose_replay_fails_as_it_wakes_is_still_asleep(start, toy, tmp_path):
    omni = start(toy(process=False))
    omni.collective_rpc("set_weight", args=(5,), replay="weights")
    omni.sleep(level=2)
    omni.wake_up("kv_cache")
    (trip := tmp_path / "set_weight").touch()
    with pytest.raises(RpcError, match="could not repeat a `replay` call: set_weight raised"):
        omni.wake_up("weights")
    trip.unlink()
    omni.wake_up("weights")
    assert values(run(omni, 1)) == [5]


def test_an_update_that_is_replayed_keeps_its_version(start, toy):
    omni = start(toy())
    for weight in (3, 4, 5):
        omni.collective_rpc("update_weights", args=(weight,), replay="weights")
    omni.sleep(level=2)
    omni.wake_up()
    assert states(omni, "version") == [3]
    kill_worker(omni)
    assert states(omni, "version") == [3] and states(omni, "weight") == [5]


def test_the_timeout_holds_when_a_stage_ignores_the_abort(start, toy, tmp_path):
    omni = start(toy())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(run, omni, {"prompt": 1, "deaf_until": "open"})
        until(lambda: "in a call" in log(tmp_path))
        with pytest.raises(OmniError, match=r"worker 0 was still at a request.*nothing is asleep"):
            omni.sleep(mode="abort", timeout=0.1)
        assert values(call.result()) == ["aborted"] and not omni.is_sleeping()
    (tmp_path / "open").touch()
    assert values(run(omni, 1)) == [2]


def test_a_pause_holds_new_requests_which_can_still_end(start_async, toy):
    omni = start_async(toy())

    async def request(**keywords):
        return values([out async for out in omni.generate(3, **keywords)])

    async def main():
        await omni.pause_generation()
        held = [asyncio.create_task(request(request_id=name)) for name in "ab"]
        assert await request(timeout=0.1) == ["timeout"]
        await omni.abort("a")
        await omni.sleep()
        await omni.wake_up()
        assert not await omni.is_sleeping() and omni.status()["paused"] and not held[1].done()
        await omni.collective_rpc("set_weight", args=(10,))
        await omni.resume_generation()
        return await asyncio.gather(*held)

    assert asyncio.run(main()) == [["aborted"], [30]]


def test_wrong_arguments_are_refused(start, toy):
    omni = start(toy())
    for keywords in ({"level": 3}, {"mode": "keep"}, {"timeout": "1"}):
        with pytest.raises(InvalidRequest, match=next(iter(keywords))):
            omni.sleep(**keywords)
    with pytest.raises(InvalidRequest, match="Did you mean 'weights'"):
        omni.wake_up(["weight"])
    assert not omni.is_sleeping()
