import random
import tracemalloc
from math import ceil

import pytest

from orchestrator.config.load import load_pipeline
from orchestrator.metrics.figures import of_task
from orchestrator.metrics.histogram import COUNTS, Histogram
from orchestrator.metrics.recorder import MetricsFiles, Recorder
from orchestrator.scheduler.interface import RequestEvent, Submission
from orchestrator.scheduler.stats import BatchStats, TaskStats
from orchestrator.wire.messages import UsageDetail
from support.metrics import stage, write


@pytest.fixture
def pipeline(tmp_path):
    return load_pipeline(write(tmp_path, stage("same")))


def request(submitted_at):
    return Submission("id", 0, None, (), (), None, submitted_at)


def test_percentiles_are_within_four_percent_and_buckets_are_exact():
    draw = random.Random(1).lognormvariate
    values = [*(draw(-4, 3) for _ in range(5000)), 0.0, 0.001, 0.25, 1e9]
    histogram = Histogram()
    for start in range(0, len(values), 700):
        histogram.add(values[start : start + 700])
    described = histogram.describe()
    for name, share in (("p50", 0.5), ("p90", 0.9), ("p99", 0.99)):
        exact = sorted(values)[ceil(share * len(values)) - 1]
        assert described[name] == pytest.approx(exact * 1000, rel=0.04)
    assert (described["count"], described["max"]) == (len(values), 1e12)
    for bound, count in described["buckets"]:
        assert count == sum(round(value * 1000, 9) <= bound for value in values)


def test_batch_sizes_are_whole():
    histogram = Histogram(COUNTS)
    histogram.add([3] * 8 + [17, 33])
    assert [histogram.describe()[key] for key in ("p50", "p90", "p99")] == [3, 17, 33]


def test_a_flood_keeps_exact_totals_in_flat_memory(pipeline, monkeypatch):
    monkeypatch.setattr("orchestrator.metrics.recorder._FLOOD_S", 600)
    recorder, draw = Recorder(pipeline, MetricsFiles(), None), random.Random(2).random

    def flood(turns):
        for _ in range(turns):
            tasks = [(["id"], [draw() / 1000], [0], [3], [0]) for _ in range(100)]
            recorder.add_stats([BatchStats(0, 1, 1, 1.01, 1, *columns) for columns in tasks])
            recorder.add_events([RequestEvent(request(1), "output", 1.01, last=True)] * 100)

    tracemalloc.start()
    try:
        flood(21)
        before = tracemalloc.get_traced_memory()[0]
        flood(210)
        assert tracemalloc.get_traced_memory()[0] - before < 50_000
    finally:
        tracemalloc.stop()
    requests, (totals,) = recorder.describe()
    assert requests["outcomes"] == {"ok": 23_100}
    assert (totals["visits"], totals["bytes_in"]) == (23_100, 69_300)
    assert totals["compute_ms"]["buckets"][-1][1] == 23_100
    assert totals["compute_ms"]["p90"] == pytest.approx(0.9, rel=0.06)


def test_the_decode_rate_leaves_out_the_first_token(pipeline):
    streamed = TaskStats(
        compute=9, detail=UsageDetail(tokens_out=11), queued=1, first_chunk=8, ended=10
    )
    assert of_task(streamed, pipeline.stages[0])["tokens_per_s"] == 5
    whole = TaskStats(compute=2, detail=UsageDetail(tokens_out=11), queued=1, ended=10)
    assert of_task(whole, pipeline.stages[0])["tokens_per_s"] == 5.5
