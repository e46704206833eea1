"""Continuous batching with `StepStage`."""

import pytest

from support import run, stage, until, until_idle, values


@pytest.mark.parametrize("backend", ["multi_process", "inline"])
def test_requests_share_steps_up_to_the_batch_size(start, backend):
    steps = stage("Steps", runtime={"max_batch_size": 3})
    omni = start(steps, keywords={"worker_backend": backend})
    prompts = [letter * (50 + 7 * number) for number, letter in enumerate("abcdefgh")]
    outputs = run(omni, prompts)
    assert values(outputs) == prompts
    assert max(out.meta["most"] for out in outputs) == 3


def test_a_request_joins_and_leaves_while_another_runs(start, tmp_path):
    omni = start(stage("Steps", engine_args={"folder": str(tmp_path)}))
    both = run(omni, [{"prompt": "slow", "gate": "open"}, "quick"], py_generator=True)
    assert next(both).value == "quick"
    assert run(omni, "late")[0].meta == {"most": 2}
    (tmp_path / "open").touch()
    assert values(both) == ["slow"]


def test_each_kind_of_failure_costs_one_request(start):
    omni = start("Steps")
    prompts = ["a" * 200, "refuse", "bb?", "cc!", "d" * 200]
    expected = ["a" * 200, "invalid_request", "stage_error", "stage_error", "d" * 200]
    assert values(run(omni, prompts)) == expected


def test_streamed_input_comes_through_feed(start):
    omni = start("words", stage("Steps", async_chunk=True, runtime={"max_batch_size": 2}))
    prompts = ["one two three", "", "x " * 600, "four"]
    assert values(run(omni, prompts)) == ["one two three ", None, "x " * 600, "four "]


def test_leaving_a_stream_aborts_it_in_the_stage(start, tmp_path):
    omni = start(stage("Steps", engine_args={"folder": str(tmp_path)}))
    stream = omni.stream({"prompt": "", "endless": True})
    assert next(stream).delta == "x"
    stream.close()
    until((tmp_path / "log").exists, "the stage's abort")
    until_idle(omni)
    assert run(omni, "next")[0].meta == {"most": 1}


def test_steps_that_give_nothing_time_out(start, tmp_path):
    omni = start(stage("Steps", engine_args={"folder": str(tmp_path)}, runtime={"timeout_s": 0.5}))
    assert values(run(omni, [{"prompt": "a", "gate": "never"}, "b"])) == ["timeout", "b"]
