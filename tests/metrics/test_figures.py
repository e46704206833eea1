"""One pipeline with every kind of stage: its figures, its files of them, and its timeline."""

import json
import os
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest

from orchestrator import Omni
from orchestrator.api.outputs import metrics_of
from support import run, workers
from support.metrics import PAUSE_MS, STAGES, stage, write

GOOD = 6
NAMES = ("picky", "words", "Reader", "speak", "Batcher", "Stepper", "items")


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    path = write(
        folder,
        stage("picky", runtime={"process": False}),
        stage("words", final_output=True),
        stage("Reader", async_chunk=True),
        stage("speak", final_output=True),
        stage(
            "Batcher",
            engine_input_source=[0],
            runtime={"max_batch_size": 3, "batch_wait_ms": 60_000},
            final_output=True,
        ),
        stage("Stepper", engine_input_source=[4], final_output=True),
        stage(
            "slow",
            name="items",
            engine_input_source=[0],
            custom_process_input_func=f"{STAGES}:split",
            for_each=True,
            final_output=True,
        ),
    )
    began = time.time()
    with Omni(path, log_stats=str(folder / "stats"), trace=str(folder / "trace.json")) as omni:
        unused = omni.metrics()
        outputs = run(omni, [*["one two three"] * GOOD, "bad", object()])
        pids = [workers(omni, position)[0]["pid"] for position in range(len(NAMES))]
    by_request = defaultdict(list)
    for out in outputs:
        by_request[out.request_id].append(out)
    good = {key: metrics_of(outs) for key, outs in by_request.items() if outs[0].error is None}
    return SimpleNamespace(**locals(), totals=omni.metrics())


def of_stage(done, name):
    return [figures["stages"][NAMES.index(name)] for figures in done.good.values()]


def test_a_request_accounts_for_its_time_at_each_stage(done):
    assert len(done.good) == GOOD
    for figures in done.good.values():
        assert [each["stage_id"] for each in figures["stages"]] == list(range(len(NAMES)))
        for each in figures["stages"]:
            spent = each["wait_ms"] + each["compute_ms"] + each["transfer_ms"]
            assert each["transfer_ms"] > 0 and each["bytes_in"] > 0
            assert spent <= figures["latency_ms"] + 0.01
    assert all(each["compute_ms"] >= 3 * PAUSE_MS for each in of_stage(done, "words"))
    assert max(each["wait_ms"] for each in of_stage(done, "words")) >= 3 * PAUSE_MS
    assert all(16_000 < each["bytes_out"] < 16_500 for each in of_stage(done, "speak"))


def test_an_output_has_the_stages_that_had_ended_by_then(done):
    text = next(out for out in done.outputs if out.stage_id == 1).metrics
    assert {0, 1} <= {each["stage_id"] for each in text["stages"]} <= {0, 1, 2, 4, 5, 6}
    assert PAUSE_MS <= text["first_chunk_ms"] <= text["latency_ms"]
    (failed,) = next(outs for outs in done.by_request.values() if outs[0].index == GOOD)
    assert [each["stage_id"] for each in failed.metrics["stages"]] == [0]


def test_tokens_chunks_sound_and_batches(done):
    for each in of_stage(done, "words"):
        assert (each["tokens_in"], each["tokens_out"]) == (7, 3)
        assert each["first_chunk_ms"] >= PAUSE_MS and each["tokens_per_s"] > 0
    for each in of_stage(done, "speak"):
        assert each["audio_s"] == 0.5 and "tokens_out" not in each
        assert each["real_time_factor"] == pytest.approx(each["compute_ms"] / 500, abs=1e-3)
    assert {each["batch_size"] for each in of_stage(done, "Batcher")} == {3}
    assert {each["batch_size"] for each in of_stage(done, "speak")} == {1}


def test_items_add_up(done):
    for each in of_stage(done, "items"):
        assert each["visits"] == 3 and each["compute_ms"] >= 3 * PAUSE_MS


def test_totals_are_exact_and_outlast_the_engine(done):
    totals = json.loads(json.dumps(done.totals, allow_nan=False))
    outcomes = {"ok": GOOD, "stage_error": 1, "invalid_request": 1}
    assert totals["requests"]["outcomes"] == outcomes
    assert totals["requests"]["latency_ms"]["max"] == pytest.approx(
        max(each["latency_ms"] for each in done.good.values()), abs=0.01
    )
    for name, summed in zip(NAMES[1:], totals["stages"][1:], strict=True):
        assert (summed["name"], summed["completed"], summed["queued"]) == (name, GOOD, 0)
        assert summed["bytes_out"] == sum(each["bytes_out"] for each in of_stage(done, name))
        compute = sum(each["compute_ms"] for each in of_stage(done, name))
        assert summed["compute_ms"]["sum"] == pytest.approx(compute, abs=0.1)
        assert 0 < summed["utilization"] <= 1
    picky, words, _, speak, batcher, _, items = totals["stages"]
    assert (picky["failed"], picky["visits"], items["visits"]) == (1, GOOD + 1, 3 * GOOD)
    assert (words["tokens_in"], words["tokens_out"], speak["audio_s"]) == (42, 18, 3.0)
    assert batcher["batch_size"]["buckets"][:3] == [[1, 0], [2, 0], [4, GOOD]]
    assert [row["pid"] for row in totals["memory"] if row["peak_rss_bytes"]][1:] == done.pids
    assert totals["active_s"] * 1000 >= totals["requests"]["latency_ms"]["max"] - 0.01


def test_before_any_request(done):
    assert done.unused["active_s"] == 0 and done.unused["bottleneck"]["stage_id"] is None
    assert done.unused["stages"][0]["compute_ms"]["p50"] is None
    json.dumps(done.unused, allow_nan=False)


def test_log_stats_has_a_file_for_each_stage_and_a_line_for_each_visit(done):
    files = sorted((done.folder / "stats").iterdir())
    assert [each.name for each in files] == [f"stage-{n}-{k}.jsonl" for n, k in enumerate(NAMES)]
    lines = [[json.loads(line) for line in each.read_text().splitlines()] for each in files]
    assert [len(each) for each in lines] == [GOOD + 1, *[GOOD] * 5, 3 * GOOD]
    for line in lines[1]:
        assert done.began <= line.pop("time") <= time.time() + 0.001
        assert done.good[line.pop("request_id")]["stages"][1] == line


@pytest.fixture(scope="module")
def events(done):
    return json.loads((done.folder / "trace.json").read_text())["traceEvents"]


def test_the_timeline_shows_every_request_in_every_process(done, events):
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert names[os.getpid()] == "requests" and len(names) == 1 + len(NAMES)
    assert names[done.pids[1]] == "stage 1 (words), worker 0"
    for request_id, figures in done.good.items():
        own = [e for e in events if e["ph"] == "X" and e["args"]["request_id"] == request_id]
        assert {e["pid"] for e in own} == set(names)
        (whole,) = (e for e in own if e["cat"] == "request")
        assert whole["dur"] == pytest.approx(figures["latency_ms"] * 1000, abs=2)
        assert all(whole["ts"] <= e["ts"] <= whole["ts"] + whole["dur"] - e["dur"] for e in own)
        words = [e for e in own if e["pid"] == done.pids[1]]
        assert {e["cat"] for e in words} == {"wait", "visit", "compute", "transfer", "chunk"}
        assert sum(e["cat"] == "chunk" for e in words) == 3
        computing = sum(e["dur"] for e in words if e["cat"] == "compute")
        assert computing == pytest.approx(figures["stages"][1]["compute_ms"] * 1000, abs=10)
    outcomes = [e["args"]["outcome"] for e in events if e.get("cat") == "request"]
    assert sorted(outcomes) == [*["ok"] * GOOD, "stage_error"]


def test_the_slices_of_each_track_nest(done, events):
    tracks = defaultdict(list)
    for event in (each for each in events if each["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for slices in tracks.values():
        enclosing = []
        for start, end in sorted(slices, key=lambda each: (each[0], -each[1])):
            enclosing = [until for until in enclosing if until > start]
            assert start <= end <= min(enclosing, default=end)
            enclosing.append(end)
    named = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert named.keys() == tracks.keys()
    working = [pid for (pid, _), name in named.items() if name.startswith("work")]
    assert (working.count(done.pids[3]), working.count(done.pids[4])) == (1, 3)


def test_arrows_lead_from_each_request_through_its_visits(done, events):
    starts = {
        (e["pid"], e["tid"], e["ts"]): e["args"]["request_id"]
        for e in events
        if e.get("cat") in ("request", "visit")
    }
    flows = defaultdict(list)
    for event in (each for each in events if each.get("cat") == "flow"):
        flows[event["id"]].append((event["ph"], starts[event["pid"], event["tid"], event["ts"]]))
    paths = {steps[0][1]: steps for steps in flows.values()}
    for request_id in done.good:
        assert paths[request_id] == [(phase, request_id) for phase in "s" + "t" * 8 + "f"]
