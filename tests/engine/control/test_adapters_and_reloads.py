from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import ConfigError, InvalidRequest, LoRARequest, OmniError, RpcError, StartupError
from support import kill_worker, log, run, until, values, workers

RED, BLUE = LoRARequest("red", 1, "red"), LoRARequest("blue", 2, "blue")


def states(omni, key):
    return [each and each[key] for stage in omni.collective_rpc("state") for each in stage]


def test_adapters_and_the_stack_reach_every_worker_and_its_replacement(start, toy):
    omni = start(toy(num_replicas=2), "same")
    assert [omni.add_lora(each) for each in (RED, BLUE, RED)] == [True] * 3
    omni.set_lora_stack([("red", 0.5), ("blue", 1)])
    kill_worker(omni)
    assert omni.list_loras() == [1, 2] and states(omni, "loras") == [[1, 2], [1, 2], None]
    assert [omni.remove_lora(1), omni.remove_lora(1)] == [True, False]
    kill_worker(omni)
    assert states(omni, "loras") == [[2], [2], None]
    assert states(omni, "stack") == [[("blue", 1.0)], [("blue", 1.0)], None]


def test_a_change_that_one_worker_refuses_is_made_on_none(start, toy, tmp_path):
    omni = start(toy(num_replicas=2), {**toy(), "name": "second"})
    omni.add_lora(RED)
    pid = workers(omni, 1)[0]["pid"]
    for hook in ("add_lora", "set_lora_stack"):
        (tmp_path / f"{hook}-{pid}").touch()
    with pytest.raises(RpcError, match=r"stage 1 \(second\), worker 0"):
        omni.add_lora(BLUE)
    with pytest.raises(RpcError, match=r"stage 1 \(second\), worker 0"):
        omni.set_lora_stack([("red", 1)])
    kill_worker(omni)
    assert states(omni, "loras") == [[1]] * 3 and states(omni, "stack") == [[]] * 3
    omni.add_lora(BLUE, stage_ids=[0])
    omni.set_lora_stack([("blue", 2)])
    assert states(omni, "stack") == [[("blue", 2.0)], [("blue", 2.0)], []]


def test_a_worker_that_cannot_give_up_an_adapter_is_replaced(start, toy, tmp_path):
    omni = start(toy("Collector", num_replicas=2))
    (trip := tmp_path / f"add_lora-{workers(omni, 0)[0]['pid']}").touch()
    with pytest.raises(RpcError, match="worker 0"):
        omni.add_lora(RED)
    assert states(omni, "loras") == [[], []]
    trip.unlink()
    omni.add_lora(RED)
    assert omni.remove_lora(1) and states(omni, "loras") == [[], []]


def test_a_removal_that_fails_leaves_the_stack(start, toy, tmp_path):
    omni = start(toy(process=False))
    omni.add_lora(RED)
    omni.set_lora_stack([("red", 2)])
    (tmp_path / "remove_lora").touch()
    with pytest.raises(RpcError, match="remove_lora was told to fail"):
        omni.remove_lora(1)
    assert states(omni, "stack") == [[("red", 2.0)]]


def test_the_adapter_from_the_start_stays_removed_until_another_is_given(start, toy):
    omni = start(toy(engine_args={"lora_path": "first"}, process=False))
    omni.remove_lora(0)
    omni.reload(0)
    with pytest.raises(StartupError):
        omni.reload(0, lora_path="second", weight="broken")
    assert states(omni, "loras") == [[]]
    omni.reload(0, lora_path="second")
    assert states(omni, "loras") == [[0]]


def test_wrong_adapters_are_refused(start, toy):
    omni = start(toy(), "same")
    omni.add_lora(RED)
    with pytest.raises(InvalidRequest, match="'red' has the id 1 already"):
        omni.add_lora(LoRARequest("other", 1, "elsewhere"))
    with pytest.raises(InvalidRequest, match="Did you mean 'red'"):
        omni.set_lora_stack([("rde", 1)])
    with pytest.raises(InvalidRequest, match="name, scale"):
        omni.set_lora_stack(["red"])
    with pytest.raises(RpcError, match="no stage takes adapters"):
        omni.add_lora(BLUE, stage_ids=[1])
    assert omni.list_loras() == [1]


@pytest.mark.parametrize(("replicas", "backend"), [(1, "inline"), (1, None), (2, None)])
def test_no_request_fails_in_a_reload_and_it_outlasts_a_restart(start, toy, replicas, backend):
    omni = start(toy(num_replicas=replicas), keywords={"worker_backend": backend})
    done = []

    def prompts():
        while not done:
            yield {"prompt": 1, "pause": 0.002}

    with ThreadPoolExecutor() as pool:
        call = pool.submit(run, omni, prompts())
        until(lambda: omni.metrics()["stages"][0]["completed"])
        omni.reload(0, weight=7)
        assert values(run(omni, [1] * 10)) == [7] * 10
        done.append(True)
        assert set(values(call.result())) == {2, 7}
    assert [each["restarts"] for each in workers(omni, 0)] == [0] * replicas
    if backend is None:
        kill_worker(omni)
        assert states(omni, "weight") == [7] * replicas


def test_replicas_reload_one_at_a_time_and_all_go_back_if_one_fails(start, toy, tmp_path):
    omni = start(toy(num_replicas=2, max_restarts=0))
    omni.add_lora(RED)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(run, omni, {"prompt": 1, "gate": "gate0"})]
        until(lambda: log(tmp_path).count("waiting") == 1)
        calls.append(pool.submit(run, omni, {"prompt": 1, "gate": "gate1"}))
        until(lambda: log(tmp_path).count("waiting") == 2)
        reloading = pool.submit(omni.reload, "Model", weight=7)
        (tmp_path / "gate0").touch()
        until(lambda: "load 7" in log(tmp_path))
        assert values(run(omni, 1)) == [7], "the first serves while the second drains"
        (tmp_path / "refuse-7").touch()
        (tmp_path / "gate1").touch()
        with pytest.raises(StartupError, match=r"serves as before.*no such checkpoint"):
            reloading.result()
        assert [values(call.result()) for call in calls] == [[2], [2]]
    assert states(omni, "weight") == [2, 2] and states(omni, "loras") == [[1], [1]]


def test_a_reload_is_checked_first_and_keeps_the_sleep(start, toy):
    omni = start(toy())
    pid = workers(omni, 0)[0]["pid"]
    with pytest.raises(ConfigError, match="Did you mean 'weight'"):
        omni.reload(0, wieght=3)
    with omni.session(), pytest.raises(OmniError, match="open sessions"):
        omni.reload(0, weight=3)
    assert workers(omni, 0)[0]["pid"] == pid
    omni.sleep()
    omni.reload(0, weight=3)
    assert workers(omni, 0)[0]["state"] == "sleeping"
    omni.wake_up()
    assert values(run(omni, 1)) == [3]
