"""Async stages: many requests on one event loop, each with its own end, limit and error."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import async_stages
import numpy as np
import pytest

from orchestrator import ConfigError, RpcError, Stage, StepStage
from orchestrator.scheduler import hangs
from orchestrator.scheduler.state import CALLER_BUFFER
from orchestrator.testing import run_stage
from orchestrator.wire.messages import WINDOW
from support import linux_only, on_loop, ref, run, stage, until, until_idle, values, workers

mine = partial(stage, file=async_stages.__file__)


@pytest.fixture(scope="module", params=["multi_process", "inline"])
def backend(request):
    return {"worker_backend": request.param}


@pytest.fixture(scope="module")
def actor(start_shared, backend):
    return start_shared(mine("Actor", runtime={"max_concurrency": 4}), keywords=backend)


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor()
    yield threads
    threads.shutdown(wait=False)


def get(omni, name):
    return omni.collective_rpc("get", args=(name,))[0][0]


def held(omni):
    return on_loop(omni, lambda parts: parts.scheduler.snapshot().stages[0].running)


def until_event(omni, event):
    until(lambda: event in get(omni, "events"), event)


def begin(omni, pool, prompt, on=None):
    """Start a request, and wait until the stage has it."""
    future = pool.submit(run, on or omni, [prompt])
    until_event(omni, prompt)
    return future


def test_requests_run_together_up_to_max_concurrency(actor):
    prompts = ["meet four 4"] * 30
    assert values(run(actor, prompts)) == prompts
    assert get(actor, "most") == 4


def test_each_is_answered_as_it_ends_and_an_error_is_its_own(actor):
    prompts = ["wait last", "raise secret", "cancel", "drop", "echo"]
    outputs = run(actor, prompts, py_generator=True)
    failed, cancelled, dropped, good = sorted(
        (next(outputs) for _ in range(4)), key=lambda o: o.index
    )
    assert "ValueError: secret" in failed.error.message
    assert "do_raise" in failed.error.traceback and "runners" not in failed.error.traceback
    assert (cancelled.error.code, dropped.dropped, good.value) == (
        "stage_error",
        "as asked",
        "echo",
    )
    run(actor, "open last")
    assert values(outputs) == ["wait last"]
    assert get(actor, "events").count("raise secret") == 1


def test_an_abort_cancels_only_its_task(actor, pool):
    victim, neighbour = begin(actor, pool, "wait never"), begin(actor, pool, "wait later")
    actor.abort(get(actor, "ids")["wait never"])
    until_event(actor, "cancelled wait never")
    run(actor, "open later")
    assert values(victim.result() + neighbour.result()) == ["aborted", "wait later"]


def test_a_slow_reader_holds_up_only_its_own_generator(actor):
    stream = actor.stream("stream 3000")
    first = next(stream)
    until(lambda: get(actor, "yielded") >= CALLER_BUFFER)
    assert values(run(actor, ["echo"] * 50)) == ["echo"] * 50
    assert get(actor, "yielded") <= CALLER_BUFFER + 2 * WINDOW
    assert "".join(out.delta or "" for out in [first, *stream]) == "x" * 3000


def test_a_sessions_next_request_waits_for_the_cleanup_of_an_aborted_one(actor, pool):
    with actor.session() as session:
        assert values(run(session, ["count", "count"])) == [1, 2]
        aborted = begin(actor, pool, "linger tidy", on=session)
        session.interrupt()
        assert values(aborted.result()) == ["aborted"]
        after = pool.submit(run, session, ["echo after"])
        until(lambda: held(actor) == 2)
        run(actor, "open tidy")
        assert values(after.result()) == ["echo after"]
    until_event(actor, "close_session")
    events = get(actor, "events")
    assert events.index("cancelled linger tidy") < events.index("echo after")


def test_sleep_and_reload(start, backend):
    omni = start(mine("Actor"), keywords=backend)
    omni.sleep()
    omni.wake_up()
    assert get(omni, "events") == ["warmup", "sleep", "wake_up"]
    with pytest.raises(RpcError, match="no attribute 'nothing'"):
        get(omni, "nothing")
    omni.reload(0, tag="second")
    assert values(run(omni, ["tag"])) == ["second"]


def test_a_log_record_names_its_own_request(start, backend, caplog, capfd):
    omni = start(mine("Actor"), keywords=backend)
    outputs = run(omni, ["log both", "log both"])
    omni.close()
    text = caplog.text + capfd.readouterr().err
    for out in outputs:
        assert f"request {out.request_id}: hello from <{out.request_id}>" in text


def test_close_is_awaited_on_the_same_loop(start, backend, tmp_path):
    path = tmp_path / "closed"
    start(mine("Closer", engine_args={"path": str(path)}), keywords=backend).close()
    assert path.read_text() == "same loop: True"


def test_items_run_together_and_a_dropped_one_leaves_its_list(start):
    omni = start(mine("Actor", for_each=True))
    [out] = run(omni, [{"prompt": ["wait items", "drop", "open items"]}])
    assert out.value == ["wait items", "open items"]


def test_chunks_stream_from_one_async_stage_into_another(start):
    omni = start(mine("spell"), mine("Brackets", async_chunk=True))
    short, long, dropped = run(omni, ["ab", "c" * 1000, "d4e"])
    assert (short.value, long.value) == ("[a][b].", "[c]" * 1000 + ".")
    assert dropped.dropped == "a digit"


def test_a_loop_of_a_function_that_takes_its_request_and_arguments(start):
    repeat = {"until": ref("is_long", async_stages.__file__), "max_rounds": 3}
    omni = start(mine("grow", engine_args={"mark": "-"}, repeat=repeat))
    assert values(run(omni, ["a", "abc"])) == ["a-0-1", "abc-0"]


def test_shared_memory_comes_back_without_the_collector(start, backend):
    omni = start(mine("double"), mine("double"), keywords=backend)
    gc.disable()
    try:
        outputs = run(omni, [{"prompt": np.full(2**16, number)} for number in range(40)])
        assert [out.value.sum() for out in outputs] == [n * 2**18 for n in range(40)]
        del outputs
        until_idle(omni)
    finally:
        gc.enable()


def test_timeout_s_costs_one_request_while_its_neighbours_keep_finishing(start, pool):
    omni = start(mine("Actor", runtime={"timeout_s": 1}))
    progressing, stuck = begin(omni, pool, "progress done"), begin(omni, pool, "wait never")
    until(lambda: run(omni, "echo")[0].value and stuck.done())
    assert "within timeout_s (1 s)" in stuck.result()[0].error.message
    run(omni, "open done")
    assert values(progressing.result()) == ["progress done"]
    assert values(run(omni, ["wait never"])) == ["timeout"]
    assert get(omni, "events").count("cancelled wait never") == 2
    assert workers(omni, 0)[0]["restarts"] == 0


@pytest.mark.parametrize("how", ["sleep", "child", pytest.param("gil", marks=linux_only)])
def test_timeout_s_catches_a_blocked_loop_and_spares_the_neighbour(start, how):
    omni = start(mine("Actor", runtime={"timeout_s": 1}))
    neighbour = f"outlive {workers(omni, 0)[0]['pid']}"
    assert values(run(omni, [f"block {how}", neighbour])) == ["timeout", neighbour]


@pytest.mark.parametrize("prompt", ["swallow", "block sleep"])
def test_an_aborted_request_that_does_not_end_is_a_hang(start, pool, monkeypatch, prompt):
    monkeypatch.setattr(hangs, "ABANDONED_S", 0.3)
    omni = start(mine("Actor"))
    begin(omni, pool, prompt)
    neighbour = f"outlive {workers(omni, 0)[0]['pid']}"
    request_id, spared = get(omni, "ids")[prompt], pool.submit(run, omni, [neighbour])
    until(lambda: held(omni) == 2)
    omni.abort(request_id)
    assert spared.result(60)[-1].value == neighbour
    assert workers(omni, 0)[0]["restarts"] == 1


def test_a_request_that_swallows_its_timeout_fails_and_its_worker_is_replaced(start):
    omni = start(mine("Actor", runtime={"timeout_s": 0.5}))
    assert values(run(omni, ["swallow"])) == ["timeout"]
    until(lambda: workers(omni, 0)[0]["restarts"], "the worker's restart")


def test_a_crash_fails_only_the_request_that_causes_it(start):
    omni = start(mine("Actor", runtime={"max_retries": 1}))
    assert values(run(omni, ["echo a", "exit", "echo b"])) == ["echo a", "worker_died", "echo b"]


def test_run_stage_keeps_one_loop_even_when_called_from_another():
    async def meet(text):
        arrived.append(asyncio.get_running_loop())
        while len(arrived) < 2:
            await asyncio.sleep(0)
        return text.upper()

    async def in_a_notebook():
        return run_stage(meet, ["c"])

    arrived = []
    good, bad = run_stage(meet, ["a", 1])
    assert (good.value, bad.error.code) == ("A", "stage_error")
    assert asyncio.run(in_a_notebook())[0].value == "C"
    assert len(set(arrived)) == 1
    assert run_stage(async_stages.spell, ["x" * 600])[0].chunks == ["x"] * 600
    assert run_stage(async_stages.Brackets(), [["a", "b"]], chunked=True)[0].value == "[a][b]."


def test_every_request_can_have_a_thread():
    everyone = threading.Barrier(64, timeout=60)  # Python's own default is 32 at most.

    async def meet(text):
        await asyncio.gather(asyncio.to_thread(everyone.wait), asyncio.to_thread(everyone.wait))
        return text

    assert [each.value for each in run_stage(meet, ["a"] * 32)] == ["a"] * 32


def test_a_lambda_around_an_async_function_is_told_to_await():
    [result] = run_stage(lambda text: async_stages.spell(text), ["a"])
    assert "await it in an `async def` stage" in result.error.message


async def _async(self, *arguments):
    pass


def _plain(self, *arguments):
    pass


@pytest.mark.parametrize(
    ("base", "methods", "message"),
    [
        (Stage, {"process_batch": _async}, "process_batch can't be async"),
        (Stage, {"process": _async, "abort": _async}, "abort can't be async"),
        (Stage, {"process": _async, "process_batch": _plain}, "and process_batch is not"),
        (Stage, {"process": _plain, "close": _async}, "close is async, and process is not"),
        (Stage, {"process_chunk": _async, "finish": _plain}, "and finish is not"),
        (StepStage, {"add": _plain, "step": _async}, "step can't be async in a StepStage"),
    ],
)
def test_a_method_that_cannot_be_async_is_refused_by_name(base, methods, message):
    with pytest.raises(ConfigError, match=message):
        run_stage(type("Mine", (base,), methods)(), ["a"])


def test_an_async_hook_and_an_async_group_are_refused(start):
    with pytest.raises(ConfigError, match="its when hook is async"):
        start(mine("spell", when=ref("is_any", async_stages.__file__)))
    with pytest.raises(ConfigError, match="is async, and the ranks of a group"):
        start(mine("spell", runtime={"group_size": 2}))


def test_a_plain_stage_has_no_event_loop(start):
    async def called(stage):
        pass

    omni = start("words")
    assert omni.collective_rpc(lambda stage: "asyncio" in __import__("sys").modules) == [[False]]
    with pytest.raises(RpcError, match="only a stage whose `process` is async"):
        omni.collective_rpc(called)
