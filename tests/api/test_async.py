"""`AsyncOmni`, aborts and timeouts."""

import asyncio
import functools
import time

import numpy as np
import pytest

from orchestrator import EngineDeadError, InvalidRequest
from support import engine_parts, log, scripted, stage, until, until_idle, values


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def collect(stream):
    return [output async for output in stream]


def begin(omni, *args, **kwargs):
    return asyncio.create_task(collect(omni.generate(*args, **kwargs)))


async def when(condition):
    await asyncio.to_thread(until, condition)


@asynchronous
async def test_chunks_come_with_the_text_so_far(start_async):
    async with start_async("words") as omni:
        outputs = await collect(omni.generate("a b", "mine"))
    assert [(out.delta, out.value, out.finished) for out in outputs] == [
        ("a ", "a ", False),
        ("b ", "a b ", False),
        (None, "a b ", True),
    ]
    assert {out.request_id for out in outputs} == {"mine"}
    with pytest.raises(EngineDeadError):
        await omni.check_health()


@asynchronous
async def test_many_requests_at_once_each_get_their_own(start_async):
    omni = start_async("words", "upper")
    results = await asyncio.gather(*(collect(omni.generate(f"n {i}")) for i in range(500)))
    assert [values(each) for each in results] == [[f"N {i} "] for i in range(500)]


@asynchronous
async def test_a_live_id_is_refused_and_is_free_again_after_a_break(start_async, tmp_path):
    omni = start_async(scripted("Counter", tmp_path))
    async for _ in omni.generate({"at": 1, "do": "gate never"}, "one"):
        with pytest.raises(InvalidRequest, match="'one'"):
            await collect(omni.generate({}, "one"))
        assert omni.status()["in_flight"] == 1
        break
    assert (await collect(omni.generate({"count": 2}, "one")))[-1].value == "0 1 "
    assert "do aborted" in log(tmp_path)


@asynchronous
async def test_cancelling_the_task_aborts_the_request(start_async, tmp_path):
    omni = start_async(scripted("Scripted", tmp_path))
    task = begin(omni, {"prompt": "p", "do": "gate never"})
    await when(lambda: log(tmp_path))
    task.cancel()
    await when(lambda: "do aborted" in log(tmp_path))
    assert omni.status()["in_flight"] == 0


@pytest.mark.parametrize("backend", ["multi_process", "inline"])
@asynchronous
async def test_an_abort_at_each_stage_queued_and_running(start_async, tmp_path, backend):
    tags = ["a", "b", "c"]
    stages = [scripted("Scripted", tmp_path, tag) for tag in tags]
    omni = start_async(*stages, keywords={"worker_backend": backend})
    for position, tag in enumerate(tags):
        (tmp_path / "log").unlink(missing_ok=True)
        running = begin(omni, {"prompt": "running", tag: "gate never"}, "running")
        await when(lambda tag=tag: f"{tag} running" in log(tmp_path))
        queued = begin(omni, "queued", "queued")
        await when(lambda at=position: omni.status()["stages"][at]["queued"] == 1)
        for name, task in (("queued", queued), ("running", running)):
            await omni.abort(name)
            assert values(await task) == ["aborted"]
        assert values(await collect(omni.generate("after"))) == ["after"]
        lines = log(tmp_path)
        assert [line[0] for line in lines if "running" in line] == tags[: position + 1]
        assert [line[0] for line in lines if "queued" in line] == tags[:position]
        assert f"{tag} aborted" in lines
    await omni.abort("unknown")


@asynchronous
async def test_an_abort_closes_a_generator_and_reaches_its_reader(start_async, tmp_path):
    echo = scripted("Echo", tmp_path, "echo", async_chunk=True)
    omni = start_async(scripted("Counter", tmp_path), echo)
    outputs = []
    async for output in omni.generate({"count": 10**9}, "endless"):
        outputs.append(output)
        if len(outputs) == 10:
            await omni.abort("endless")
    assert [out.error.code for out in outputs if out.finished] == ["aborted"]
    assert outputs[-1].finished
    await when(lambda: {"do closed", "do aborted", "echo aborted"} <= set(log(tmp_path)))


@asynchronous
async def test_aborting_200_requests_with_large_tensors_frees_their_memory(start_async, tmp_path):
    omni = start_async("same", scripted("Scripted", tmp_path), "checksum")
    prompt = {"prompt": np.ones(2**20, np.uint8), "name": "large", "do": "gate never"}
    tasks = [begin(omni, prompt, str(number)) for number in range(200)]
    await when(lambda: omni.status()["in_flight"] == 200 and log(tmp_path))
    assert omni.status()["shared_bytes"] >= 200 * 2**20
    for number in range(200):
        await omni.abort(str(number))
    assert [values(each) for each in await asyncio.gather(*tasks)] == [["aborted"]] * 200
    await asyncio.to_thread(until_idle, omni)


@asynchronous
async def test_a_timeout_counts_while_queued_and_while_running(start_async, tmp_path):
    omni = start_async(scripted("Scripted", tmp_path))
    running = begin(omni, {"prompt": "p", "do": "gate never"}, "running")
    await when(lambda: log(tmp_path))
    assert values(await collect(omni.generate("queued", timeout=0.05))) == ["timeout"]
    await omni.abort("running")
    await running
    (output,) = await collect(omni.generate({"prompt": "p", "do": "gate never"}, timeout=0.2))
    assert (output.error.code, output.error.stage_id) == ("timeout", 0)
    assert "do queued" not in log(tmp_path)


@asynchronous
async def test_past_max_queued_a_request_is_overloaded(start_async, tmp_path):
    omni = start_async(scripted("Scripted", tmp_path), runtime={"max_queued": 2})
    tasks = [begin(omni, {"prompt": number, "do": "gate open"}) for number in range(5)]
    assert [values(await task) for task in tasks[3:]] == [["overloaded"]] * 2
    (tmp_path / "open").touch()
    assert [values(await task) for task in tasks[:3]] == [[0], [1], [2]]


@asynchronous
async def test_max_queued_counts_those_that_wait_behind_a_quick_first_stage(start_async, tmp_path):
    first = stage("same", final_output=True)
    last = scripted("Scripted", tmp_path, final_output=True)
    omni = start_async(first, last, runtime={"max_queued": 2})
    streams = [omni.generate({"prompt": number, "do": "gate open"}) for number in range(5)]
    assert values([await anext(each) for each in streams]) == [0, 1, 2, "overloaded", "overloaded"]
    (tmp_path / "open").touch()
    assert [values(await collect(each)) for each in streams] == [[0], [1], [2], [], []]


@asynchronous
async def test_a_reader_that_is_slower_than_its_stream_lets_other_tasks_run(start_async, tmp_path):
    omni = start_async(scripted("Counter", tmp_path))
    stream = omni.generate({"count": 500})
    await anext(stream)
    await when(lambda: not omni.status()["in_flight"])  # So the reader need never wait.
    other = asyncio.create_task(asyncio.sleep(0))
    while not other.done():
        assert not (await anext(stream)).finished
        time.sleep(0.001)


@pytest.mark.parametrize("kind", ["Echo", "Steps", "Ponderer"])
@asynchronous
async def test_a_live_prompt_is_answered_chunk_by_chunk(start_async, tmp_path, kind):
    omni = start_async(stage(kind, engine_args={"folder": str(tmp_path)}))
    heard = asyncio.Queue()

    async def microphone():
        for letter in "abc":
            yield letter
            assert await heard.get() == letter

    async for output in omni.generate({"prompt": microphone()}):
        if output.delta is not None:
            heard.put_nowait(output.delta)
    assert output.value == "abc"


@asynchronous
async def test_a_stage_that_takes_no_chunks_gets_a_streamed_prompt_merged(start_async):
    omni = start_async("upper")
    assert values(await collect(omni.generate({"prompt": iter(["a", "b"] * 500)}))) == ["AB" * 500]


@asynchronous
async def test_a_streamed_prompt_that_raises_fails_and_one_that_is_left_is_cancelled(
    start_async, tmp_path
):
    omni = start_async(scripted("Echo", tmp_path))
    closed = asyncio.Event()

    async def unplugged():
        yield "a"
        raise OSError("unplugged")

    async def silent():
        try:
            yield "a"
            await asyncio.Event().wait()
        finally:
            closed.set()

    error = (await collect(omni.generate({"prompt": unplugged()})))[-1].error
    assert error.code == "invalid_request" and "unplugged" in error.message
    async for _ in omni.generate({"prompt": silent()}):
        break
    await closed.wait()


@asynchronous
async def test_a_streamed_prompt_is_left_unread_if_its_request_ends_first(start_async, tmp_path):
    omni = start_async(scripted("Echo", tmp_path))
    tasks, read = asyncio.all_tasks(), []

    async def silent():
        read.append(True)
        yield await asyncio.Event().wait()

    call = begin(omni, {"prompt": silent()}, "brief")
    await asyncio.sleep(0)
    until(
        lambda: omni.status()["in_flight"] and not engine_parts(omni).scheduler._state.caller.queued
    )
    await omni.abort("brief")  # This loop has had no turn in which to begin reading.
    omni.close()
    assert values(await call) == ["aborted"]
    await asyncio.to_thread(omni.close)
    assert asyncio.all_tasks() == tasks and not read


@asynchronous
async def test_closing_ends_what_is_in_flight(start_async, tmp_path):
    omni = start_async(scripted("Scripted", tmp_path))
    tasks = [begin(omni, {"prompt": "p", "do": "gate never"}) for _ in range(3)]
    await when(lambda: omni.status()["in_flight"] == 3)
    omni.close()
    assert [values(each) for each in await asyncio.gather(*tasks)] == [["aborted"]] * 3
