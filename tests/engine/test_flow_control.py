"""Balancing, priorities and back-pressure."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import log, run, scripted, stage, until, until_idle, values, workers

MB = 10**6


def test_output_i_belongs_to_prompt_i_when_earlier_prompts_are_slower(start, tmp_path):
    omni = start(scripted("Scripted", tmp_path, runtime={"num_replicas": 2}), "upper")
    prompts = [{"prompt": f"p{i}", "do": f"sleep {0.02 * (10 - i)}"} for i in range(10)]
    outputs = run(omni, prompts)
    assert [(out.index, out.value) for out in outputs] == [(i, f"P{i}") for i in range(10)]


def test_work_goes_round_a_replica_that_turned_slow(start, tmp_path):
    omni = start(scripted("Scripted", tmp_path, runtime={"num_replicas": 2}))
    run(omni, ["warm"] * 3000)
    prompts = [{"prompt": "slow", "do": "gate open"}, *(f"q{i}" for i in range(200))]
    outputs = run(omni, prompts, py_generator=True)
    assert sorted(values(itertools.islice(outputs, 200))) == sorted(prompts[1:])
    (tmp_path / "open").touch()
    assert values(outputs) == ["slow"]
    assert len(log(tmp_path)) == 3201, "a recalled request ran twice"


def test_a_lower_priority_goes_first(start, tmp_path):
    omni = start(scripted("Scripted", tmp_path))
    with ThreadPoolExecutor(4) as pool:
        pool.submit(run, omni, {"prompt": "first", "do": "gate open"})
        until(lambda: log(tmp_path))
        for count, priority in enumerate((5, -1, 2), 1):
            pool.submit(run, omni, f"p{priority}", priority=priority)
            until(lambda count=count: omni.status()["stages"][0]["queued"] == count)
        (tmp_path / "open").touch()
    assert log(tmp_path) == ["do first", "do p-1", "do p2", "do p5"]


def test_prompts_are_read_only_as_fast_as_the_slowest_stage_works(start, tmp_path):
    omni = start("same", scripted("Scripted", tmp_path), "same")
    read = []
    prompts = (read.append(i) or {"prompt": i, "do": "sleep 0.02"} for i in itertools.count())
    for done, _ in enumerate(run(omni, prompts, py_generator=True), 1):
        assert len(read) <= done + 16
        if done == 40:
            break


@pytest.mark.slow
def test_memory_is_flat_with_an_instant_producer_and_a_slow_reader(start):
    reader = stage("checksum", engine_args={"delay": 0.05}, runtime={"num_replicas": 2})
    omni = start("block", reader)
    pids = [worker["pid"] for position in range(2) for worker in workers(omni, position)]
    processes = [psutil.Process(), *map(psutil.Process, pids)]
    shared, private = [], []
    for output in run(omni, [10 * MB] * 500, py_generator=True):
        assert output.value == 14 + 10 * MB
        shared.append(omni.status()["shared_bytes"])
        private.append(sum((m := each.memory_info()).rss - m.shared for each in processes))
    assert len(shared) == 500 and 10 * MB < max(shared) < 150 * MB
    assert max(private[50:]) < min(private[50:]) + 40 * MB


def test_many_callers_cannot_fill_a_join_from_its_fast_side(start, tmp_path):
    slow = scripted("Scripted", tmp_path, engine_input_source=[])
    omni = start("block", slow, stage("pid", engine_input_source=[0, 1]))
    with ThreadPoolExecutor(40) as pool:
        prompt = {"prompt": 10 * MB, "do": "gate open"}
        calls = [pool.submit(run, omni, prompt) for _ in range(40)]
        try:
            until(lambda: omni.status()["in_flight"] == 40 and log(tmp_path))
            until(lambda: omni.status()["shared_bytes"] >= 64 * MB)
        finally:
            (tmp_path / "open").touch()
        peak = 0
        for call in calls:
            peak = max(peak, omni.status()["shared_bytes"])
            assert call.result()[0].error is None
    assert peak < 200 * MB


def test_a_streaming_producer_waits_for_its_reader(start, tmp_path):
    echo = stage("Echo", engine_args={"folder": str(tmp_path), "tag": "echo"}, async_chunk=True)
    omni = start(scripted("Counter", tmp_path, runtime={"timeout_s": 1}), echo)
    run(omni, {"count": 1, "size": 1})
    prompt = {"count": 30, "size": MB, "trace": True, "echo": "sleep 1.5", "name": "big"}
    assert len(run(omni, prompt)[0].value) == 30
    lines = log(tmp_path)
    assert lines.index("echo big") < lines.index("yield 4")


@pytest.mark.parametrize("relayed", [False, True])
def test_a_caller_that_stops_reading_is_bounded_and_holds_nobody_up(start, tmp_path, relayed):
    relay = [scripted("Echo", tmp_path, async_chunk=True)] * relayed
    omni = start(scripted("Counter", tmp_path), *relay)
    stalled = omni.stream({"count": 150, "size": MB // 8, "trace": True})
    assert next(stalled).delta[0] == 0
    for _ in range(20):
        assert values(run(omni, {"count": 3})) == ["0 1 2 "]
    assert sum(line.startswith("yield") for line in log(tmp_path)) < 70
    assert omni.status()["shared_bytes"] < 75 * MB
    assert [out.delta[0] for out in stalled if not out.finished] == list(range(1, 150))
    until_idle(omni)


def test_a_stalled_stream_pauses_in_a_step_stage(start):
    omni = start("Steps")
    stalled = omni.stream("x" * 20_000)
    next(stalled)
    assert values(run(omni, "y" * 20_000)) == ["y" * 20_000]
    assert list(stalled)[-1].value == "x" * 20_000


@pytest.mark.parametrize(
    "keys", [{"runtime": {"max_batch_size": 1}}, {"engine_args": {"cooperative": False}}]
)
def test_a_step_stage_that_cannot_set_a_stalled_stream_aside_ends_it(start, keys):
    omni = start(stage("Steps", **keys))
    stalled = omni.stream({"prompt": "", "endless": True})
    next(stalled)
    assert values(run(omni, "y" * 20_000)) == ["y" * 20_000]
    assert list(stalled)[-1].error.code == "overloaded"


def test_a_streamed_prompt_is_read_only_as_fast_as_the_stage_takes_it(start, tmp_path):
    omni = start(scripted("Echo", tmp_path))
    ahead, released = threading.Event(), []

    def chunks():
        for number in range(1000):
            if number == 200:
                ahead.set()
            released.append((tmp_path / "open").exists())
            yield "x"

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, omni, {"prompt": chunks(), "do": "gate open"})
        assert ahead.wait(60)
        (tmp_path / "open").touch()
        assert values(call.result()) == ["x" * 1000]
    assert all(released[300:])
