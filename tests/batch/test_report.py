"""The file itself: what a large run's page lists, what it costs, and that it is never torn."""

import json
import re
import resource
import tracemalloc

import pytest

from orchestrator.batch.report import write_report
from orchestrator.batch.report.scan import ReportLimits
from support.report import failure, line, make_folder


def read(page):
    """The page's rows, and what it says of the run."""
    blocks = re.findall(
        r'<script type="application/json"[^>]*>(.*?)</script>', page.read_text(), re.S
    )
    *rows, run = map(json.loads, blocks)
    return [row for block in rows for row in block], run


def test_past_the_first_rows_a_flood_of_failures_does_not_hide_a_rare_one(tmp_path):
    errors = {n: failure("worker_died") for n in range(5, 900)} | {950: failure("timeout", 1)}
    folder = make_folder(tmp_path, (line(n, error=errors.get(n)) for n in range(1000)))
    rows, run = read(write_report(folder, ReportLimits(rows=10, failures=30)))
    assert [row["index"] for row in rows] == [*range(35), 950]
    assert (run["ok"], run["failed"], run["first"]) == (104, 896, 10)
    assert run["failures"] == [
        {"code": "worker_died", "stage": 0, "count": 895, "listed": 30},
        {"code": "timeout", "stage": 1, "count": 1, "listed": 1},
    ]


def test_long_texts_are_cut_before_rows_are_dropped_and_short_ones_stay_whole(tmp_path):
    folder = make_folder(tmp_path, (line(n, "short", "x" * 5000) for n in range(100)))
    rows, _ = read(write_report(folder, ReportLimits(text_bytes=100 * 1005)))
    assert len(rows) == 100
    assert rows[-1]["prompt"] == [{"text": "short"}]
    assert rows[-1]["outputs"] == [{"text": "x" * 1000, "cut": 4000, "stage": 0}]


def test_the_page_has_a_size_limit_and_still_lists_some_of_each_failure(tmp_path):
    errors = {n: failure("stage_error") for n in range(200, 399)} | {399: failure("timeout")}
    folder = make_folder(tmp_path, (line(n, "<" * 999, error=errors.get(n)) for n in range(400)))
    page = write_report(folder, ReportLimits(page_bytes=400_000, rare=2))
    rows, run = read(page)
    assert page.stat().st_size < 450_000
    assert run["first"] == 50  # Of 6 kB each once escaped, in three quarters of the page.
    assert [kind["listed"] for kind in run["failures"]] == [len(rows) - run["first"] - 1, 1]
    assert rows[-1]["index"] == 399


def test_a_row_with_very_many_outputs_says_how_many_more(tmp_path):
    images = [{"stage_id": 0, "type": "image", "path": f"image/000000-{n}.png"} for n in range(100)]
    [row], _ = read(write_report(make_folder(tmp_path, [line(0, outputs=images)])))
    assert (len(row["outputs"]), row["more"]) == (64, 36)


def test_the_charts_sample_the_whole_run_and_leave_failures_out(tmp_path):
    lines = [line(n, ms=n) for n in range(4000)] + [line(4000, ms=1e6, error=failure("timeout"))]
    folder = make_folder(tmp_path, lines)
    latency = read(write_report(folder))[1]["latency"]
    assert (latency["p50"], latency["p95"], latency["high"]) == (1999.5, 3799, 3999)
    assert latency["counts"] == [125] * 32
    run = read(write_report(folder, ReportLimits(rows=10, timed=500)))[1]
    assert 400 < run["timed"] < 600
    assert run["latency"]["p50"] == pytest.approx(2000, rel=0.15)


def test_memory_does_not_grow_with_the_run(tmp_path):
    peaks = []
    for count in (1000, 10_000):
        lines = (line(n, error=failure("timeout") if n % 2 else None) for n in range(count))
        folder = make_folder(tmp_path / str(count), lines)
        tracemalloc.start()
        write_report(folder, ReportLimits(rows=100, failures=100, timed=100))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 30_000


def test_lines_that_cannot_be_read_are_counted_and_cost_no_others(tmp_path):
    folder = make_folder(tmp_path, [line(0), [1], {"index": "one"}, line(3)])
    with open(folder / "results.jsonl", "ab") as file:
        file.write(b"\n\xff\n" + b"[" * 100_000 + b'\n{"index": 4, "pro')
    rows, run = read(write_report(folder))
    assert ([row["index"] for row in rows], run["ok"], run["unreadable"]) == ([0, 3], 2, 5)


def test_a_write_that_fails_leaves_the_old_page_and_nothing_else(tmp_path):
    folder = make_folder(tmp_path, map(line, range(100)))
    before = write_report(folder).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 1, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_report(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder / "report.html").read_bytes() == before
    assert {file.name for file in folder.iterdir()} == {"report.html", "results.jsonl", "run.json"}
