"""Shared memory beside forked children, locked pages, and hosts that lack some of Linux."""

import mmap
import multiprocessing
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import growth_stages
import psutil
import pytest
from chain_stages import pattern

from orchestrator.config.resources import cgroups
from orchestrator.connectors import pool, views
from support import linux_only, run, stage, until, until_idle, values, workers

pytestmark = linux_only
toy = partial(stage, file=growth_stages.__file__)
MIB = 2**20


def ask(omni, do, seed, **keys):
    return values(run(omni, {"prompt": [MIB, seed], "do": do, **keys}))[0]


def pool_bytes(pid):
    """What the kernel has allocated for the pools that a process has open."""
    sizes = {}
    for each in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:omni-run" in os.readlink(each):
                sizes[each.stat().st_ino] = each.stat().st_blocks * 512
    return sum(sizes.values())


def saved(folder):
    (folder / "gate").touch()
    until((folder / "saved").exists, "the child")
    return (folder / "saved").read_bytes()


@pytest.fixture(scope="module")
def omni(start_shared):
    return start_shared(toy("make"), toy("Forker"))


@pytest.mark.parametrize("do", ["save_later", "daemon"])
def test_a_forked_child_keeps_seeing_its_own_input(omni, tmp_path, do):
    assert ask(omni, do, 0, folder=str(tmp_path)) is None
    assert [ask(omni, "nothing", seed) for seed in range(1, 9)] == list(range(1, 9))
    assert omni.status()["shared_bytes"] >= MIB
    assert saved(tmp_path) == pattern(MIB, 0).tobytes()
    until_idle(omni)


@pytest.mark.parametrize("portable", ["0", "1"], ids=["views", "copies"])
def test_a_forked_child_may_be_the_first_to_read_the_prompt(start, tmp_path, monkeypatch, portable):
    monkeypatch.setenv("OMNI_RUN_PORTABLE", portable)
    omni = start(stage("same"), toy("LateReader"))
    assert values(run(omni, {"prompt": str(tmp_path), "array": pattern(MIB, 0)})) == [None]
    for seed in range(1, 9):
        assert values(run(omni, [{"prompt": None, "array": pattern(MIB, seed)}] * 4)) == [None] * 4
    assert saved(tmp_path) == pattern(MIB, 0).tobytes()


@pytest.mark.parametrize("do", ["fork_and_wait", "start_a_program"])
def test_a_fork_for_every_request_does_not_make_the_pool_grow(omni, do):
    pid = workers(omni, 1)[0]["pid"]
    before = pool_bytes(pid)
    assert [ask(omni, do, seed) for seed in range(30)] == [None] * 30
    assert pool_bytes(pid) - before <= 8 * MIB
    until_idle(omni)


def test_the_callers_child_keeps_its_outputs_and_none_of_the_pool(start):
    omni = start(toy("make"), stage("same"))
    (held,) = values(run(omni, {"prompt": [MIB, 0]}))
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(theirs.recv() or held.tobytes()))
    child.start()
    try:
        run(omni, [{"prompt": [MIB, seed]} for seed in range(1, 5)])
        omni.close()
        maps = Path(f"/proc/{child.pid}/maps")
        until(lambda: not pool_bytes(child.pid) and "memfd:omni-run" not in maps.read_text())
    finally:
        ours.send(None)
        assert ours.recv() == pattern(MIB, 0).tobytes()
        child.join()


def test_a_locked_input_is_released_and_leaves_nothing_for_the_next(omni):
    assert [ask(omni, "lock", seed) for seed in range(20)] == list(range(20))
    until_idle(omni)


def test_a_stage_that_locks_all_its_memory_does_not_fill_the_pool(start):
    if os.geteuid():
        pytest.skip("needs root, to lock that much memory")
    omni = start(toy("make"), toy("LocksAll"), runtime={"shm_limit": "128MiB"})
    assert [ask(omni, "nothing", seed) for seed in range(5)] == list(range(5))
    assert pool_bytes(workers(omni, 1)[0]["pid"]) <= 4 * MIB


def test_memory_is_given_back_where_a_file_can_have_no_holes(start, monkeypatch):
    """As under gVisor, which also has no page map."""
    monkeypatch.setattr(mmap, "MADV_REMOVE", 9999)
    monkeypatch.setattr(pool, "IDLE_S", 0.05)
    monkeypatch.setattr("orchestrator.connectors.arena.page_map_works", lambda: False)
    monkeypatch.setattr(views, "_has_private_pages", None)
    before = pool_bytes(os.getpid())
    omni = start(toy("make"), toy("Forker"), keywords={"worker_backend": "inline"})
    for seed in range(3):
        assert ask(omni, "nothing", seed) == seed
        until(lambda: pool_bytes(os.getpid()) <= before, "the pool to be empty")


def test_the_pool_takes_at_most_half_of_a_cgroups_limit(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/pod/ours\n",
        "sys/fs/cgroup/pod/ours/memory.max": 64 * MIB,
        "sys/fs/cgroup/pod/ours/memory.current": 4 * MIB,
        "sys/fs/cgroup/pod/memory.max": 100 * MIB,
        "sys/fs/cgroup/pod/memory.current": 90 * MIB,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert cgroups.host_memory(tmp_path) == (64 * MIB, 10 * MIB)
    assert cgroups.host_memory(tmp_path / "none").total == psutil.virtual_memory().total
    monkeypatch.setattr(cgroups, "memory_limit", partial(cgroups.memory_limit, tmp_path))
    assert pool.SlotPool(None, str(tmp_path)).spec.size == 32 * MIB
