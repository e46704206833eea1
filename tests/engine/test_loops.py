"""`repeat`, with real workers. tests/scheduler/test_state_machine.py adds the mishaps."""

from functools import partial

import loop_stages
import pytest

from orchestrator import ConfigError
from orchestrator.config.load import load_pipeline
from support import ref, run, stage, until_idle, values

toy = partial(stage, file=loop_stages.__file__)


def repeat(first=None, until="enough", most=4):
    keys = {"until": ref(until, loop_stages.__file__), "max_rounds": most}
    return keys if first is None else keys | {"from": first}


def needing(*rounds, **keys):
    return [{"prompt": "", "rounds": each, **keys} for each in rounds]


@pytest.mark.parametrize("kind", ["Grow", "GrowInChunks", "GrowInBatches", "GrowInSteps"])
def test_each_request_goes_round_as_often_as_it_needs(start, kind):
    omni = start(toy(kind, repeat=repeat(), runtime={"num_replicas": 2}))
    outputs = run(omni, needing(1, 3, 5, 4, 2) * 40)
    assert values(outputs) == ["0", "012", "loop_limit", "0123", "01"] * 40
    assert "4 rounds" in outputs[2].error.message and outputs[2].error.stage_id == 0
    assert outputs[1].metrics["stages"][0]["visits"] == 3
    assert values(omni.stream(*needing(3))) == ["012"], "an earlier round has reached the caller"


def test_only_the_loop_runs_again_and_only_its_last_round_leaves(start):
    omni = start(
        toy("Count", name="before"),
        toy("Grow", final_output=True),
        toy("same", name="left"),
        toy("same", name="right", engine_input_source="Grow"),
        toy("first", engine_input_source=["left", "right"], repeat=repeat("Grow")),
        toy("Count", name="after", final_output=True),
    )
    outputs = run(omni, needing(3, 5))
    assert [(out.index, out.stage_id) for out in outputs] == [(0, 1), (0, 5), (1, 4)]
    assert values(outputs) == ["012", "012", "loop_limit"]
    assert omni.collective_rpc(lambda stage: stage.calls, stage_ids=[0, 5]) == [[2], [1]]


@pytest.mark.parametrize("judge", ["same", "GrowInChunks"])
def test_a_stage_inside_the_loop_may_be_the_only_final_one(start, judge):
    omni = start(toy("Grow", final_output=True), toy(judge, repeat=repeat(0)))
    outputs = run(omni, needing(2, 9) * 20)
    assert values(outputs) == ["01" if judge == "same" else "0", "loop_limit"] * 20
    assert [each.final_output for each in omni.stage_list] == [True, False]


def test_each_round_has_its_own_seed_and_the_meta_of_the_last(start):
    omni = start(toy("Seeds", repeat=repeat(), default_sampling_params={"seed": 7}))
    assert values(run(omni, needing(3))) == [[(7, None), (1_000_010, 0), (2_000_013, 1)]]


def test_a_for_each_loops_as_a_whole_list(start):
    omni = start(toy("Grow", for_each=True, repeat=repeat(until="all_enough")))
    assert values(run(omni, {"prompt": ["", "a"], "rounds": 2})) == [["01", "a01"]]


def test_large_values_go_round_and_are_released(start):
    omni = start(toy("GrowArray"), toy("same", repeat=repeat(0)))
    [rows, code] = values(run(omni, needing(3, 9)))
    assert (rows[:, -1].tolist(), code) == ([0, 1, 2], "loop_limit")
    until_idle(omni)


def test_each_round_may_survive_a_crash_of_its_own(start, tmp_path):
    omni = start(toy("Grow", repeat=repeat()))
    assert values(run(omni, needing(3, die_once=str(tmp_path / "died")))) == ["012"]
    assert omni.metrics()["stages"][0]["restarts"] == 3


@pytest.mark.parametrize("kind", ["Grow", "GrowInChunks", "GrowInBatches", "GrowInSteps"])
def test_a_hook_that_raises_fails_its_request_alone(start, kind):
    omni = start(toy(kind, repeat=repeat()))
    failed, fine = run(omni, [*needing(2, until="raise"), *needing(2)])
    assert "no verdict" in failed.error.message and fine.value == "01"


@pytest.mark.parametrize("key", ["when", "until"])
def test_a_drop_or_a_coroutine_is_not_taken_for_true(start, key):
    keys = {"when": repeat()["until"]} if key == "when" else {"repeat": repeat()}
    omni = start(toy("Grow", **keys))
    dropped, unawaited = run(omni, [*needing(0, until="drop"), *needing(0, until="coroutine")])
    assert f"`{key}` must return true or false" in dropped.error.message
    assert f"`{key}` can't be async" in unawaited.error.message


def test_a_group_loops_too(start):
    omni = start(toy("Grow", repeat=repeat(), runtime={"group_size": 2, "devices": "cpu"}))
    assert values(run(omni, needing(3, 1))) == ["012", "0"]


def test_keep_delivers_the_last_round_of_a_loop_that_gave_up(start):
    omni = start(toy("Grow"), toy("same", repeat=repeat(0, most=2)), keywords={"keep": "all"})
    assert values(run(omni, needing(9))) == ["01", "01", "loop_limit"]
    assert values(run(omni, needing(2))) == ["01", "01"]
    assert [out.kept for out in run(omni, needing(9))] == [True, True, False]
    assert [out.kept for out in run(omni, needing(2))] == [True, False]


def named(*keys):
    return [toy("same", name=name, **own) for name, own in zip("abcd", keys, strict=False)]


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        (named({"repeat": {"max_rounds": 2}}), "repeat needs until"),
        (named({"repeat": {"until": "x.py:y"}}), "repeat needs max_rounds"),
        (named({"repeat": repeat(most=0)}), "max_rounds must be a whole number of at least 1"),
        (named({"repeat": repeat() | {"form": "a"}}), "Did you mean 'from'"),
        (named({"repeat": repeat("z")}), "no stage is named 'z'"),
        (named({"repeat": repeat("b")}, {}), r"\(b\) does not lead to stage 0"),
        (named({}, {"repeat": repeat()}, {"repeat": repeat("a")}), "can't overlap or nest"),
        (
            named({}, {"repeat": repeat("a")}, {"engine_input_source": ["a", "b"]}),
            r"one way out, but stage 2 \(c\) reads stage 0",
        ),
        (
            named({}, {}, {"engine_input_source": ["a", "b"], "repeat": repeat("b")}),
            r"one way in, but stage 2 \(c\) reads stage 0",
        ),
        (named({}, {}, {"engine_input_source": [0, 1], "repeat": repeat()}), "joins several"),
        (named({}, {"async_chunk": True, "repeat": repeat("a")}), "is in a loop"),
        (named({"final_output": True}, {"repeat": repeat()}), "reaches no final stage"),
        (named({"on_error": "skip"}), "on_error must be fail or drop"),
    ],
)
def test_a_loop_that_can_not_work_is_refused_with_its_line(write_pipeline, stages, words):
    with pytest.raises(ConfigError, match=rf"pipeline1.yaml:\d+: .*{words}"):
        load_pipeline(write_pipeline(*stages))
