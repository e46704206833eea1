"""How much shared memory an engine takes, when it gives it back, and what it does without."""

import gc
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import chain_stages
import numpy as np
import pytest
from chain_stages import pattern

from support import linux_only, run, stage, until, until_idle, values, workers

chain = partial(stage, file=chain_stages.__file__)

MIB = 2**20
SIZE = 8 * MIB
TAGS = ("a", "b", "c")
POOL_NAMES = ("memfd:omni-run (deleted)", "/pool")
ON_BOTH_PATHS = pytest.mark.parametrize(
    "portable", [pytest.param("0", marks=linux_only), "1"], ids=["linux", "portable"]
)


def actors(tags=TAGS):
    return [chain("Actor", name=tag, engine_args={"tag": tag}) for tag in tags]


def pool_bytes(omni):
    """What the kernel has allocated for the pool that a worker has open."""
    descriptors = Path(f"/proc/{workers(omni, 0)[0]['pid']}/fd").iterdir()
    pools = [each.stat() for each in descriptors if os.readlink(each).endswith(POOL_NAMES)]
    (blocks,) = {each.st_ino: each.st_blocks for each in pools}.values()
    return blocks * 512


@pytest.fixture(scope="module")
def shared(start_shared):
    return start_shared(*actors())


@pytest.fixture
def omni(shared):
    yield shared
    run(shared, {tag: [("hand_over",)] for tag in TAGS})
    until_idle(shared)


def leased_while_the_last_stage_waits(omni, folder, prompt):
    here, gate = folder / "here", folder / "gate"
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, omni, {**prompt, "c": [("touch", str(here)), ("wait", str(gate))]})
        try:
            until(here.exists, "the last stage")
            leased = omni.status()["shared_bytes"]
        finally:
            gate.touch()
    assert call.result()[0].error is None
    return leased


@pytest.mark.parametrize(
    ("steps", "copies"),
    [([], 1), ([("part", 100, None)], 1), ([("write", (0, 1))], 2)],
    ids=["unwritten", "sliced", "written"],
)
@linux_only
def test_an_input_that_is_passed_on_is_copied_only_if_written(omni, tmp_path, steps, copies):
    prompt = {"a": [("make", SIZE, 0)], "b": [("keep",), *steps]}  # So no slot has gone back.
    assert round(leased_while_the_last_stage_waits(omni, tmp_path, prompt) / SIZE) == copies


@pytest.mark.parametrize("steps", [[], [("write", (0, 1))]], ids=["unwritten", "written"])
@linux_only
def test_neither_writer_nor_reader_makes_a_copy_of_its_own(omni, steps):
    run(omni, {"a": [("make", SIZE, 0)]})
    run(omni, {tag: [("trace",)] for tag in TAGS})
    assert run(omni, {"a": [("again",)], "b": steps, "c": [("total",)]})[0].value > SIZE
    (out,) = run(omni, {"prompt": [], **{tag: [("peak",)] for tag in TAGS}})
    assert len(out.value) == 3
    assert max(out.value) < SIZE / 4


@pytest.mark.parametrize(
    ("threshold", "size", "in_shared_memory"),
    [(None, 60_000, False), (None, 70_000, True), (100, 2_000, True), (MIB, 500_000, False)],
)
@linux_only
def test_the_threshold_decides_what_is_shared(start, tmp_path, threshold, size, in_shared_memory):
    omni = start(*actors("ac"), keywords={"shm_threshold_bytes": threshold})
    leased = leased_while_the_last_stage_waits(omni, tmp_path, {"a": [("make", size, 0)]})
    assert (leased >= size) == in_shared_memory


@linux_only
def test_a_tcp_edge_uses_no_shared_memory(start, tmp_path):
    source, reader = actors("ac")
    reader["input_connectors"] = {"from_stage_0": "net"}
    omni = start(source, reader, runtime={"connectors": {"net": {"name": "MooncakeConnector"}}})
    assert leased_while_the_last_stage_waits(omni, tmp_path, {"a": [("make", SIZE, 0)]}) == 0


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("without_gc")
@ON_BOTH_PATHS
def test_slots_are_reused_without_the_cycle_collector(start, monkeypatch, portable):
    monkeypatch.setenv("OMNI_RUN_PORTABLE", portable)
    omni = start(*actors())
    run(omni, {tag: [("no_gc",)] for tag in TAGS})
    fates = [[], [("write",)], [("part", 5, None)], [("total",)]]
    fates += [[("fail", how)] for how in ("raise", "refuse", "unsendable")]
    for fate in fates * 5:
        run(omni, {"prompt": pattern(MIB, 0), "b": fate})
        list(omni.stream({"a": [("make", MIB, 1)], "c": fate}))
        until_idle(omni)
    assert MIB <= pool_bytes(omni) <= 4 * MIB


@pytest.mark.usefixtures("without_gc")
@pytest.mark.parametrize("kind", ["Numberer", "Batcher"])
def test_chunks_and_batches_let_go_without_the_cycle_collector(start, kind):
    # Inline, so that the collector is off for the stages too.
    stages = [chain("each"), chain(kind, async_chunk=True)] if kind == "Numberer" else [chain(kind)]
    omni = start(*stages, keywords={"worker_backend": "inline"})
    array = pattern(MIB, 0)
    for text in ("fine", "raise", "choke", "exception", "unsendable", "short"):
        prompt = {"prompt": [array, text, array] if kind == "Numberer" else text, "array": array}
        run(omni, [prompt] * 3)
        until_idle(omni)


def test_idle_pages_are_given_back(start, monkeypatch):
    engines = [start(*actors("ac"))]
    monkeypatch.setenv("OMNI_RUN_PORTABLE", "1")
    engines.append(start(*actors("ac")))
    for omni in engines:
        run(omni, [{"a": [("make", size, 0)], "c": [("write",)]} for size in (MIB, SIZE)])
        assert pool_bytes(omni) >= SIZE
    until(lambda: not any(map(pool_bytes, engines)), "the pools to be empty")
    for omni in engines:
        assert np.array_equal(run(omni, {"a": [("make", SIZE, 3)]})[0].value, pattern(SIZE, 3))


@ON_BOTH_PATHS
def test_shm_limit_is_never_passed_and_never_stops_a_request(start, monkeypatch, portable):
    monkeypatch.setenv("OMNI_RUN_PORTABLE", portable)
    omni = start(*actors("ac"), runtime={"shm_limit": "4MiB"})
    sizes = [MIB, 3 * MIB, SIZE, 100_000, 4 * MIB, 4 * MIB + 1] * 3
    # The reader keeps some inputs, so that in the end the pool is full of them.
    prompts = [
        {"prompt": pattern(size, seed), "c": [("keep",)] * (size == MIB)}
        for seed, size in enumerate(sizes)
    ]
    most = 0
    for out in run(omni, prompts, py_generator=True):
        assert np.array_equal(out.value, pattern(sizes[out.index], out.index))
        most = max(most, omni.status()["shared_bytes"], pool_bytes(omni))
    assert MIB <= most <= 4 * MIB + 65536  # A file system counts its own index too.


@pytest.mark.parametrize("limit", [1, 4096])
def test_a_limit_too_small_for_anything_still_works(start, limit):
    omni = start(*actors("ac"), runtime={"shm_limit": limit})
    assert np.array_equal(run(omni, pattern(MIB, 0))[0].value, pattern(MIB, 0))


SMALL_SHM = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m x /dev/shm && exec "$@"', "-"]
ROUND_TRIP = """
    import numpy
    from orchestrator import Omni
    array = numpy.arange(12_500_000)
    with Omni(sys.argv[1]) as omni:
        (out,) = omni.generate({"prompt": array, "a": [("write", (0, 1))]}, use_tqdm=False)
        print(out.value.nbytes, out.value[0], numpy.array_equal(out.value[1:], array[1:]))
        print([each["workers"][0]["restarts"] for each in omni.status()["stages"]])
"""
ARRIVED = "100000000 255 True\n[0, 0]\n"


@ON_BOTH_PATHS
def test_100_mb_pass_where_dev_shm_has_64(script, write_pipeline, portable):
    if subprocess.run(["env", *SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and the right to make a mount namespace")
    program = script(
        "assert os.statvfs('/dev/shm').f_blocks * os.statvfs('/dev/shm').f_frsize == 2**26",
        ROUND_TRIP,
        arguments=[write_pipeline(*actors("ac"))],
        launcher=SMALL_SHM,
        env={"OMNI_RUN_PORTABLE": portable, "TMPDIR": "/dev/shm"},
    )
    assert program.finish() == ARRIVED


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["RLIMIT_AS, (3 * 2**30,) * 2", "RLIMIT_FSIZE, (2**26,) * 2"])
def test_100_mb_pass_under_a_ulimit(script, write_pipeline, limit):
    program = script(
        f"import resource; resource.setrlimit(resource.{limit})",
        ROUND_TRIP,
        arguments=[write_pipeline(*actors("ac"))],
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    assert program.finish() == ARRIVED


@pytest.mark.parametrize("backend", ["multi_process", "inline"])
def test_results_outlive_the_engine(start, backend):
    omni = start(chain("each"), keywords={"worker_backend": backend})
    arrays = [pattern(MIB, seed) for seed in range(3)]
    outputs = [*run(omni, {"prompt": arrays}), *omni.stream({"prompt": arrays})]
    omni.close()
    gc.collect()
    for value, count in zip(values(outputs), [3, 1, 2, 3, 3], strict=True):
        assert np.array_equal(value, arrays[:count])
