"""`run_stage` shows an author what a pipeline would see, with no process."""

import gc
import threading
import traceback
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
from chain_stages import Actor, Batcher, Lifelike, Numberer, Report, Teller, each, shout
from toy_stages import Steps

from orchestrator import ConfigError, RequestFailed, SamplingParams, Stage
from orchestrator.testing import run_stage
from support import until, values


def test_a_function_gets_one_result_for_each_input():
    results = run_stage(shout, iter(["a", {"prompt": "b"}, 3]))
    assert values(results) == ["A!", "B!", "stage_error"]
    assert (results[0].chunks, results[0].meta) == ([], {})
    assert isinstance(results[2].error, RequestFailed)
    assert "chain_stages.py" in results[2].error.traceback


def test_no_inputs_give_no_results():
    assert run_stage(shout, []) == []


def test_a_stream_gives_its_chunks_their_merge_and_its_meta():
    (result,) = run_stage(Teller(), ["a b c"], params=SamplingParams(max_tokens=2))
    assert (result.chunks, result.value) == (["a ", "b "], "a b ")
    assert result.meta == {"token_ids": [0, 1], "finish_reason": "stop", "temperature": 1.0}


def test_an_empty_stream_of_a_text_stage_is_empty_text_as_in_a_pipeline():
    assert values(run_stage(Teller(), [""])) == [""]


def test_a_stream_longer_than_any_window_runs_to_its_end():
    numbers = list(range(3000))
    assert values(run_stage(each, [numbers])) == [numbers]
    (result,) = run_stage(Numberer(), [numbers], chunked=True)
    assert result.chunks == [*enumerate(numbers, 1), ("end", 3000)]


def test_a_failed_stream_keeps_the_chunks_that_came_before():
    (result,) = run_stage(each, [["a", "raise", "b"]])
    assert (result.chunks, result.value, result.error.code) == (["a"], None, "stage_error")


def test_chunked_inputs_each_have_their_own_state():
    results = run_stage(Numberer(), [["a", "b"], [], ["choke"]], chunked=True)
    assert values(results) == [[(1, "a"), (2, "b"), ("end", 2)], [("end", 0)], "stage_error"]


@pytest.mark.parametrize("chunked", [False, True], ids=["whole", "streamed"])
def test_a_whole_input_is_treated_as_a_stream_of_one_chunk(chunked):
    aborted = []

    class Chunky(Stage):
        def process_chunk(self, request, chunk):
            if chunk == "early":
                raise ValueError
            if chunk == "late":
                return None
            yield "yielded"
            return "returned"

        def finish(self, request):
            if request.id == "2":
                raise ValueError

        def abort(self, request):
            aborted.append(request.id)

    inputs = [[each] if chunked else each for each in ("fine", "early", "late")]
    results = run_stage(Chunky(), inputs, chunked=chunked)
    assert results[0].chunks == ["yielded", "returned"]
    assert values(results)[1:] == ["stage_error"] * 2
    assert aborted == ["1", "2"]


def test_refusing_a_request_formats_no_traceback(monkeypatch):
    formatted = []
    monkeypatch.setattr(
        traceback, "format_exception", lambda kind, *_: formatted.append(kind) or []
    )
    assert values(run_stage(Batcher(), ["refuse"])) == ["invalid_request"]
    assert values(run_stage(Batcher(), ["raise"])) == ["stage_error"]
    assert len(formatted) == 1


def test_batches_have_the_stages_size_and_are_rerun_as_in_a_pipeline():
    results = run_stage(Batcher(), ["a", "refuse", "b", "c", "d", "raise"])
    assert values(results) == [
        *[("a", 4), "invalid_request", ("b", 4), ("c", 4)],
        *[("d", 1), "stage_error"],
    ]


def test_a_step_stage_holds_no_more_than_its_batch():
    stage = Steps()
    stage.max_batch_size = 2
    results = run_stage(stage, ["abc", "de", "?", "f"])
    assert values(results) == ["abc", "de", "stage_error", "f"]
    assert max(result.meta.get("most", 0) for result in results) == 2
    assert values(run_stage(stage, [["ab", "c"]], chunked=True)) == ["abc"]


def test_a_step_that_raises_costs_only_the_request_that_causes_it():
    assert values(run_stage(Steps(), ["!", "ab"])) == ["stage_error", "ab"]


def test_values_are_sent_and_not_shared():
    array = np.zeros(100_000, np.uint8)
    prompts = [{"prompt": array, "a": [("write",)]}, {"a": [("fail", "unsendable")]}]
    written, unsendable = values(run_stage(Actor("a"), prompts))
    assert (written.min(), array.max(), unsendable) == (255, 0, "stage_error")


def test_an_input_that_cannot_be_sent_fails_alone_as_in_a_pipeline():
    assert values(run_stage(shout, [threading.Lock(), "a"])) == ["invalid_request", "A!"]


@dataclass(slots=True)
class Knobs:
    size: int = 1


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (None, [{}, {}]),
        ({"size": 2}, [{"size": 2}] * 2),
        (Knobs(3), [{"size": 3}] * 2),
        ([SamplingParams(seed=0), None], [{"seed": 0}, {}]),
    ],
    ids=["none", "dict", "dataclass", "list"],
)
def test_parameters_are_for_all_inputs_or_for_each(params, expected):
    results = run_stage(Report(), ["a", "b"], params=params)
    assert [result.value["params"] for result in results] == expected


def test_a_wrong_parameter_fails_its_request():
    (result,) = run_stage(Teller(), ["a"], params={"max_token": 1})
    assert result.error.code == "invalid_request"
    assert "max_tokens" in result.error.message


def test_the_stage_is_neither_warmed_up_nor_closed(tmp_path):
    run_stage(Lifelike(str(tmp_path)), ["a"])
    assert (tmp_path / "log").read_text().split()[::2] == ["init", "process"]


@pytest.mark.parametrize(
    ("stage", "inputs", "keywords", "error", "cause"),
    [
        (Report, ["a"], {}, TypeError, r"Report\(\.\.\.\)"),
        (Stage(), ["a"], {}, ConfigError, "must define process"),
        (shout, [["a"]], {"chunked": True}, TypeError, "process_chunk"),
        (shout, ["a", "b"], {"params": [None]}, ValueError, "params"),
        (shout, "one text", {}, TypeError, "list"),
    ],
    ids=["a class", "no method", "no chunks", "too few params", "a bare text"],
)
def test_a_wrong_call_says_what_would_work(stage, inputs, keywords, error, cause):
    with pytest.raises(error, match=cause):
        run_stage(stage, inputs, **keywords)


def test_nothing_is_left_running_or_open():
    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    threads, descriptors = held()
    for _ in range(10):
        run_stage(shout, ["a"])
    until(lambda: held()[0] <= threads and held()[1] <= descriptors, "threads and files to go")
