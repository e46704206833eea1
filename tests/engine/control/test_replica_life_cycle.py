"""Replicas that are added to a running pipeline, and retired from it."""

from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from support import gone, log, on_loop, run, until, values, workers


def add_replica(parts):
    [first] = parts.replica_set.replicas
    parts.replica_set.add(replace(first.place, replica=1), first.host, remote=False)


def retire_first_replica(parts):
    parts.replica_set.retire(parts.replica_set.replicas[0])


def test_a_new_replica_catches_up_and_a_retired_one_finishes_its_request(start, toy, tmp_path):
    omni = start(toy())
    omni.collective_rpc("push", args=(7,))
    [first] = workers(omni, 0)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, omni, [{"prompt": 1, "gate": "open"}])
        until(lambda: "waiting" in log(tmp_path))
        on_loop(omni, add_replica)
        on_loop(omni, retire_first_replica)
        try:
            assert values(run(omni, [2])) == [14]
            assert not gone(first["pid"])
        finally:
            (tmp_path / "open").touch()
        assert values(running.result()) == [7]
    until(lambda: len(workers(omni, 0)) == 1)
    [second] = workers(omni, 0)
    assert gone(first["pid"]) and (second["state"], second["restarts"]) == ("ready", 0)
    assert log(tmp_path).count("waiting") == 1
