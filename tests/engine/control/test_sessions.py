import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from orchestrator import EngineDeadError, OmniError, RequestFailed
from support import log, run, until, values


def test_a_sessions_requests_share_state_in_order_on_one_replica(start, toy, tmp_path):
    omni = start(toy("Memory", num_replicas=2))
    with omni.session() as one, omni.session() as other:
        prompts = [{"prompt": n, "pause": 0.01 * (n % 2)} for n in range(6)]
        pids, heard = zip(*values(run(one, prompts)), strict=True)
        assert len(set(pids)) == 1 and list(heard) == [list(range(n + 1)) for n in range(6)]
        [(pid, own)] = values(other.stream("a"))
        assert pid != pids[0] and own == ["a"]
        one.reset()
        assert values(run(one, "b")) == [(pids[0], ["b"])]
        assert values(run(omni, "plain")) == [None]
    until(lambda: len(log(tmp_path)) == 6)
    closed = {line for line in log(tmp_path) if line != "open"}
    assert closed == {"close [0, 1, 2, 3, 4, 5]", "close ['a']", "close ['b']"}
    with pytest.raises(OmniError, match="not open"):
        run(one, "late")


def test_a_busy_session_holds_up_no_other_and_an_interrupt_keeps_its_state(start, toy, tmp_path):
    omni = start(toy("Memory", num_replicas=2))
    with omni.session() as busy, omni.session() as free, omni.session() as behind:
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(run, busy, [{"prompt": "a", "gate": "never"}, "b"])]
            until(lambda: "waiting" in log(tmp_path))
            calls.append(pool.submit(run, behind, "c"))
            until(lambda: omni.status()["stages"][0]["queued"])
            assert run(free, "d")[0].value[1] == ["d"]
            busy.interrupt()
            assert values(calls[0].result()) == ["aborted", "aborted"]
            assert calls[1].result()[0].value[1] == ["c"]
        assert run(busy, "e")[0].value[1] == ["a", "e"]


def test_callers_wait_in_order_for_slots_in_all_stages_and_learn_their_place(start_async, toy):
    omni = start_async(
        toy("Memory", max_sessions=2), {**toy("Memory", max_sessions=3), "name": "b"}
    )
    places, served, leave = {n: [] for n in range(6)}, [], [asyncio.Event() for _ in range(6)]

    async def client(n):
        async with omni.session(on_position=places[n].append):
            served.append(n)
            await leave[n].wait()

    async def reach(condition):
        await asyncio.to_thread(until, condition)

    async def main():
        clients = [asyncio.create_task(client(n)) for n in range(6)]
        await reach(lambda: places[5] == [4])
        assert omni.status()["sessions"] == {"open": 2, "waiting": 4}
        clients[3].cancel()
        await reach(lambda: places[5][-1] == 3)
        for n, count in ((1, 3), (0, 4), (2, 5)):
            leave[n].set()
            await reach(lambda count=count: len(served) == count)
        for each in leave:
            each.set()
        await asyncio.wait(clients)

    asyncio.run(main())
    assert served == [0, 1, 2, 4, 5]
    assert places == {0: [], 1: [], 2: [1], 3: [2], 4: [3, 2, 1], 5: [4, 3, 2, 1]}
    assert omni.status()["sessions"] == {"open": 0, "waiting": 0}


def test_a_wait_can_time_out_or_end_with_the_engine(start, toy):
    omni = start(toy("Memory", max_sessions=1))
    with omni.session(), ThreadPoolExecutor() as pool:
        with pytest.raises(RequestFailed, match="no slot came free"):
            omni.session(timeout=0.1).__enter__()
        assert omni.status()["sessions"]["waiting"] == 0
        waiting = pool.submit(omni.session().__enter__)
        until(lambda: omni.status()["sessions"]["waiting"])
        omni.close()
        assert isinstance(waiting.exception(), EngineDeadError)


def test_a_killed_worker_ends_its_sessions_and_no_other(start_async, toy, tmp_path):
    omni = start_async(toy("Memory", num_replicas=2, max_sessions=1))

    async def ask(session, prompt):
        return values([out async for out in session.generate(prompt)])[0]

    async def main():
        async with omni.session() as doomed, omni.session() as safe:
            (pid, _), _ = await ask(doomed, "a"), await ask(safe, "b")
            running = asyncio.create_task(ask(doomed, {"prompt": "c", "gate": "never"}))
            await asyncio.to_thread(until, lambda: "waiting" in log(tmp_path))
            psutil.Process(pid).kill()
            assert "SIGKILL" in await doomed.wait_lost()
            assert [await running, await ask(doomed, "d")] == ["session_lost"] * 2
            assert (await ask(safe, "e"))[1] == ["b", "e"]
            async with omni.session() as new:
                assert (await ask(new, "f"))[1] == ["f"]

    asyncio.run(main())


def test_a_failed_open_hook_fails_that_sessions_requests(start, toy, tmp_path):
    omni = start(toy("Memory"))
    (tmp_path / "open_session").touch()
    with omni.session() as session:
        assert "open_session raised RuntimeError: no room" in run(session, "a")[0].error.message
    assert values(run(omni, "plain")) == [None]
