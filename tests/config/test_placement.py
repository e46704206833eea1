import os
from pathlib import Path

import pytest

from orchestrator import ConfigError
from orchestrator.config.resources import placement
from orchestrator.config.resources.placement import (
    HOST_WORKERS,
    THREAD_VARIABLES,
    place,
    usable_cores,
)

TWO = "stage_args:\n  - name: a\n  - name: b\n"
VISIBLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture
def workers(load, monkeypatch, tmp_path):
    """Places on twelve cores, with no driver and none of the variables set."""
    for name in (*THREAD_VARIABLES, VISIBLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(placement, "usable_cores", lambda: 12)
    return lambda *overrides: place(load(TWO, *overrides)).workers


@pytest.fixture
def probed(workers):
    """Installs an `nvidia-smi` that lists two GPUs, and gives the file that it leaves when run."""
    program = Path("nvidia-smi")
    program.write_text(
        "#!/bin/sh\n: > probed\necho 'GPU 0: A (UUID: GPU-a)'\n"
        "echo '  MIG 1g Device 0: (UUID: MIG-m)'\necho 'GPU 1: B (UUID: GPU-b)'\n"
    )
    program.chmod(0o755)
    return Path("probed")


@pytest.mark.parametrize(
    ("overrides", "threads"),
    [
        ((), [6, 6]),
        (("b.runtime.num_replicas=4",), [2] * 5),
        (("b.runtime.num_replicas=20",), [1] * 21),
        (("a.runtime.threads=2",), [2, 10]),
        (("a.runtime.threads=16",), [16, 1]),
    ],
)
def test_workers_share_the_cores(workers, overrides, threads):
    placed = workers(*overrides)
    assert [worker.threads for worker in placed] == threads
    count = {HOST_WORKERS: str(len(threads))}
    expected = [dict.fromkeys(THREAD_VARIABLES, str(n)) | count for n in threads]
    assert [w.env for w in placed] == expected


def test_an_inline_stage_takes_no_share_and_changes_no_variable(workers):
    inline, process = workers("a.runtime.process=false")
    assert (inline.inline, inline.env, process.inline, process.threads) == (True, {}, False, 12)


def test_the_users_variables_are_respected_unless_the_file_says_otherwise(workers, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    silent, given = workers("b.runtime.threads=4", "b.runtime.env={MKL_NUM_THREADS: 2, A: b}")
    assert (silent.threads, silent.env) == (
        3,
        {"MKL_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "3", HOST_WORKERS: "2"},
    )
    others = {"MKL_NUM_THREADS": "2", "A": "b", HOST_WORKERS: "2"}
    assert given.env == dict.fromkeys(THREAD_VARIABLES, "4") | others
    by_env, _ = workers("a.runtime.env.OMP_NUM_THREADS=5")
    assert (by_env.threads, by_env.env) == (
        5,
        dict.fromkeys(THREAD_VARIABLES, "5") | {HOST_WORKERS: "2"},
    )


@pytest.mark.parametrize(
    ("visible", "devices", "expected"),
    [
        ("2,3,4,5", "2", ["4"]),
        ("2, 3", "1,0", ["3,2"]),
        ("GPU-a,MIG-b", "1", ["MIG-b"]),
        ("0", "GPU-other", ["GPU-other"]),
        ("4,5,6,7", "0,1,2,3", ["4,5", "6,7"]),
        ("4,5,6,7", "0,1,2", ["4", "5,6"]),
        ("4,5", "0,1", ["4", "5", "4"]),
        ("4,5", "0,0,1", ["4", "4", "5"]),
        ("4,5", "cpu", ["", ""]),
    ],
)
def test_devices_index_the_visible_ones_without_probing(
    workers, probed, monkeypatch, visible, devices, expected
):
    monkeypatch.setenv(VISIBLE, visible)
    *placed, other = workers(f"a.runtime={{devices: '{devices}', num_replicas: {len(expected)}}}")
    assert [worker.env[VISIBLE] for worker in placed] == expected
    assert [",".join(worker.devices) for worker in placed] == expected
    assert other.devices is None and VISIBLE not in other.env
    assert not probed.exists()


def test_the_driver_is_asked_only_when_a_stage_names_a_device(workers, probed):
    workers("a.runtime.devices=cpu")
    assert not probed.exists()
    assert workers("a.runtime.devices=1")[0].devices == ("1",)
    assert probed.exists()
    with pytest.raises(ConfigError, match="asks for device 2, but the last visible one is 1"):
        workers("a.runtime.devices=2")


@pytest.mark.parametrize("visible", [None, "", "-1"])
def test_a_missing_device_is_refused_with_a_cure_that_works(workers, load, monkeypatch, visible):
    if visible is not None:
        monkeypatch.setenv(VISIBLE, visible)
    text = f"{TWO}    runtime: {{devices: '0'}}"
    with pytest.raises(ConfigError) as caught:
        place(load(text))
    assert str(caught.value) == (
        "p.yaml:4: stage 1 (b) asks for device 0, but no GPU is visible. "
        "To run on the CPU, use --set '*.runtime.devices=cpu'."
    )
    assert place(load(text), lenient=True).warnings == (str(caught.value),)
    assert [w.devices for w in place(load(text, "*.runtime.devices=cpu")).workers] == [(), ()]


def test_the_stages_own_variable_wins_over_devices_with_a_warning(workers, load):
    placed = place(load(TWO, f"a.runtime={{devices: 0, env: {{{VISIBLE}: 7}}}}"))
    assert placed.workers[0].devices == ("7",)
    assert "devices has no effect" in placed.warnings[0]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (
            "3:cpu,cpuacct:/host",
            {"cpu/cpu.cfs_quota_us": "400\n", "cpu/cpu.cfs_period_us": "100\n"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 16),
    ],
)
def test_usable_cores_follow_affinity_and_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def seen(placed):
    """For each replica, what its ranks see."""
    return ["|".join(rank.env[VISIBLE] for rank in (w, *w.followers)) for w in placed]


OWN = "*.stage_type=mine.py:Mine"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["a.runtime={devices: '1,0', group_size: 2}", "b.runtime.devices=cpu"], ["5|4", ""]),
        (["*.runtime={devices: '0,1,2,3', group_size: 2}"], ["4,5|6,7"] * 2),
        (
            ["a.runtime={devices: '0,1,2', group_size: 2, num_replicas: 2}", "b.runtime.devices=3"],
            ["4|5", "6|4", "7"],
        ),
        (["*.runtime.group_size=2"], ["4|5", "6|7"]),
        (["*.runtime={devices: auto, num_replicas: 3}"], ["4", "5", "6", "7", "4", "5"]),
        (
            ["*.runtime={devices: auto, num_replicas: 2}", "runtime.max_gpus=3"],
            ["4", "5", "6", "4"],
        ),
        (["a.runtime.devices=auto", "b.runtime.devices=0"], ["5", "4"]),
        (["a.runtime.devices=auto", "b.runtime.devices=3", "runtime.max_gpus=1"], ["7", "7"]),
        (["runtime.max_gpus=2"], ["4,5", "4,5"]),
        (["*.runtime.devices=auto", "runtime.max_gpus=0"], ["", ""]),
        (
            [
                "a.runtime={devices: auto, num_replicas: 3, device_memory: 1GiB}",
                "b.runtime={devices: auto, device_memory: 9GiB}",
                "runtime.max_gpus=2",
            ],
            ["5", "5", "5", "4"],
        ),
    ],
)
def test_gpus_are_dealt_over_replicas_and_ranks(workers, monkeypatch, overrides, expected):
    monkeypatch.setenv(VISIBLE, "4,5,6,7")
    assert seen(workers(OWN, *overrides)) == expected


def test_with_no_gpu_auto_and_groups_run_on_the_cpu_and_ranks_share_the_cores(workers):
    placed = workers(OWN, "a.runtime.devices=auto", "b.runtime.group_size=3")
    assert seen(placed) == ["", "||"]
    assert {rank.threads for rank in (*placed, *placed[1].followers)} == {3}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["a.runtime={group_size: 2, devices: '1'}"], "needs a GPU of its own, and they have 1"),
        (["a.runtime.group_size=3"], "each of the 3 ranks of stage 0"),
        (["a.runtime.devices=0,1", "runtime.max_gpus=1"], "max_gpus is 1, but the stages name 2"),
    ],
)
def test_too_few_gpus(workers, monkeypatch, overrides, message):
    monkeypatch.setenv(VISIBLE, "4,5")
    with pytest.raises(ConfigError, match=message):
        workers(OWN, *overrides)


def test_a_host_places_only_its_own_stages(workers, load, monkeypatch):
    monkeypatch.setenv(VISIBLE, "4,5")
    pipeline = load(TWO, "a.runtime.devices=7", "b.runtime={devices: cpu, num_replicas: 2}")
    placed = place(pipeline, only=[1]).workers
    assert [(w.stage_id, w.threads, w.devices) for w in placed] == [(1, 6, ()), (1, 6, ())]
    assert seen(place(pipeline, only=[0], devices="1").workers) == ["5"]
    assert place(pipeline, only=[]).workers == ()
    with pytest.raises(ConfigError, match=r"^--devices: .* device 2, .* Use --devices 0"):
        place(pipeline, only=[0], devices="2")
    with pytest.raises(ConfigError, match="--devices must be auto, cpu, or indices"):
        place(pipeline, only=[0], devices="cuda:0")
    with pytest.raises(ConfigError, match=r"no stage has the id 2\. The stages are 0 \(a\)"):
        place(pipeline, only=[2])
