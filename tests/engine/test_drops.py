"""`Drop`, `on_error: drop` and `keep`, as `Omni` shows them."""

from functools import partial

import loop_stages
import pytest

from orchestrator import ConfigError, Drop
from orchestrator.testing import run_stage
from support import run, stage, until_idle, values

toy = partial(stage, file=loop_stages.__file__)


def endings(outputs):
    return [out.dropped or value for out, value in zip(outputs, values(outputs), strict=True)]


@pytest.mark.parametrize("kind", ["picky", "PickyInBatches"])
@pytest.mark.parametrize(
    ("on_error", "boom"), [("fail", "stage_error"), ("drop", "ValueError: can't read it")]
)
def test_a_dropped_request_ends_there_with_one_output(start, kind, on_error, boom):
    omni = start(toy(kind, on_error=on_error), toy("upper"))
    outputs = run(omni, ["a", "x", "boom", "b"])
    assert endings(outputs) == ["A", "x is unwanted", boom, "B"]
    assert (outputs[1].value, outputs[1].error, outputs[1].stage_id) == (None, None, 0)
    metrics, dropped = omni.metrics(), 1 + (on_error == "drop")
    assert metrics["requests"]["outcomes"]["dropped"] == metrics["stages"][0]["dropped"] == dropped
    assert (metrics["requests"]["outcomes"]["ok"], metrics["stages"][1]["visits"]) == (2, 2)


@pytest.mark.parametrize("kind", ["picky", "PickyInBatches"])
def test_in_a_for_each_only_the_item_leaves_and_its_reason_is_kept(start, kind):
    omni = start(toy(kind, for_each=True, on_error="drop", stage_id=5), toy("same", stage_id=6))
    outputs = run(omni, [{"prompt": ["a", "x", "boom", "b"]}, {"prompt": ["x"]}, {"prompt": ["a"]}])
    assert values(outputs) == [["a", "b"], [], ["a"]]
    assert outputs[0].dropped_items == [
        {"stage_id": 5, "item": 1, "reason": "x is unwanted"},
        {"stage_id": 5, "item": 2, "reason": "ValueError: can't read it"},
    ]
    assert [len(out.dropped_items) for out in outputs] == [2, 1, 0]
    assert omni.metrics()["stages"][0]["dropped_items"] == 3


@pytest.mark.parametrize(
    ("max_retries", "ends"),
    [(1, ["a", "ValueError: can't read it"]), (0, ["stage_error", "stage_error"])],
)
def test_a_batch_that_raises_drops_only_a_request_that_is_known_to_be_at_fault(
    start, max_retries, ends
):
    runtime = {"max_retries": max_retries, "max_batch_size": 2, "batch_wait_ms": 60_000}
    omni = start(toy("PickyInBatches", on_error="drop", runtime=runtime))
    assert endings(run(omni, ["a", "boom"])) == ends


def test_a_drop_in_the_middle_of_a_stream_ends_every_stage_of_it(start):
    omni = start(toy("drop_midway"), toy("PickyOfChunks", async_chunk=True))
    assert endings(run(omni, ["ab", "axb"])) == ["ab", "saw x"]
    until_idle(omni)
    [[before]] = omni.collective_rpc(lambda stage: stage.aborted, stage_ids=1)
    *chunks, last = omni.stream("ayb")
    assert ([each.delta for each in chunks], last.dropped, last.value) == (["a"], "saw y", None)
    assert omni.collective_rpc(lambda stage: stage.aborted, stage_ids=1) == [[before + 1]]


def test_a_drop_on_one_branch_ends_the_whole_request(start):
    branch = toy("upper", engine_input_source=[])
    omni = start(toy("picky"), branch, toy("same", engine_input_source=[0, 1]))
    assert endings(run(omni, ["a", "x"])) == [["a", "A"], "x is unwanted"]


def test_a_group_drops_too(start):
    omni = start(toy("drop_midway", runtime={"group_size": 2, "devices": "cpu"}))
    assert endings(run(omni, ["axb", "ab"])) == ["saw x", "ab"]


def test_run_stage_shows_a_drop_and_a_drop_needs_a_reason():
    [result] = run_stage(loop_stages.picky, ["x"])
    assert (result.dropped, result.value, result.error) == ("x is unwanted", None, None)
    with pytest.raises(TypeError, match="takes a reason"):
        Drop("")


def test_a_kept_output_is_delivered_even_if_a_later_stage_fails(start):
    omni = start(toy("GrowInChunks"), toy("same"), toy("picky"), keywords={"keep": [0]})
    outputs = run(omni, ["a", "x", 5])
    assert [(out.index, out.stage_id) for out in outputs] == [
        (0, 0),
        (0, 2),
        (1, 0),
        (1, 2),
        (2, 0),
    ]
    assert endings(outputs) == ["a0", "a0", "x0", "x0 is unwanted", "stage_error"]
    assert [each.final_output for each in omni.stage_list] == [False, False, True]
    omni = start(toy("same"), toy("upper"), keywords={"keep": "same"})
    assert values(run(omni, [5])) == [5, "stage_error"]


def test_keeping_a_stage_that_is_not_there_is_refused(start):
    with pytest.raises(ConfigError, match=r"keep.*Did you mean 'upper'"):
        start(toy("upper"), keywords={"keep": ["uper"]})
