import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from support import ROOT, until
from tools.benchmarks import __main__ as bench
from tools.benchmarks import caller, peers, recovery, scaling
from tools.benchmarks.namespaces import offline
from tools.benchmarks.program import CHAIN, PASS_THROUGH, Side, start
from tools.benchmarks.report import Median, Row
from tools.benchmarks.turns import medians, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def command(*arguments):
    line = [sys.executable, "-m", "tools.benchmarks", *arguments]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_quick_form_measures_everything():
    result = command("--quick", "overhead", "loops", "concurrency", "recovery", "footprint")
    assert result.returncode == 0, result.stderr
    assert re.search(r"\d+ cores.*\nPython 3.*pyzmq \d", result.stdout)
    rows = re.findall(r"^\| (.*?) \| ([\d.,]+) .*? \| ([\d.,]+) ", result.stdout, re.MULTILINE)
    names = "\n".join(name for name, _, _ in rows)
    for subject in (
        *("latency", "under load", "1 MiB", "16 MiB", "64 MiB", "first result"),
        *("PSS", "idle", "peak memory", "kill -9", "loop of three", "at once"),
    ):
        assert subject in names
    for name, ours, peer in rows:
        assert peer != "0" and (ours != "0" or "idle" in name)


@pytest.mark.slow
def test_quick_form_of_scaling_bounds_every_row():
    rows = list(scaling.run(quick=True))
    names = "\n".join(row.name for row in rows)
    for subject in ("in a stream", "stages", "replicas", "waiting", "open streams", "1 ms"):
        assert subject in names
    for _, operations in scaling.PIPELINES:
        assert all(f"CPU time for each {each.name}," in names for each in operations)
    assert all(row.ratio > 0 and (row.at_most or row.at_least) for row in rows)


@pytest.fixture
def prefix():
    return offline() or pytest.skip("needs unshare and ip, and root or user namespaces")


def test_mosec_answers_a_batched_load_rightly(prefix):
    with start(Side("mosec", "mosec_peer:Batching", (*prefix, sys.executable))) as program:
        assert program.ask("load", 300) > 0  # The trial checks each answer.


def test_the_peers_are_left_out_where_they_can_t_be_confined(monkeypatch, capsys):
    monkeypatch.setattr(peers, "offline", lambda: None)
    assert list(peers.run(quick=True)) == []
    assert "the peers are left out" in capsys.readouterr().err


def test_what_runs_offline_has_loopback_and_no_route(prefix):
    script = "ip -oneline link show up; ip route; ip -6 route show default"
    seen = subprocess.run([*prefix, "sh", "-c", script], capture_output=True, text=True, check=True)
    assert [line.split()[1] for line in seen.stdout.splitlines()] == ["lo:"]


def test_a_restless_side_runs_only_in_its_turn():
    with running({"it": (replace(CHAIN, restless=True), PASS_THROUGH)}) as programs:
        program = programs["it"]
        family = program.members()
        assert len(family) == 4
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in family))
        with program.turn():
            assert program.ask("latency", 1) > 0
    until(lambda: not any(each.is_running() for each in family))


def test_rounds_rotate_and_a_row_shows_their_spread():
    clock = iter(range(1, 10))
    times = medians(3, "abc", lambda side: next(clock))
    assert [each.rounds for each in times.values()] == [[1, 6, 8], [2, 4, 9], [3, 5, 7]]
    row = Row("a time", "ms", times["a"], Median([4]), "a peer", at_most=2)
    assert str(row) == "| a time | 6 ms (1 to 8) | 4 ms: a peer | 1.5 | at most 2 |"


def test_unknown_name_is_refused():
    result = command("speed")
    assert result.returncode == 2
    assert "no benchmark 'speed'. Choose from: overhead, peers, " in result.stderr


@pytest.mark.parametrize(("ours", "status"), [(4.0, 0), (4.1, 1)])
def test_missed_target_sets_the_exit_status(monkeypatch, capsys, ours, status):
    row = Row("a time", "ms", ours, 1.0, "a peer", at_most=4)
    monkeypatch.setattr(recovery, "run", lambda quick: [row])
    monkeypatch.setattr(sys, "argv", ["bench", "recovery"])
    assert bench.main() == status
    assert ("MISSED" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize(
    "trial",
    [
        lambda line: caller.latency(line, 3),
        lambda line: caller.tensor(line, 3, 2**20),
        lambda line: caller.load(line, 3),
        lambda line: caller.flood(line, 3),
        lambda line: caller.stream(line, 3),
    ],
    ids=["a wrong value", "a wrong sum", "the wrong order", "one lost", "a chunk lost"],
)
def test_wrong_results_are_not_timed(trial):
    line = SimpleNamespace(
        one=lambda prompt: 0,
        many=lambda prompts: prompts[::-1],
        lazily=lambda prompts: list(enumerate(prompts))[1:],
        stream=lambda prompt: [3, 1],
    )
    with pytest.raises(RuntimeError, match="expected"):
        trial(line)
