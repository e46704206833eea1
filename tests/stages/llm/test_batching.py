"""Requests that share the llm stage: steps, memory, pauses, aborts, and models it can't batch."""

import random
import threading

import pytest
import torch

from omni_run_stages.llm import fast_linear
from omni_run_stages.llm.batching import batcher
from omni_run_stages.llm.split import Decode, Prefill
from omni_run_stages.llm.stage import LLM
from orchestrator import InvalidRequest, Request
from support.llm import (
    SIZES,
    TOKEN_BYTES,
    Driver,
    ask,
    counting_passes,
    kv_bytes,
    make_tiny,
    run,
    run_one,
)

pytestmark = pytest.mark.models

PROMPTS = ("A", "Once upon a time", "Once upon a time there was a very small model", "Why?")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny.folder, max_num_batched_tokens=16)


@pytest.fixture
def passes():
    with counting_passes() as sizes:
        yield sizes


def with_budget(tiny, tokens, **arguments):
    return LLM(tiny.folder, kv_cache_memory_bytes=tokens * TOKEN_BYTES, **arguments)


@pytest.mark.parametrize(("amd", "count"), [(False, 20), (True, 5), (True, 1)])
def test_a_batch_that_multiplies_in_the_other_order_equals_generate(
    tmp_path, passes, monkeypatch, amd, count
):
    monkeypatch.setattr(fast_linear, "_on_amd", lambda: amd)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    biased = make_tiny(tmp_path, "qwen2")
    for name, bias in biased.network.named_parameters():
        if name.endswith("bias"):
            bias.normal_(0, 0.3)
    biased.network.save_pretrained(tmp_path)
    prompts = [[first, 7, 9] * 3 for first in range(count)]
    requests = [ask({"prompt_token_ids": prompt}, max_tokens=4) for prompt in prompts]
    results = run(LLM(biased.folder), *requests)
    assert [result.tokens for result in results] == [biased.generate(each, 4) for each in prompts]
    few_rows = (fast_linear._AmdLinear if amd else fast_linear._BatchLinear).few_rows
    assert passes[0] not in few_rows and passes[1] in few_rows


@pytest.mark.parametrize("seed", [0, 1234])
def test_a_seeded_request_is_the_same_alone_batched_and_reordered(llm, seed):
    def tokens(prompts):
        requests = [ask(p, temperature=1.2, top_p=0.95, seed=seed, max_tokens=24) for p in prompts]
        torch.rand(1)  # Nor does torch's own generator matter.
        return {p: result.tokens for p, result in zip(prompts, run(llm, *requests), strict=True)}

    alone = {prompt: tokens([prompt])[prompt] for prompt in PROMPTS}
    assert tokens(PROMPTS) == tokens(PROMPTS[::-1]) == alone
    other = run_one(llm, PROMPTS[0], temperature=1.2, top_p=0.95, seed=seed + 1, max_tokens=24)
    assert other.tokens != alone[PROMPTS[0]]


def test_a_long_prompt_stalls_neither_a_writer_nor_a_later_prompt(llm, tiny, passes):
    long_prompt = "".join(random.Random(0).choices("abcdefg ", k=400))
    driver = Driver(llm)
    writer = driver.add(ask("A", max_tokens=10, ignore_eos=True))
    long = driver.add(ask(long_prompt))
    later = driver.add(ask("Why not?", max_tokens=3, ignore_eos=True))
    driver.finish()
    assert (writer.ended_at, later.ended_at) == (10, 3)
    assert max(passes) <= 16 + 2
    assert long.tokens == tiny.generate(long_prompt, 12)


def test_a_shared_start_is_computed_once(llm, tiny, passes):
    prompts = ["You are a helpful assistant. " + end for end in "abc"]
    results = run(llm, *(ask(prompt, max_tokens=1, n=2) for prompt in prompts))
    assert sum(passes) == len(prompts[0]) + 5
    assert [result.tokens for result in results] == [tiny.generate(p, 1) for p in prompts]


def test_requests_wait_for_kv_memory_in_order(tiny):
    stage = with_budget(tiny, 50)
    results = run(stage, *(ask(f"Prompt {i}", ignore_eos=True) for i in range(5)))
    assert [result.ended_at for result in results] == [12, 12, 24, 24, 36]
    assert kv_bytes(stage) == 0


def test_a_request_that_can_never_fit_is_refused(tiny):
    stage = with_budget(tiny, 50)
    for request in (ask("x" * 10, max_tokens=41), ask("x" * 50, max_tokens=None)):
        with pytest.raises(InvalidRequest, match="51 tokens, and the budget holds 50"):
            stage.add(request)
    assert len(run_one(stage, "x" * 10, max_tokens=None, ignore_eos=True).tokens) == 40


def test_a_paused_request_writes_nothing_and_yields_its_memory(tiny):
    driver = Driver(with_budget(tiny, 30))
    slow = ask(PROMPTS[1])
    result = driver.add(slow)
    driver.step(4)
    slow.paused, before = True, list(result.chunks)
    driver.finish(driver.add(ask("Another prompt")))
    assert (result.chunks, result.ended_at) == (before, None)
    slow.paused = False
    driver.finish()
    assert result.tokens == tiny.generate(PROMPTS[1], 12)


@pytest.mark.parametrize("seed", range(4))
def test_joins_pauses_aborts_and_evictions_change_no_answer(tiny, llm, monkeypatch, seed):
    monkeypatch.setattr(batcher, "_HEADROOM", 2)  # So that short answers outgrow their caches.
    stage = with_budget(tiny, 130, max_num_batched_tokens=8)
    chance, driver, cases = random.Random(seed), Driver(stage), {}
    for _ in range(150):
        live = [request for request, result in driver.results.items() if result.ended_at is None]
        if chance.random() < 0.12:
            prompt = {"prompt": chance.choice(PROMPTS), "negative_prompt": PROMPTS[1]}
            params = {
                "temperature": 1,
                "seed": chance.randrange(100),
                "max_tokens": chance.randint(1, 30),
                "n": chance.choice([1, 1, 2]),
                "guidance_scale": chance.choice([None, None, 1.5]),
            }
            driver.add(request := ask(prompt, **params))
            cases[request] = ask(prompt, **params)
        elif live and chance.random() < 0.2:
            request = chance.choice(live)
            request.paused = not request.paused
        elif live and chance.random() < 0.03:
            stage.abort(request := chance.choice(live))
            del driver.results[request], cases[request]
        driver.step()
        assert kv_bytes(stage) <= 130 * TOKEN_BYTES
    for request in cases:
        request.paused = False
    driver.finish()
    assert kv_bytes(stage) == 0
    for request, expected in zip(cases, run(llm, *cases.values()), strict=True):
        result = driver.results[request]
        assert (result.chunks, result.meta) == (expected.chunks, expected.meta)


WINDOWED = {**SIZES, "sliding_window": 8}
UNDRIVABLE = {
    "mistral": ("a sliding window at 8 tokens", WINDOWED),
    "gemma2": ("capped attention scores", {**SIZES, "head_dim": 8}),
    "mamba": ("a state other than keys", {"hidden_size": 32, "num_hidden_layers": 2}),
    "bloom": ("attention can't be replaced", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "bert": ("gave other logits than its own code", SIZES),  # It attends in both directions.
    "t5": (
        "an encoder-decoder",
        {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "decoder_start_token_id": 257},
    ),
}


@pytest.mark.parametrize("kind", UNDRIVABLE)
def test_other_architectures_fall_back_to_generate_and_say_so(kind, tmp_path, caplog):
    reason, settings = UNDRIVABLE[kind]
    model = make_tiny(tmp_path, kind, **settings)
    stage = LLM(model.folder, kv_cache_memory_bytes="1MiB")
    (notice,) = [record.getMessage() for record in caplog.records if record.name == "omni_run"]
    assert "runs through transformers' generate" in notice
    assert reason in notice
    assert "kv_cache_memory_bytes has no effect" in notice

    # The first is paused part of the way, gives way to the second, and is then resumed.
    driver, first = Driver(stage), ask(PROMPTS[1])
    results = [driver.add(first), driver.add(ask(PROMPTS[3]))]
    driver.step(3)
    first.paused = True
    driver.finish(results[1])
    first.paused = False
    driver.finish()
    assert results[1].tokens == model.generate(PROMPTS[3], 12)
    if kind != "bert":  # Its cache is not what a second reading gives.
        assert results[0].tokens == model.generate(PROMPTS[1], 12)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("mistral"), "mistral", **WINDOWED)


def test_a_window_that_spans_the_context_needs_no_fallback(windowed, caplog):
    results = run(LLM(windowed.folder, max_model_len=8), ask("Hi"), ask("Yo"))
    assert [result.tokens for result in results] == [windowed.generate(p, 6) for p in ("Hi", "Yo")]
    assert "generate" not in caplog.text


def test_the_fallback_streams_and_can_be_aborted(windowed):
    def is_generating():
        return any(thread.name == "generate" for thread in threading.enumerate())

    stage = LLM(windowed.folder)
    driver = Driver(stage)
    endless = ask(PROMPTS[1], max_tokens=None, logit_bias={64: 100})
    result, waiting = driver.add(endless), driver.add(ask(PROMPTS[3]))
    driver.step(3)
    assert result.chunks == ["a", "a", "a"]
    assert is_generating()
    stage.abort(endless)
    assert not is_generating()
    driver.finish(waiting)
    assert result.chunks == ["a", "a", "a"]
    assert waiting.tokens == windowed.generate(PROMPTS[3], 12)


def test_the_fallback_honours_parameters_as_the_step_loop_does(tmp_path):
    model = make_tiny(tmp_path, "mistral", **{**SIZES, "sliding_window": 64})
    model.network.generation_config.repetition_penalty = 5.0  # It must apply once, not twice.
    model.network.save_pretrained(tmp_path)
    prompt = {"prompt": PROMPTS[1], "negative_prompt": PROMPTS[3]}
    params = {"temperature": 0.9, "top_k": 20, "seed": 0, "n": 2, "guidance_scale": 1.5}
    fallback, loop = (
        run_one(LLM(model.folder, max_model_len=n), prompt, output_hidden_states=True, **params)
        for n in (65, 64)
    )
    assert fallback.ended_at == 2 * loop.ended_at
    for ours, theirs in zip(fallback.meta["outputs"], loop.meta["outputs"], strict=True):
        assert (ours["text"], ours["token_ids"]) == (theirs["text"], theirs["token_ids"])
        torch.testing.assert_close(
            ours["hidden_states"], theirs["hidden_states"], atol=1e-3, rtol=0
        )


def test_split_stages_fall_back_too(windowed):
    first = ask(PROMPTS[1])
    (value,) = run(Prefill(windowed.folder), first)[0].chunks
    (result,) = run(Decode(windowed.folder), Request(value, params=first.params))
    assert value["kv"] is None
    assert result.tokens == windowed.generate(PROMPTS[1], 12)
