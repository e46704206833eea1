import pytest

from orchestrator import ConfigError, Omni
from support import log, ref, run, scripted, stage, until, values
from support.cluster import APART


@pytest.fixture
def store(tmp_path):
    (folder := tmp_path / "store").mkdir()
    return folder


def through(store, name="FolderConnector"):
    return {"connectors": {"mine": {"name": ref(name), "extra": {"folder": str(store)}}}}


TO_1 = {"output_connectors": {"to_stage_1": "mine"}}


def test_large_outputs_cross_in_it_and_are_deleted_after(start, store, tmp_path):
    omni = start(
        stage("block", final_output=True, **TO_1),
        stage("checksum", final_output=True),
        runtime=through(store),
    )
    big, summed, small, _ = values(run(omni, [2**20, 10]))
    assert (len(big), summed, len(small)) == (2**20, 2**20 + 14, 10)
    assert log(tmp_path) == ["put"] and omni.status()["shared_bytes"] == 0
    until(lambda: not any(store.iterdir()), "the payload to be deleted")


def test_chunks_outlast_a_death_on_another_host_and_an_abort_frees_them(
    write_pipeline, master, headless, store, tmp_path
):
    echo = scripted("Echo", tmp_path, tag="echo", async_chunk=True)
    pipeline = write_pipeline(scripted("Counter", tmp_path, **TO_1), echo, runtime=through(store))
    port, starting = master(pipeline)
    headless(pipeline, 1, port, env=APART)
    omni = starting.result()
    [out] = run(omni, {"count": 9, "size": 10_000, "echo": "once exit", "echo_at": 4})
    assert [set(chunk) for chunk in out.value] == [{n} for n in range(9)]
    stream = omni.stream({"count": 10**6, "size": 10_000})
    next(stream)
    stream.close()
    until(lambda: "do aborted" in log(tmp_path) and not any(store.iterdir()))


def test_its_failures_are_named(start, write_pipeline, store):
    stages = [stage("block", **TO_1), "checksum"]
    with pytest.raises(ConfigError, match="must define put"):
        Omni(write_pipeline(*stages, runtime=through(store, "Heavy")))
    omni = start(*stages, runtime=through(store))
    store.rmdir()
    big, small = run(omni, [2**20, 10])
    assert "the connector's put raised FileNotFoundError" in big.error.message and small.value == 24
