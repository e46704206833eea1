"""`Omni`'s calls: prompts, parameters, outputs, and what a wrong call is told."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

import chain_stages
import numpy as np
import pytest

from orchestrator import (
    ConfigError,
    InvalidRequest,
    Omni,
    OmniDiffusionSamplingParams,
    OmniRequestOutput,
    SamplingParams,
)
from orchestrator.engine.commands import Command
from support import engine_parts, on_loop, run, stage, until, until_idle, values

chain = partial(stage, file=chain_stages.__file__)


@pytest.fixture(scope="module")
def plain(start_shared):
    return start_shared(chain("same"), chain("same"))


@pytest.fixture(scope="module")
def omni(start_shared):
    """A writer, whose words are hummed as they come, and painted once they are all there."""
    defaults = {"max_tokens": 3, "temperature": 0.5}
    return start_shared(
        chain("Teller", name="writer", default_sampling_params=defaults, final_output=True),
        chain(
            "Hummer",
            name="voice",
            default_sampling_params={"level": 0.25},
            async_chunk=True,
            final_output=True,
        ),
        chain(
            "Painter",
            name="painter",
            stage_id=7,
            engine_input_source=["writer"],
            default_sampling_params={"width": 4, "height": 2},
            final_output=True,
            final_output_type="image",
        ),
    )


# Prompts.


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ("one text", ["one text"]),
        ("", [""]),
        ("${oc.env:HOME}", ["${oc.env:HOME}"]),
        ({"prompt": "a", "own": 1}, ["a"]),
        ({"prompt_token_ids": [1, 2]}, [{"prompt_token_ids": [1, 2]}]),
        (["a", {"prompt": "b"}, "a"], ["a", "b", "a"]),
        (("a", "b"), ["a", "b"]),
        ({"a": 1, "b": 2}.keys(), ["a", "b"]),
        (range(3), [0, 1, 2]),
        (np.array(["a", "b"]), ["a", "b"]),
        ([], []),
    ],
    ids=repr,
)
def test_one_prompt_or_any_iterable(plain, prompts, expected):
    outputs = run(plain, prompts)
    assert values(outputs) == expected
    assert [out.index for out in outputs] == list(range(len(expected)))


def test_the_engine_outlasts_every_kind_of_call(plain):
    assert values(run(plain, ["a", "b"])) == ["a", "b"]
    assert sorted(values(run(plain, iter("cd"), py_generator=True))) == ["c", "d"]
    abandoned = run(plain, itertools.count(), py_generator=True)  # Endless, so it is read lazily.
    assert next(abandoned).value == 0
    assert values(run(plain, "beside it")) == ["beside it"]
    del abandoned
    run(plain, "never started", py_generator=True)
    until_idle(plain)
    assert values(plain.stream("e")) == ["e"]
    assert values(run(plain, ["f"])) == ["f"]


def test_an_error_of_the_prompts_iterator_reaches_the_caller(plain):
    def prompts():
        yield "a"
        raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        run(plain, prompts())
    until_idle(plain)
    assert values(run(plain, "b")) == ["b"]


def test_the_generator_form_first_yields_what_was_in_flight_when_the_iterator_raised(plain):
    def prompts():
        yield from "abc"
        raise KeyError("the user's own")

    outputs = run(plain, prompts(), py_generator=True)
    assert sorted(values(itertools.islice(outputs, 3))) == ["a", "b", "c"]
    with pytest.raises(KeyError, match="the user's own"):
        next(outputs)


@pytest.mark.parametrize("py_generator", [False, True])
def test_a_prompt_that_raises_when_it_is_read_fails_alone(plain, py_generator):
    @dataclass
    class Unfinished:
        never_set: int = field(init=False)

    bad = {"prompt": "b", "sampling_params": [Unfinished(), None]}
    outputs = run(plain, ["a", bad, "c"], py_generator=py_generator)
    assert values(sorted(outputs, key=lambda out: out.index)) == ["a", "invalid_request", "c"]


def test_a_timeout_may_be_any_kind_of_number(plain):
    assert values(run(plain, "a", timeout=Fraction(0))) == ["timeout"]
    assert values(run(plain, "b", timeout=10**400)) == ["b"]


def test_a_fault_of_the_engines_own_ends_every_call_that_was_on_its_way(write_pipeline):
    omni = Omni(write_pipeline(chain("same")), worker_backend="inline")
    engine, held, asked = omni._engine, threading.Event(), threading.Event()
    engine.post(Command(lambda parts: (held.set(), asked.wait())))
    held.wait()
    engine.post(Command(lambda parts: 1 / 0))
    submit = engine.submit
    engine.submit = lambda requests: (submit(requests), asked.set())
    with omni, ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, omni, "a")
        assert "ZeroDivisionError" in call.result()[0].error.message


@pytest.mark.parametrize("method", ["add_stats", "add_events"])
def test_a_fault_while_acting_loses_no_output_of_the_same_turn(write_pipeline, method):
    with Omni(write_pipeline(chain("same")), worker_backend="inline") as omni:
        submit, submitted = omni._engine.submit, threading.Event()
        omni._engine.submit = lambda requests: (submit(requests), submitted.set())
        setattr(engine_parts(omni).recorder, method, lambda records: submitted.wait() / 0)
        assert values(run(omni, "a")) == ["a"]
        assert "ZeroDivisionError" in until(lambda: omni._engine.ended)


def test_a_command_that_raises_does_not_leave_its_caller_waiting(write_pipeline):
    with Omni(write_pipeline(chain("same")), worker_backend="inline") as omni:
        assert omni._engine.call(Command(lambda parts: 1 / 0)) is None


def test_a_finalizer_on_the_engines_thread_may_abort_and_ask(omni, tmp_path):
    stream = omni.stream({"prompt": "a b", "gate": str(tmp_path / "never")})
    request_id = next(stream).request_id

    def finalizer(parts):
        omni.abort(request_id)
        return omni.status()["in_flight"]

    assert on_loop(omni, finalizer) == 1
    assert values(stream)[-1] == "aborted"


def test_chunks_that_are_unread_at_an_abort_are_dropped(omni, tmp_path):
    stream = omni.stream({"prompt": "a b", "gate": str(tmp_path / "never")})
    first = next(stream)
    until(lambda: engine_parts(omni).scheduler._state.requests[first.request_id].unread > 1)
    omni.abort(first.request_id)
    assert values(stream) == ["aborted"]


def test_an_abort_ends_a_stream_whose_stages_have_outrun_its_reader(omni):
    stream = omni.stream("a b c")
    first = next(stream)
    until(lambda: not omni.status()["in_flight"])
    omni.abort(first.request_id)
    assert values(stream) == ["aborted"]


def test_a_prompt_that_cannot_be_sent_fails_alone_with_its_path(plain):
    outputs = run(plain, ["a", {"prompt": "b", "own": [1, threading.Lock()]}, "c"])
    assert values(outputs) == ["a", "invalid_request", "c"]
    assert "['own'][1]" in outputs[1].error.message


def test_a_prompt_whose_value_is_an_iterator_is_merged_for_a_plain_stage(plain):
    assert values(run(plain, {"prompt": iter(["a", "b"])})) == ["ab"]


def test_dropping_a_generator_aborts_its_requests(omni, tmp_path):
    outputs = omni.stream({"prompt": "a b", "gate": str(tmp_path / "never")})
    next(outputs)
    assert omni.status()["in_flight"] == 1
    del outputs
    until_idle(omni)
    assert run(omni, "next")[0].value == "next "


def test_several_threads_each_get_their_own_results(plain):
    def call(name):
        prompts = [f"{name}{number}" for number in range(300)]
        outputs = run(plain, prompts) + [run(plain, prompt)[0] for prompt in prompts[:20]]
        assert values(outputs) == prompts + prompts[:20]
        return [out.request_id for out in outputs]

    with ThreadPoolExecutor(8) as pool:
        ids = list(itertools.chain(*pool.map(call, "abcdefgh")))
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("use_tqdm", [True, False])
def test_the_progress_bar_counts_prompts_and_failures_on_standard_error(plain, capfd, use_tqdm):
    plain.generate(["a", threading.Lock(), "c"], use_tqdm=use_tqdm)
    printed = capfd.readouterr()
    assert printed.out == ""
    assert ("3/3" in printed.err, "failed=1" in printed.err) == (use_tqdm, use_tqdm)


# Outputs.


def test_outputs_come_by_prompt_and_then_by_stage(omni):
    outputs = run(omni, ["a b c d", "e"])
    assert all(isinstance(out, OmniRequestOutput) for out in outputs)
    assert [(out.index, out.stage_id, out.final_output_type) for out in outputs] == [
        (index, *final) for index in (0, 1) for final in [(0, "text"), (1, "audio"), (7, "image")]
    ]
    assert {(out.finished, out.delta, out.error) for out in outputs} == {(True, None, None)}
    assert len({out.request_id for out in outputs[:3]} - {outputs[3].request_id}) == 1
    assert outputs[0].meta == {"token_ids": [0, 1, 2], "finish_reason": "stop", "temperature": 0.5}
    assert outputs[0].metrics["latency_ms"] > 0


def test_without_a_declared_type_the_value_decides(plain):
    prompts = ["a", np.zeros(2), {"prompt": {"a": 1}}, {"prompt": None}]
    kinds = [out.final_output_type for out in run(plain, prompts)]
    assert kinds == ["text", "tensor", "data", "data"]


def test_a_failure_comes_after_the_outputs_that_were_finished(start):
    omni = start(chain("same", final_output=True), chain("shout", final_output=True))
    assert values(run(omni, [1, "a"])) == [1, "stage_error", "a", "A!"]
    assert values(omni.stream(1)) == [1, "stage_error"]


def test_vllm_omnis_views(omni):
    import torch

    text, sound, picture = run(omni, "a b")
    for view in (text, text.request_output, *text.request_output):
        (completion,) = view.outputs
        assert (completion.text, completion.token_ids) == ("a b ", [0, 1])
        assert (completion.finish_reason, view.request_id) == ("stop", text.request_id)
    assert len(text.request_output) == 1
    for view in (sound, sound.outputs[0], sound.request_output[0], sound.request_output):
        assert torch.equal(view.multimodal_output["audio"], torch.full((20,), 0.25))
        assert view.multimodal_output["sr"] == 8000
    assert [image.size for image in picture.images] == [(4, 2)]
    assert (picture.request_output[0].images, text.images) == (picture.images, [])


def test_a_stream_gives_deltas_and_everything_so_far(omni):
    outputs = list(omni.stream("a b c"))
    texts = [out for out in outputs if out.stage_id == 0]
    assert [(out.delta, out.value, out.outputs[0].text, out.finished) for out in texts] == [
        ("a ", "a ", "a ", False),
        ("b ", "a b ", "a b ", False),
        ("c ", "a b c ", "a b c ", False),
        (None, "a b c ", "a b c ", True),
    ]
    assert [out.outputs[0].finish_reason for out in texts] == [None, None, None, "stop"]
    assert [len(out.value.samples) for out in outputs if out.stage_id == 1] == [10, 20, 30, 30]
    assert [out.finished for out in outputs if out.stage_id == 7] == [True]


def test_sound_comes_before_the_writer_has_finished(omni, tmp_path):
    outputs = omni.stream({"prompt": "a b", "gate": str(gate := tmp_path / "gate")})
    first = next(out for out in outputs if out.final_output_type == "audio")
    gate.touch()
    assert (first.finished, len(first.delta.samples)) == (False, 10)
    assert sorted(out.stage_id for out in outputs if out.finished) == [0, 1, 7]


def test_the_generator_form_yields_outputs_as_they_complete(omni, tmp_path):
    prompts = ["quick", {"prompt": "slow", "gate": str(gate := tmp_path / "gate")}]
    outputs = run(omni, prompts, py_generator=True)
    assert [out.index for out in itertools.islice(outputs, 3)] == [0, 0, 0]
    gate.touch()
    assert [out.index for out in outputs] == [1, 1, 1]


def test_an_empty_stream_of_a_text_stage_is_empty_text(omni):
    prompt = {"prompt": "", "modalities": ["text"]}
    assert values(run(omni, prompt)) == values(omni.stream(prompt)) == [""]


def test_an_empty_stream_of_a_text_stage_is_empty_text_to_its_reader_too(start):
    assert values(run(start(chain("Teller"), chain("shout")), ["a", ""])) == ["A !", "!"]


@pytest.mark.parametrize(
    ("modalities", "stage_ids"),
    [(["text"], [0]), (["image"], [7]), (["audio", "text"], [0, 1]), (None, [0, 1, 7])],
)
def test_modalities_run_only_what_is_needed(omni, tmp_path, modalities, stage_ids):
    log = tmp_path / "hummed"
    outputs = run(omni, [{"prompt": "a", "modalities": modalities, "log": str(log)}, "all"])
    assert [out.stage_id for out in outputs] == [*stage_ids, 0, 1, 7]
    assert log.exists() == (1 in stage_ids)


@pytest.mark.parametrize("modalities", [["txt"], ["video"], [], 3, [["text"]]], ids=repr)
def test_wrong_modalities_fail_their_prompt(omni, modalities):
    wrong, fine = run(omni, [{"prompt": "a", "modalities": m} for m in (modalities, ["text"])])
    assert (wrong.error.code, fine.value) == ("invalid_request", "a ")
    assert "modalities" in wrong.error.message


# Parameters.


def effects(outputs):
    """The `max_tokens`, `temperature`, `level` and `width` that three outputs were made with."""
    text, sound, picture = outputs
    words = len(text.value.split())
    return words, text.meta["temperature"], sound.value.samples[0], picture.images[0].width


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (None, (3, 0.5, 0.25, 4)),
        ([None, None, None], (3, 0.5, 0.25, 4)),
        ([SamplingParams(max_tokens=1), {"level": 0.5}, {"width": 9}], (1, 0.5, 0.5, 9)),
        ({"voice": {"level": 0.5}, "writer": SamplingParams(temperature=0)}, (3, 0, 0.5, 4)),
        (SamplingParams(), (3, 0.5, 0.25, 4)),
        (SamplingParams(temperature=1.0, max_tokens=None), (5, 1.0, 0.25, 4)),
        (OmniDiffusionSamplingParams(width=9), (3, 0.5, 0.25, 9)),
    ],
    ids=["none", "nones", "list", "by name", "nothing set", "set to defaults", "by type"],
)
def test_only_what_the_caller_set_overrides_the_file(omni, params, expected):
    assert effects(run(omni, "a b c d e", params)) == expected
    assert effects(run(omni, {"prompt": "a b c d e", "sampling_params": params})) == expected
    finished = (out for out in omni.stream("a b c d e", params) if out.finished)
    assert effects(sorted(finished, key=lambda out: out.stage_id)) == expected


def test_a_prompts_parameters_go_over_the_calls_and_touch_no_other_prompt(omni):
    own = {"prompt": "a b c d e", "sampling_params": {"writer": {"max_tokens": 1}}}
    outputs = run(omni, [own, "a b c d e"], SamplingParams(max_tokens=2, temperature=0))
    assert [effects(outputs[:3])[:2], effects(outputs[3:])[:2]] == [(1, 0), (2, 0)]


def test_the_default_parameters_are_copies_to_change_and_pass(omni):
    params = omni.default_sampling_params_list
    assert params == [
        SamplingParams(max_tokens=3, temperature=0.5),
        {"level": 0.25},
        OmniDiffusionSamplingParams(width=4, height=2),
    ]
    params[0].max_tokens, params[1]["level"], params[2].width = 1, 0.5, 9
    assert effects(run(omni, "a b c d", params)) == (1, 0.5, 0.5, 9)
    assert effects(run(omni, "a b c d", omni.default_sampling_params_list)) == (3, 0.5, 0.25, 4)


def test_a_call_uses_its_parameters_as_they_were_when_it_was_made(omni):
    params = SamplingParams(max_tokens=1)
    own = {"prompt": "a b c", "sampling_params": {"voice": {"level": 0.5}}}
    outputs = run(omni, ["a b c", own], params, py_generator=True)
    params.max_tokens = 2
    assert [out.value for out in outputs if out.stage_id == 0] == ["a ", "a "]


WRONG_PARAMS = [
    ([None], "3 stages"),
    ([OmniDiffusionSamplingParams(), None, None], "writer"),
    ([None, "loud", None], "voice"),
    ({"writter": {"max_tokens": 1}}, "Did you mean 'writer'"),
    ({"writer": {"max_token": 1}}, "Did you mean 'max_tokens'"),
    ({"writer": {"temperature": -1}}, "temperature"),
    ({"voice": {"level": threading.Lock()}}, "level"),
    (SamplingParams, "type"),
    ("greedy", "str"),
]


@pytest.mark.parametrize(("params", "cause"), WRONG_PARAMS, ids=[c for _, c in WRONG_PARAMS])
def test_wrong_parameters_are_refused_at_once_or_fail_their_own_prompt(omni, params, cause):
    for call in (omni.generate, partial(omni.generate, py_generator=True), omni.stream):
        with pytest.raises(InvalidRequest, match=cause):
            call("a", params)
    wrong, *fine = run(omni, [{"prompt": "a", "sampling_params": params}, "b"])
    assert (wrong.error.code, fine[0].value) == ("invalid_request", "b ")
    assert cause in wrong.error.message


def test_parameters_that_no_stage_takes_are_refused(plain):
    with pytest.raises(InvalidRequest, match="SamplingParams"):
        run(plain, "a", SamplingParams(max_tokens=1))


@pytest.mark.parametrize(
    "keywords",
    [{"timeout": -1}, {"timeout": "1"}, {"priority": "high"}, {"priority": float("nan")}],
    ids=repr,
)
def test_a_wrong_timeout_or_priority_is_refused(plain, keywords):
    for call in (plain.generate, plain.stream):
        with pytest.raises(InvalidRequest, match=next(iter(keywords))):
            call("a", **keywords)


# The engine itself.


def test_the_pipeline_describes_itself(omni, plain):
    described = [(s.stage_id, s.name, s.engine_input_source) for s in omni.stage_list]
    assert described == [(0, "writer", []), (1, "voice", [0]), (7, "painter", [0])]
    assert omni.output_modalities == ["text", "audio", "image"]
    assert [each.final_output for each in plain.stage_list] == [False, True]
    assert [each["name"] for each in omni.status()["stages"]] == ["writer", "voice", "painter"]


def test_a_pipeline_file_can_come_by_keyword_with_overrides(write_pipeline):
    path = write_pipeline(chain("shout"))
    with Omni(stage_configs_path=path, overrides=["shout.engine_args.suffix=."]) as omni:
        assert values(run(omni, "a")) == ["A."]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "pipeline"),
        ({"model": "missing.yaml"}, "missing.yaml"),
        ({"model": 3}, "3|int"),
        ({"stage_configs_path": 3}, "stage_configs_path"),
        ({"model": "voice", "overrides": "a=b"}, "overrides"),
        ({"model": "voice", "shm_threshold_bytes": -1}, "shm_threshold_bytes"),
        ({"model": "voice", "batch_timeout": "long"}, "batch_timeout"),
    ],
    ids=repr,
)
def test_a_wrong_constructor_argument_is_named(keywords, cause):
    with pytest.raises(ConfigError, match=cause):
        Omni(**keywords)
