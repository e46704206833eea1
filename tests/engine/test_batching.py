"""Small requests travel in batches, and no caller can tell."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import (
    STAGE_FOLDER,
    engine_parts,
    kill_worker,
    log,
    ref,
    run,
    stage,
    until,
    until_idle,
    values,
    workers,
)

FUNCTIONS = STAGE_FOLDER / "function_stages.py"
ODD = {
    "raise": "stage_error",
    "refuse": "invalid_request",
    "unsendable": "stage_error",
    "large": "ndarray",
    "chunks": "chunks",
    "noted": "noted",
    "sound": "Audio",
}


def whim(folder, **keys):
    return stage("whim", FUNCTIONS, engine_args={"folder": str(folder)}, **keys)


def crowd(size=3000):
    return [f"prompt {n}" for n in range(size)]


@pytest.mark.parametrize("keys", [{}, {"when": ref("always", FUNCTIONS)}], ids=["plain", "hooked"])
def test_each_of_a_crowd_gets_its_own_result_and_is_counted(start, tmp_path, keys):
    omni = start("same", whim(tmp_path, **keys), stage("describe", FUNCTIONS))
    prompts, expected = crowd(), crowd()
    for at, (word, result) in enumerate(ODD.items(), 1):
        prompts[400 * at], expected[400 * at] = word, result
    prompts[-5] = {"prompt": prompts[-5], "colour": "red"}
    outputs = run(omni, prompts)
    assert values(outputs) == expected
    for output, given in zip(outputs, expected, strict=True):
        if given.startswith("prompt"):
            figures = [(each["stage_id"], each["bytes_out"]) for each in output.metrics["stages"]]
            assert figures == [(position, len(given) + 1) for position in range(3)]
    first, second, third = omni.metrics()["stages"]
    assert [each["visits"] for each in (first, second, third)] == [3000, 3000, 2997]
    assert (second["tokens_out"], second["audio_s"]) == (2, 1.0)
    until_idle(omni)


def test_a_pickled_output_carries_its_own_figures_and_not_the_crowds(start):
    omni = start("same", "same")
    (alone,) = run(omni, "prompt 1000")
    for output in run(omni, crowd())[1000::100]:
        figures, pickled = output.metrics, pickle.dumps(output)
        assert pickle.loads(pickled).metrics == output.metrics == figures
        assert len(pickled) < len(pickle.dumps(alone)) + 50


def test_one_of_a_crowd_that_kills_its_worker_fails_alone(start, tmp_path):
    omni = start("same", whim(tmp_path), "same")
    prompts = crowd()
    prompts[2000] = "die"
    assert values(run(omni, prompts)) == [*prompts[:2000], "worker_died", *prompts[2001:]]


def test_a_crowd_passes_one_that_is_slow_on_another_replica(start, tmp_path):
    omni = start(whim(tmp_path, runtime={"num_replicas": 2}))
    prompts = crowd()
    prompts[2000] = "wait"
    outputs = run(omni, prompts, py_generator=True)
    assert {next(outputs).index for _ in range(2999)} == {*range(3000)} - {2000}
    (tmp_path / "gate").touch()
    assert values(outputs) == ["wait"]


def test_those_of_a_crowd_that_wait_in_a_worker_time_out_and_never_run(start, tmp_path):
    omni = start(whim(tmp_path))
    run(omni, crowd())  # It has now earned the credit to be sent many.
    with ThreadPoolExecutor(1) as pool:
        blocker = pool.submit(run, omni, "wait first")
        until(lambda: log(tmp_path))
        assert values(run(omni, ["wait late"] * 3, timeout=0.05)) == ["timeout"] * 3
        (tmp_path / "gate").touch()
        assert values(blocker.result()) == ["wait first"]
    assert values(run(omni, "after")) == ["after"] and log(tmp_path) == ["wait first"]


def test_a_stream_that_a_function_returns_after_an_abort_ends_and_the_worker_serves_on(
    start, tmp_path
):
    omni = start(whim(tmp_path))
    pid = workers(omni, 0)[0]["pid"]
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, omni, "wait for chunks")
        until(lambda: log(tmp_path))
        omni.abort(list(engine_parts(omni).scheduler._state.requests))
        assert values(call.result()) == ["aborted"]
    (tmp_path / "gate").touch()
    assert values(run(omni, "after")) == ["after"] and workers(omni, 0)[0]["pid"] == pid
    until_idle(omni)


def test_a_functions_log_names_its_request(start, tmp_path, capfd):
    omni = start(whim(tmp_path))
    outputs = run(omni, ["a", "log", "b"])
    kill_worker(omni)  # All that it printed has now been passed on.
    assert f"request {outputs[1].request_id}: a word from the function" in capfd.readouterr().err
