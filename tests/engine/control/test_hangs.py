"""Real workers that hang. The default limit is cut short; scheduler/test_hangs.py has its size."""

import asyncio
import os
import queue
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from orchestrator import LoRARequest, RpcError, StartupError
from orchestrator.scheduler import hangs
from support import STAGE_FOLDER, engine_parts, gone, log, run, stage, until, values, workers

STAGES = STAGE_FOLDER / "hang_stages.py"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hangs, "ABANDONED_S", 0.3)


@pytest.fixture
def hanging(tmp_path):
    def make(kind="Hangs", gil=False, **runtime):
        return stage(
            kind, STAGES, engine_args={"folder": str(tmp_path), "gil": gil}, runtime=runtime
        )

    return make


def abandon_a_request(omni, folder):
    """Leave a worker in a request whose caller has gone."""
    (folder / "hang-forever").touch()
    while (folder / "hang-forever").exists():  # One may time out before the worker has begun it.
        assert values(run(omni, "forever", timeout=0.3)) == ["timeout"]


@pytest.mark.parametrize("gil", [False, True])
@pytest.mark.parametrize("kind", ["Hangs", "HangsInStep"])
def test_by_default_a_worker_in_an_aborted_request_is_replaced(
    start, hanging, impatient, tmp_path, kind, gil
):
    failures = queue.Queue()
    omni = start(hanging(kind, gil, max_restarts=0), keywords={"on_failure": failures.put})
    [hung] = set(values(run(omni, range(500))))  # It now counts as fast, and is sent work ahead.
    abandon_a_request(omni, tmp_path)
    until(lambda: workers(omni, 0)[0]["state"] == "stuck")
    assert not gone(hung), "nothing waits for it yet"
    assert values(run(omni, "next")) == [workers(omni, 0)[0]["pid"]] and gone(hung)
    assert "in a request, which nobody was waiting for" in failures.get(timeout=60).message


def test_a_worker_at_wanted_work_is_left_alone(start, hanging, impatient, tmp_path):
    omni = start(hanging("HangsInStep"))
    pid = workers(omni, 0)[0]["pid"]
    (tmp_path / "hang-wanted").touch()
    with ThreadPoolExecutor() as pool:
        wanted = pool.submit(run, omni, "wanted")
        until(lambda: log(tmp_path))
        assert values(run(omni, "impatient", timeout=0.05)) == ["timeout"]
        assert values(run(omni, "outwaits the limit", timeout=1)) == ["timeout"]
        (tmp_path / "release").touch()
        assert values(wanted.result()) == [pid]


def test_a_batch_that_hangs_with_the_gil_frees_the_request_that_waits_behind_it(
    start_async, hanging, impatient, tmp_path
):
    omni = start_async(hanging("HangsInStep", gil=True, max_batch_size=4))

    async def request(prompt):
        return values([out async for out in omni.generate(prompt, request_id=prompt)])

    async def main():
        (tmp_path / "hang-forever").touch()
        hung = asyncio.create_task(request("forever"))
        await asyncio.to_thread(until, lambda: log(tmp_path))
        waits = asyncio.create_task(request("waits"))
        [worker] = engine_parts(omni).scheduler._state.stages[0].workers
        await asyncio.to_thread(until, lambda: worker.task_count == 2)
        hung.cancel()
        assert await asyncio.wait_for(waits, 60) == [workers(omni, 0)[0]["pid"]]

    asyncio.run(main())


def test_a_call_with_a_timeout_of_its_own_outlasts_timeout_s(start, hanging, tmp_path):
    omni = start(hanging(timeout_s=0.5))
    (tmp_path / "hang-train").touch()
    with pytest.raises(RpcError, match="did not answer in time"):
        omni.collective_rpc("train", timeout=2)
    until(lambda: workers(omni, 0)[0]["restarts"] == 1)


def test_a_reload_does_not_wait_for_a_hung_worker(start, hanging, tmp_path, monkeypatch):
    monkeypatch.setattr(hangs, "ABANDONED_S", 3600)
    omni = start(hanging(gil=True, num_replicas=2))
    old = [each["pid"] for each in workers(omni, 0)]
    abandon_a_request(omni, tmp_path)
    omni.pause_generation()
    omni.reload(0)
    omni.resume_generation()
    assert all(map(gone, old)) and values(run(omni, "a"))[0] not in old
    assert [each["restarts"] for each in workers(omni, 0)] == [0, 0]


def test_controls_that_wait_for_a_hung_worker_get_its_replacement(
    start, hanging, impatient, tmp_path
):
    omni = start(hanging())
    abandon_a_request(omni, tmp_path)
    assert omni.collective_rpc("train") == [["trained"]]
    abandon_a_request(omni, tmp_path)
    omni.sleep()
    assert (workers(omni, 0)[0]["state"], workers(omni, 0)[0]["restarts"]) == ("sleeping", 2)


def test_a_call_whose_caller_has_gone_is_unwanted(start_async, hanging, impatient, tmp_path):
    omni = start_async(hanging())

    async def served():
        return values([out async for out in omni.generate("a")]) == [workers(omni, 0)[0]["pid"]]

    async def main():
        (tmp_path / "hang-train").touch()
        call = asyncio.create_task(omni.collective_rpc("train"))
        await asyncio.to_thread(until, lambda: log(tmp_path))
        call.cancel()
        assert await served()
        (tmp_path / "hang-train").touch()
        with pytest.raises(RpcError, match="did not answer in time"):
            await omni.collective_rpc("train", timeout=0.1)
        await asyncio.to_thread(until, lambda: len(log(tmp_path)) == 2)
        assert await served()

    asyncio.run(main())
    assert workers(omni, 0)[0]["restarts"] == 2


def in_a_session(omni):
    with omni.session() as session:
        return values(session.generate("a", use_tqdm=False))


TRIGGERS = {
    "sleep": lambda omni: omni.sleep(),
    "wake_up": lambda omni: (omni.sleep(), omni.wake_up()),
    "add_lora": lambda omni: omni.add_lora(LoRARequest("red", 1, "red")),
    "train": lambda omni: omni.collective_rpc("train"),
    "probe_device": lambda omni: values(run(omni, "raise")),
    "abort": lambda omni: values(run(omni, "break")),
    "open_session": in_a_session,
    "close_session": in_a_session,
}
ENDINGS = {"probe_device": "stage_error", "abort": "stage_error", "open_session": "session_lost"}


def hang_in(hook, omni, folder):
    """Returns the message about the worker, once its replacement has served."""
    failures = queue.Queue()
    omni.on_failure(failures.put)
    (folder / f"hang-{hook}").touch()
    if hook in ("sleep", "wake_up", "add_lora", "train"):
        with pytest.raises(RpcError, match=f"did not return from {hook} within"):
            TRIGGERS[hook](omni)
    else:
        pid = workers(omni, 0)[0]["pid"]
        assert TRIGGERS[hook](omni) == [ENDINGS.get(hook, pid)]
    failure = failures.get(timeout=60)
    omni.wake_up()
    assert values(run(omni, "a")) == [workers(omni, 0)[0]["pid"]] and gone(failure.pid)
    return failure.message


@pytest.mark.slow
def test_timeout_s_covers_every_hook_though_it_holds_the_gil(start, hanging, tmp_path):
    omni = start(hanging(gil=True, timeout_s=1, max_restarts=0))
    for hook in TRIGGERS:
        message = hang_in(hook, omni, tmp_path)
        assert f"did not return from {hook} within timeout_s (1 s)" in message


@pytest.mark.models
def test_a_hook_that_hangs_on_another_rank_costs_the_group(start, hanging, tmp_path):
    omni = start(hanging(group_size=2, devices="cpu", timeout_s=2))
    assert "from wake_up within timeout_s" in hang_in("wake_up", omni, tmp_path)


def test_without_timeout_s_a_hook_may_take_as_long_as_a_start(start, hanging, tmp_path):
    omni = start(hanging())
    [worker] = engine_parts(omni).scheduler._state.stages[0].workers
    assert worker.limits.hook_s == 300
    worker.limits = replace(worker.limits, hook_s=0.3)  # An init_timeout so short would not start.
    assert "from sleep within init_timeout" in hang_in("sleep", omni, tmp_path)


def test_a_replayed_call_that_always_hangs_uses_up_the_restarts(start, hanging, tmp_path):
    failures = queue.Queue()
    omni = start(hanging(timeout_s=1, max_restarts=1), keywords={"on_failure": failures.put})
    omni.collective_rpc("train", replay="state")
    (tmp_path / "hang-train").touch()
    os.kill(workers(omni, 0)[0]["pid"], signal.SIGKILL)
    assert [failures.get(timeout=60).given_up for _ in range(2)] == [False, True]


def test_a_slow_probe_holds_back_the_failure_so_that_no_request_follows_it(
    start, hanging, tmp_path
):
    omni = start(hanging(max_retries=0))
    (tmp_path / "poisoned").touch()
    poisoned = workers(omni, 0)[0]["pid"]
    assert values(run(omni, ["raise", "next"])) == ["stage_error", workers(omni, 0)[0]["pid"]]
    assert gone(poisoned)


def test_a_hung_inline_stage_fails_its_requests_until_it_returns(
    start, hanging, impatient, tmp_path
):
    omni = start(hanging(process=False))
    abandon_a_request(omni, tmp_path)
    [out] = run(omni, "waits")
    assert out.error.code == "worker_died" and "can't be killed" in out.error.message
    with pytest.raises(StartupError, match="runs inline and stayed"):
        omni.reload(0)
    (tmp_path / "release").touch()
    until(lambda: workers(omni, 0)[0]["state"] == "ready")
    assert values(run(omni, "next")) == [os.getpid()]
