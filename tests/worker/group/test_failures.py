"""A group fails and restarts as one worker, and says which rank was at fault."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from orchestrator import StartupError
from support import gone, run, stage, until, values, workers
from support.group import GROUP_STAGES, group, notes, pids, started

pytestmark = [pytest.mark.models, pytest.mark.first]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures")
    with started(folder, group("Calls", folder, runtime={"max_retries": 1})) as omni:
        omni.failures = []
        omni.on_failure(omni.failures.append)
        yield omni


@pytest.fixture
def omni(watched):
    """Afterwards, all the old ranks have gone and new ones serve."""
    old = pids(watched)
    watched.failures.clear()
    yield watched
    until(lambda: all(map(gone, old)), "the old ranks to go")
    assert values(run(watched, [{"prompt": 1}])) == [3]


def failure(omni):
    return until(lambda: omni.failures, "the failure's announcement")[0].message


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_killed_costs_no_request(omni, rank):
    """Rank 0 sits in a collective, which raises when rank 1 dies."""
    name, pid = f"stalled{rank}", pids(omni)[rank]
    prompts = [{"prompt": 5, "do": "stall_once", "name": name}, {"prompt": 1}, {"prompt": 2}]
    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(run, omni, prompts)
        until(lambda: all((omni.folder / f"{name}-{each}").exists() for each in (0, 1)))
        psutil.Process(pid).kill()
        assert values(outputs.result()) == [10, 3, 6]
    assert f"rank {rank} (pid {pid}), which was killed by SIGKILL" in failure(omni)


def test_a_request_that_kills_a_rank_runs_out_of_retries(omni):
    [output] = run(omni, [{"prompt": 0, "do": "crash"}])
    assert output.error.code == "worker_died"
    assert "lost rank 1" in output.error.message
    assert "exited with code 7" in output.error.message


@pytest.mark.slow
def test_a_rank_that_raises_while_the_other_waits_fails_the_request_with_its_error(omni):
    failed, after = run(omni, [{"prompt": 1, "do": "desert"}, {"prompt": 2}])
    assert values([failed, after]) == ["stage_error", 6]
    assert failed.error.message.endswith("ValueError: deserted (on rank 1)")
    assert "in do_desert" in failed.error.traceback
    cause = failure(omni)  # Other requests are told it, so it has only the error's type.
    assert "after ValueError, rank 0 had not left the call" in cause and "deserted" not in cause


def close_during(omni, do):
    """Close the pipeline in the middle of a call: every rank must run `close`, and go."""
    ranks = pids(omni)
    with ThreadPoolExecutor() as pool:
        pool.submit(run, omni, [{"prompt": 0, "do": do, "name": "last"}])
        until(lambda: "process last" in notes(omni.folder, 1))
        omni.close()
    assert [notes(omni.folder, rank)[-1] for rank in (0, 1)] == ["close", "close"]
    assert all(map(gone, ranks))


def test_timeout_s_and_closing_end_a_call_in_which_rank_0_waits_for_rank_1(tmp_path):
    with started(tmp_path, group("Calls", tmp_path, runtime={"timeout_s": 3})) as omni:
        old = pids(omni)
        prompts = [{"prompt": 1, "do": "stall_once", "name": "hung"}, {"prompt": 2}]
        assert values(run(omni, prompts)) == ["timeout", 6]
        assert all(map(gone, old))
        assert [each["restarts"] for each in workers(omni, 0)] == [1, 1]
        close_during(omni, "stall_once")


def test_closing_ends_a_call_in_which_rank_1_waits_for_rank_0(tmp_path):
    with started(tmp_path, group("Calls", tmp_path)) as omni:
        close_during(omni, "lag")


@pytest.mark.slow
def test_a_constructor_that_raises_on_one_rank_fails_the_start(start, tmp_path):
    with pytest.raises(StartupError, match=r"no room for my half \(on rank 1\)") as caught:
        start(group("Unbuildable", tmp_path))
    assert f'{GROUP_STAGES.name}", line' in caught.value.traceback


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("os._exit(3)", r"lost rank 1 \(pid \d+\), which exited with code 3"),
        ("1 / 0", r"division by zero \(on rank 1\)"),
        ("time.sleep(600)", "stage_init_timeout"),
    ],
)
def test_the_start_covers_the_import_on_every_rank(start, tmp_path, statement, message):
    (file := tmp_path / "uneven.py").write_text(
        "import os, pathlib, time\n"
        "if os.environ['RANK'] == '1':\n"
        "    pathlib.Path(__file__).with_name('pid').write_text(str(os.getpid()))\n"
        f"    {statement}\n"
        "def same(value): return value\n"
    )
    limit = {"stage_init_timeout": 4} if "sleep" in statement else {}
    with pytest.raises(StartupError, match=message):
        start(stage("same", file, runtime={"group_size": 2}), keywords=limit)
    until(lambda: gone(int((tmp_path / "pid").read_text())))


def test_nothing_is_left_after_the_orchestrator_is_killed(write_pipeline, tmp_path):
    script = (
        "import sys; from orchestrator import Omni\n"
        "Omni(sys.argv[1]).generate({'prompt': 1, 'do': 'stall_once', 'name': 'last'})"
    )
    command = [sys.executable, "-c", script, write_pipeline(group("Calls", tmp_path))]
    with subprocess.Popen(command) as orchestrator:
        try:
            until((tmp_path / "last-1").exists)
            family = psutil.Process(orchestrator.pid).children(recursive=True)
        finally:
            orchestrator.send_signal(signal.SIGKILL)
    assert len(family) == 3  # Two ranks, and the reaper.
    until(lambda: all(gone(each.pid) for each in family), "every process to go")
