"""What a stage's author is promised: calls, batches, streams, notes, hooks and errors."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import chain_stages
import numpy as np
import pytest

from orchestrator import Audio, RequestFailed
from support import ROOT, run, stage, until, until_idle, values, workers

chain = partial(stage, file=chain_stages.__file__)


def actor(tag, **keys):
    return chain("Actor", name=tag, engine_args={"tag": tag}, **keys)


@pytest.fixture(scope="module", params=["multi_process", "inline"])
def backend(request):
    return {"worker_backend": request.param}


@pytest.fixture(scope="module")
def three(start_shared, backend):
    last = chain("Report", default_sampling_params={"size": 1, "tone": "plain", "stops": []})
    return start_shared(actor("first"), actor("middle"), last, keywords=backend)


@pytest.mark.parametrize(
    ("how", "code", "cause"),
    [
        ("raise", "stage_error", "ValueError: as asked"),
        ("refuse", "invalid_request", "as asked"),
        ("unsendable", "stage_error", "['deep'][1]"),
        ("circular", "stage_error", "output"),
        ("stop-iteration", "stage_error", "StopIteration"),
        ("surrogate", "stage_error", "no file"),
        ("unprintable", "stage_error", "Awkward"),
        ("memory", "stage_error", "MemoryError"),
        ("passed-on", "overloaded", "as asked"),
    ],
)
def test_an_error_in_the_middle_costs_one_prompt_of_five(three, how, code, cause):
    pid = workers(three, 1)[0]["pid"], workers(three, 1)[0]["restarts"]
    prompts = [{"prompt": n, "middle": [("fail", how)] * (n == 2)} for n in range(5)]
    outputs = run(three, prompts)
    assert [out.index for out in outputs] == list(range(5))
    failed = outputs.pop(2)
    assert [out.value["input"] for out in outputs] == [0, 1, 3, 4]
    assert (failed.error.code, failed.error.stage_id, failed.finished) == (code, 1, True)
    assert "middle" in failed.error.message
    assert cause in failed.error.message
    with pytest.raises(RequestFailed) as caught:
        _ = failed.value
    assert caught.value is failed.error
    assert run(three, "next")[0].value["input"] == "next"
    assert (workers(three, 1)[0]["pid"], workers(three, 1)[0]["restarts"]) == pid


def test_an_errors_traceback_is_the_stages_own(three):
    (out,) = run(three, {"first": [("fail", "raise")]})
    assert "chain_stages.py" in out.error.traceback
    assert str(ROOT / "orchestrator") not in out.error.traceback


def test_a_request_shows_its_prompt_and_starts_with_fresh_state(three):
    prompts = ["hi", {"prompt": "hi", "own": 1}, {"own": 2}, {"prompt": None}, 7]
    outputs = run(three, prompts)
    seen = values(outputs)
    assert [each["input"] for each in seen] == ["hi", "hi", {"own": 2}, None, 7]
    assert [each["prompt"] for each in seen] == [{"prompt": "hi"}, *prompts[1:4], {"prompt": 7}]
    assert [each["id"] for each in seen] == [out.request_id for out in outputs]
    assert len({each["id"] for each in seen}) == 5
    for each in seen:
        assert each["state"] == {"visits": 1}
        assert (each["meta"], each["session"], each["cancelled"]) == ({}, None, False)


def test_an_outputs_meta_and_params_reach_its_readers_for_that_request_alone(three):
    noted = {"prompt": "x", "middle": [("wrap", {"token_ids": [1]}, {"size": 3})]}
    distant = {"prompt": "x", "first": [("wrap", {"token_ids": [2]}, {"size": 4})]}
    seen = values(run(three, [noted, distant, "x"], {"Report": {"size": 2, "tone": "loud"}}))
    assert [each["input"] for each in seen] == ["x"] * 3
    assert [each["meta"] for each in seen] == [{"token_ids": [1]}, {}, {}]
    assert [each["params"] for each in seen] == [
        {"size": size, "tone": "loud", "stops": []} for size in (3, 2, 2)
    ]


def test_an_output_with_notes_that_are_not_dicts_fails_its_request(three):
    (out,) = run(three, {"middle": [("wrap", ["not a dict"], {})]})
    assert (out.error.code, out.error.stage_id) == ("stage_error", 1)


def test_a_function_takes_engine_args_and_the_file_wins_over_a_keyword(start, backend):
    stages = chain("shout", engine_args={"suffix": "?"}), chain("shout")
    assert values(run(start(*stages, keywords={**backend, "suffix": "."}), "hi")) == ["HI?."]


def test_both_forms_of_input_hook(start, backend):
    plain = chain("Teller", custom_process_input_func=f"{chain_stages.__file__}:with_topic")
    theirs = chain("same", custom_process_input_func="chain_stages.vllm_form")
    omni = start(chain("shout"), plain, theirs, keywords=backend)
    good = {"prompt": "a b", "topic": "news"}
    outputs = run(omni, [good, {"prompt": "no topic"}, {**good, "copies": 2}, good])
    made = {"text": "news: A B! ", "ids": [0, 1, 2], "topic": "news"}
    assert values(outputs) == [made, "stage_error", "stage_error", made]
    assert [out.error.stage_id for out in outputs[1:3]] == [1, 2]
    assert "KeyError: 'topic'" in outputs[1].error.message


# Batches.


@pytest.fixture(scope="module")
def eights(start_shared, backend):
    """Its batches wait until they have 8."""
    runtime = {"max_batch_size": 8, "batch_wait_ms": 3_600_000}
    return start_shared(chain("Batcher", runtime=runtime), keywords=backend)


@pytest.mark.parametrize(
    ("bad", "code", "size"),
    [
        ("exception", "stage_error", 8),
        ("refuse", "invalid_request", 8),
        ("unsendable", "stage_error", 8),
        ("raise", "stage_error", 1),
        ("short", "stage_error", 1),
        ("long", "stage_error", 1),
        ("not a list", "stage_error", 1),
    ],
)
def test_one_bad_prompt_among_eight_leaves_seven_results(eights, bad, code, size):
    prompts = [*"abc", bad, *"defg"]
    assert values(run(eights, prompts)) == [code if p == bad else (p, size) for p in prompts]


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_rerun_does_not_see_what_the_failed_batch_wrote(eights, size):
    prompts = [{"prompt": text, "array": np.zeros(size)} for text in [*"abcdefg", "raise"]]
    *results, failure = values(run(eights, prompts))
    assert [set(array) for array, _ in results] == [{1}] * 7
    assert failure == "stage_error"


def test_a_batch_that_waits_gathers_prompts_from_separate_calls(eights):
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda text: run(eights, text)[0], "abcdefgh")
    assert values(outputs) == [(text, 8) for text in "abcdefgh"]


@pytest.mark.parametrize(
    ("runtime", "keywords"),
    [({"batch_wait_ms": 20}, {}), ({"batch_wait_ms": 3_600_000}, {"batch_timeout": 0.02})],
    ids=["batch_wait_ms", "batch_timeout"],
)
def test_a_batch_that_does_not_fill_runs_when_its_wait_is_over(start, runtime, keywords):
    omni = start(chain("Batcher", runtime=runtime), keywords=keywords)
    assert values(run(omni, ["a", "b"])) == [("a", 2), ("b", 2)]


def test_without_retries_a_batch_that_raises_fails_whole_and_runs_once(start, tmp_path):
    runtime = {"max_retries": 0, "max_batch_size": 2, "batch_wait_ms": 60_000}
    omni = start(chain("Batcher", engine_args={"log": str(tmp_path / "log")}, runtime=runtime))
    outputs = run(omni, ["raise", "fine"])
    assert all("ValueError in a call shared" in out.error.message for out in outputs)
    assert (tmp_path / "log").read_text().split() == ["2"]


def test_a_batch_takes_what_is_waiting_up_to_the_stages_own_size(start, tmp_path):
    log, gate = tmp_path / "sizes", tmp_path / "gate"
    omni = start(chain("Batcher", engine_args={"log": str(log)}))
    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(run, omni, {"prompt": "first", "gate": str(gate)})
            until(log.exists, "the first batch")
            rest = pool.submit(run, omni, list("abcdefgh"))
            until(lambda: omni.status()["in_flight"] > 4, "a batch's worth to be waiting")
        finally:
            gate.touch()
    assert [text for text, _ in values(rest.result())] == list("abcdefgh")
    sizes = list(map(int, log.read_text().split()))
    assert (sizes[0], max(sizes), sum(sizes)) == (1, 4, 9)


# Streams.


@pytest.fixture(scope="module")
def streams(start_shared, backend):
    """A source with one reader that takes its chunks and one that takes them merged."""
    merged = chain("same", engine_input_source=[0])
    return start_shared(
        chain("each"), chain("Numberer", async_chunk=True), merged, keywords=backend
    )


@pytest.fixture(scope="module")
def noter(start_shared, backend):
    listener = chain("Listener", async_chunk=True, final_output=True)
    return start_shared(chain("Noter", final_output=True), listener, keywords=backend)


def mixed_chunks(seed, count):
    draw = random.Random(seed)
    return [draw.randbytes(draw.choice([0, 10, 10, 20_000, 70_000])) for _ in range(count)]


def numbered(chunks):
    return [*enumerate(chunks, 1), ("end", len(chunks))]


def test_16_streams_and_an_empty_one_keep_their_order_and_end_once(streams):
    def listen(chunks):
        outputs = [out for out in streams.stream({"prompt": chunks}) if out.stage_id == 1]
        *partial_outputs, last = outputs
        assert [out.delta for out in partial_outputs] == numbered(chunks)
        assert not any(out.finished for out in partial_outputs)
        assert (last.finished, last.delta, last.value) == (True, None, numbered(chunks))

    with ThreadPoolExecutor(17) as pool:
        list(pool.map(listen, [[], *(mixed_chunks(seed, 100) for seed in range(16))]))
    until_idle(streams)


def test_16_streams_of_one_call_merge_in_order(streams):
    sent = [mixed_chunks(seed, 100) for seed in range(16)]
    results = values(run(streams, [{"prompt": chunks} for chunks in sent]))
    assert results[0::2] == [numbered(chunks) for chunks in sent]
    assert results[1::2] == [b"".join(chunks) for chunks in sent]


@pytest.mark.parametrize(
    ("chunks", "merged"),
    [
        (["a", "", "b"], "ab"),
        (["a"], "a"),
        ([1, None, [2]], [1, None, [2]]),
        ([None], [None]),
        (["a", b"b"], ["a", b"b"]),
        ([], []),
    ],
)
def test_a_reader_without_async_chunk_gets_the_chunks_merged(streams, chunks, merged):
    assert values(run(streams, {"prompt": chunks})) == [numbered(chunks), merged]


def test_chunks_that_cannot_be_merged_fail_their_request_alone(streams):
    sounds = [{"prompt": [Audio([0.0], 8000), Audio([0.0], rate)]} for rate in (16000, 8000)]
    failed, fine = (out for out in run(streams, sounds) if out.stage_id == 2)
    assert failed.error.code == "stage_error"
    assert "sample rates" in failed.error.message
    assert len(fine.value.samples) == 2


def test_sound_that_cannot_be_joined_ends_a_callers_stream(noter):
    sounds = [(Audio([0.0], rate),) for rate in (8000, 16000, 8000)]
    *before, last = noter.stream({"prompt": sounds})
    assert [out.stage_id for out in before if out.delta is not None].count(0) == 1
    assert (last.error.code, last.error.stage_id) == ("stage_error", 0)
    assert "sample rates" in last.error.message
    until_idle(noter)


def test_notes_are_no_chunk_and_go_with_the_next_one(noter):
    prompt = {"prompt": [{"early": 1, "both": 1}, ("a",), ("b", {"both": 2}), {"late": 3}]}
    streamed = [out for out in noter.stream(prompt) if out.stage_id == 0]
    assert [out.delta for out in streamed if "progress" not in out.meta] == ["a", "b", None]
    own, heard = run(noter, prompt)
    for out in (streamed[-1], own):
        assert (out.value, out.meta) == ("ab", {"early": 1, "both": 2, "late": 3})
    early = {"early": 1, "both": 1}
    assert heard.value == [("a", early, early), ("b", {"early": 1, "both": 2}, early)]


def test_progress_that_cannot_be_sent_fails_its_request(noter):
    assert values(run(noter, {"prompt": [], "total": 10**30})) == ["stage_error"]


def test_process_chunk_need_not_yield_for_every_chunk(streams):
    assert run(streams, {"prompt": ["swallow", "a"]})[0].value == [(2, "a"), ("end", 2)]


@pytest.mark.parametrize(
    ("bad", "blamed"),
    [
        ({"prompt": ["a", "raise", "b"]}, 0),
        ({"prompt": ["a", "choke", *"b" * 500]}, 1),
        ({"prompt": ["a"], "bad_end": True}, 1),
    ],
    ids=["generator", "process_chunk", "finish"],
)
def test_an_error_within_a_stream_ends_it_once_and_spares_the_others(streams, bad, blamed):
    good = {"prompt": ["x", "y"]}
    outputs = run(streams, [good, bad, good])
    *before, failed = (out for out in outputs if out.index == 1)
    assert (failed.error.code, failed.error.stage_id) == ("stage_error", blamed)
    assert all(out.error is None and out.stage_id == 2 for out in before)
    assert values(out for out in outputs if out.index != 1) == [numbered("xy"), "xy"] * 2
    until_idle(streams)


def test_a_whole_value_is_one_chunk_to_a_stage_that_takes_chunks(start):
    omni = start(
        chain("shout"),
        chain("Numberer", async_chunk=True),
        chain("Numberer", engine_input_source=[0]),
    )
    assert values(run(omni, "hi")) == [numbered(["HI!"])] * 2


# The worker's process.


def test_a_worker_has_its_threads_and_environment(start, monkeypatch):
    budget = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
    for name in budget:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("INHERITED", "yes")
    runtimes = [{"threads": 3, "env": {"OWN": "a b"}}, {}]
    omni = start(*(chain("environment", engine_input_source=[], runtime=r) for r in runtimes))
    own, fair = values(run(omni, {"prompt": [*budget, "INHERITED", "OWN"]}))
    assert own == {**dict.fromkeys(budget, "3"), "INHERITED": "yes", "OWN": "a b"}
    assert 1 <= int(fair["OMP_NUM_THREADS"]) <= max(len(os.sched_getaffinity(0)) - 3, 1)
    assert (fair["INHERITED"], fair["OWN"], os.environ.get("OWN")) == ("yes", None, None)


def test_whatever_a_stage_prints_goes_to_standard_error(start, capfd):
    omni = start(actor("loud"))
    run(omni, {"loud": [("chatter",)]})
    omni.close()
    printed = capfd.readouterr()
    assert printed.out == ""
    sources = ["print", "stderr", "the descriptor", "a child"]
    assert printed.err.splitlines() == [f"from {source}" for source in sources]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_stage_can_use_multiprocessing(start, capfd, method):
    omni = start(chain("in_a_pool"))
    assert values(run(omni, method)) == [f"{method.upper()}!"]
    omni.close()
    assert capfd.readouterr().err == ""


def test_stopping_a_profile_loads_no_torch_where_none_was_started(start):
    omni = start(actor("only"))
    omni.stop_profile()
    assert "torch" not in run(omni, {"prompt": [], "only": [("modules",)]})[0].value[0]


def test_no_process_of_a_toy_pipeline_imports_torch(script, write_pipeline):
    program = script(
        """
        import numpy, psutil
        from orchestrator import Omni
        omni = Omni(sys.argv[1])
        steps = [("modules",)]
        prompt = {"prompt": [numpy.ones(100_000)], "a": steps, "b": steps}
        (out,) = omni.generate(prompt)
        print([("numpy" in names, "torch" in names) for names in (sys.modules, *out.value[1:])])
        children = psutil.Process().children(recursive=True)
        print([m.path for child in children for m in child.memory_maps() if "libtorch" in m.path])
        """,
        arguments=[write_pipeline(actor("a"), actor("b"))],
    )
    assert program.finish() == f"{[(True, False)] * 3}\n[]\n"
