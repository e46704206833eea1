"""A session's conversation and KV cache in the llm stage, on a tiny random model."""

import json
import random
import re

import pytest

from omni_run_stages.llm.stage import LLM
from orchestrator import InvalidRequest, Omni, SamplingParams
from support.llm import (
    SIZES,
    TEMPLATE,
    TOKEN_BYTES,
    Driver,
    ask,
    counting_passes,
    kv_bytes,
    make_adapter,
    make_tiny,
    run,
    run_one,
)

pytestmark = pytest.mark.models

LETTERS = dict.fromkeys(range(64, 90), 100.0)  # As a bias: each token is one character.


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("llama"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def stateless(tiny):
    return LLM(tiny.folder)


@pytest.fixture
def llm(tiny):
    return LLM(tiny.folder)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


class Chat:
    """A session, whose answers must be those that `reference` gives to all of its messages."""

    def __init__(self, stage, reference=None):
        self.stage, self.reference = stage, reference or stage
        self.session, self.messages = {}, []

    def ask(self, text, **params):
        return ask(text, self.session, **{"logit_bias": LETTERS, **params})

    def check(self, text, result, **params):
        self.messages.append(user(text))
        params = {"logit_bias": LETTERS, **params}
        expected = run_one(self.reference, {"messages": self.messages}, **params)
        assert result.meta["prompt_token_ids"] == expected.meta["prompt_token_ids"]
        assert result.tokens == expected.tokens
        self.messages.append(assistant(result.text))

    def say(self, text, **params):
        (result,) = run(self.stage, self.ask(text, **params))
        self.check(text, result, **params)
        return result.meta


def read(tiny, result):
    return tiny.tokenizer.decode(result.meta["prompt_token_ids"])


def test_a_turn_computes_only_what_is_new(llm):
    chat = Chat(llm)
    last = chat.say("Hello")
    assert last["cached_tokens"] == 0
    for text in ("Who are you?", "Why?"):
        with counting_passes() as passes:
            (result,) = run(llm, chat.ask(text))
        chat.check(text, result)
        assert result.meta["cached_tokens"] == last["prompt_tokens"] + 11
        assert passes == [1 + len(f"[user]{text}[assistant]")] + [1] * 11
        last = result.meta
    assert kv_bytes(llm) > 0
    llm.close_session(chat.session)
    assert kv_bytes(llm) == 0


@pytest.mark.parametrize(
    "params",
    [
        {"logit_bias": None},  # Broken characters, which are not read back as they were written.
        {"n": 3, "temperature": 1, "seed": 0},
        {"guidance_scale": 2},
        {"stop": list("aeiou")},
        {"output_hidden_states": True},
    ],
    ids=lambda params: next(iter(params)),
)
def test_any_parameters_give_what_messages_do(llm, params):
    chat = Chat(llm)
    for text in ("Hello", "Who are you?", "Why?"):
        meta = chat.say(text, **params)
    if "hidden_states" in meta:
        assert len(meta["hidden_states"]) == meta["prompt_tokens"] + 11
    else:
        assert meta["cached_tokens"] > 0


def test_an_answer_without_text_still_joins_the_conversation(llm, tiny):
    chat = Chat(llm)
    (first,) = run(llm, chat.ask("Hi", detokenize=False))
    chat.messages += [user("Hi"), assistant(tiny.tokenizer.decode(first.tokens))]
    chat.say("So?")


def test_messages_replace_the_conversation_and_token_ids_leave_it(llm):
    chat = Chat(llm)
    chat.say("Hello")
    kept = chat.say("Who are you?")["cached_tokens"]
    del chat.messages[2:]
    (edited,) = run(llm, chat.ask({"messages": [*chat.messages, user("And then?")]}))
    chat.check("And then?", edited)
    assert edited.meta["cached_tokens"] == kept + 1 + len("[user]")
    for raw in ({"prompt_token_ids": [64, 65]}, {"prompt": "ab", "chat_template": False}):
        assert run(llm, chat.ask(raw))[0].meta["prompt_token_ids"] == [64, 65]
    chat.say("Why?")


def test_without_a_template_the_text_runs_on(tiny):
    stage, session = LLM(tiny.folder, chat_template=False), {}
    first = run_one(stage, "Once", session=session, logit_bias=LETTERS)
    second = run_one(stage, " and then", session=session)
    assert read(tiny, second) == f"Once{first.text} and then"
    assert second.tokens == tiny.generate(read(tiny, second), 12)


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_an_aborted_turn_stays_as_far_as_it_was_answered(tiny, steps):
    chat = Chat(LLM(tiny.folder, max_num_batched_tokens=16))
    chat.say("Hello")
    driver, request = Driver(chat.stage), chat.ask("Tell me a long story")
    cut = driver.add(request)
    driver.step(steps)
    chat.stage.abort(request)
    assert len(cut.text) == (4 if steps == 6 else 0)
    if cut.text:
        chat.messages += [user("Tell me a long story"), assistant(cut.text)]
    assert chat.say("No, stop")["cached_tokens"] > 30


def test_a_refused_or_failed_turn_is_not_kept(llm):
    chat = Chat(llm)
    chat.say("Hello")
    for bad in (chat.ask(""), chat.ask("x" * 2000), chat.ask("Hi", stop="")):
        with pytest.raises(InvalidRequest):
            llm.add(bad)
    (failed,) = run(llm, chat.ask("Hi", logit_bias=dict.fromkeys(range(258), float("-inf"))))
    assert failed.error is not None
    assert chat.say("Why?")["cached_tokens"] > 30


def test_sleep_updates_and_adapters_drop_the_cache_and_keep_the_conversation(llm, tiny, tmp_path):
    chat, name = Chat(llm), "model.layers.0.self_attn.k_proj.weight"
    chat.say("Hello")
    llm.sleep(1)
    assert kv_bytes(llm) == 0
    llm.wake_up(["weights", "kv_cache"])
    assert chat.say("Slept?")["cached_tokens"] == 0
    llm.update_weights({name: -tiny.network.state_dict()[name]})
    assert chat.say("Changed?")["cached_tokens"] == 0
    llm.add_lora(make_adapter(tiny, tmp_path / "red"))
    assert chat.say("Still plain?")["cached_tokens"] > 0
    assert chat.say("Red?", lora_request="red")["cached_tokens"] == 0
    assert chat.say("Red again?", lora_request="red")["cached_tokens"] > 0
    assert chat.say("Pale?", lora_request="red", lora_scale=0.5)["cached_tokens"] == 0
    llm.remove_lora(1)
    assert kv_bytes(llm) == 0


def test_the_longest_unused_cache_goes_before_a_request_waits(tiny, stateless):
    stage = LLM(tiny.folder, kv_cache_memory_bytes=130 * TOKEN_BYTES)
    older, newer = Chat(stage, stateless), Chat(stage, stateless)
    older.say("Hello")
    newer.say("Howdy")
    assert kv_bytes(stage) == 2 * 34 * TOKEN_BYTES
    assert run_one(stage, "x" * 50, ignore_eos=True).ended_at == 12
    assert newer.say("So?")["cached_tokens"] > 0
    assert older.say("So?")["cached_tokens"] == 0


@pytest.mark.parametrize("seed", range(2))
def test_sessions_that_crowd_the_budget_stay_within_it_and_apart(tiny, stateless, seed):
    stage = LLM(tiny.folder, kv_cache_memory_bytes=400 * TOKEN_BYTES, max_num_batched_tokens=32)
    chats = [Chat(stage, stateless) for _ in range(5)]
    chance, driver, turns, cached = random.Random(seed), Driver(stage), {}, []
    while len(cached) < 20:
        chat = chance.choice(chats)
        if chat not in turns and len(chat.messages) < 10 and chance.random() < 0.15:
            text = "x" * chance.randint(1, 8)
            params = {"max_tokens": chance.randint(1, 9), "guidance_scale": chance.choice([1, 2])}
            turns[chat] = text, driver.add(chat.ask(text, **params)), params
        driver.step()
        assert kv_bytes(stage) <= 400 * TOKEN_BYTES and driver.steps < 5000
        for chat in [chat for chat in turns if turns[chat][1].ended_at]:
            text, result, params = turns.pop(chat)
            chat.check(text, result, **params)
            cached.append(result.meta["cached_tokens"] > 0)
    assert len(chats) < cached.count(False) < len(cached)


@pytest.mark.parametrize(
    "limit", [{"max_model_len": 250}, {"kv_cache_memory_bytes": 250 * TOKEN_BYTES}]
)
def test_a_conversation_that_outgrows_its_room_forgets_its_oldest_turns(tiny, stateless, limit):
    chat = Chat(LLM(tiny.folder, **limit), stateless)
    chat.messages.append({"role": "system", "content": "Be brief."})
    (result,) = run(chat.stage, chat.ask({"messages": chat.messages, "prompt": "Hi"}))
    chat.check("Hi", result)
    forgotten = []
    for number in range(12):
        (result,) = run(chat.stage, chat.ask(f"Turn {number}"))
        forgotten.append(result.meta["forgotten_messages"])
        del chat.messages[1 : 1 + forgotten[-1]]
        chat.check(f"Turn {number}", result)
    assert forgotten == [0, 0, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0]


def test_the_fallback_keeps_the_conversation_and_no_cache(tmp_path):
    model = make_tiny(tmp_path, "mistral", chat_template=TEMPLATE, **SIZES, sliding_window=8)
    chat = Chat(LLM(model.folder))
    assert [chat.say(text)["cached_tokens"] for text in ("Hello", "Why?")] == [0, 0]


def test_a_prefill_and_decode_pair_keeps_the_conversation_as_llm_does(tiny, tmp_path):
    params = SamplingParams(temperature=0, max_tokens=6, logit_bias=LETTERS)
    model, rules = {"model": tiny.folder}, {"system_prompt": "Be brief."}
    pair = [
        {"stage_type": "llm_prefill", "engine_args": model | rules},
        {"stage_type": "llm_decode", "engine_args": model},
    ]
    turns = ["Hello", "Why?", {"messages": [{"role": "user", "content": "Hello"}]}, "So?"]
    found = []
    for stages in (pair, [{"stage_type": "llm", "engine_args": model | rules}]):
        (path := tmp_path / f"{len(stages)}.yaml").write_text(json.dumps({"stage_args": stages}))
        with Omni(path, worker_backend="inline") as omni, omni.session() as chat:
            outputs = [chat.generate(turn, params)[0] for turn in turns]
        found.append([(each.meta["prompt_token_ids"], each.value) for each in outputs])
        assert outputs[1].meta["cached_tokens"] > 0
    assert found[0] == found[1]


def test_each_round_of_a_loop_is_a_turn_of_a_session_and_a_new_chat_outside_one(tiny, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "answers = []\n"
        "def second(value, prompt):\n"
        "    answers.append(value)\n"
        "    return len(answers) % 2 == 0\n"
    )
    looping = {
        "stage_type": "llm",
        "engine_args": {"model": tiny.folder},
        "input_template": "{{ 'Not' if round else 'Say' }} {{ input }}",
        "repeat": {"until": "hooks.py:second", "max_rounds": 2},
    }
    (tmp_path / "p.yaml").write_text(json.dumps({"stage_args": [looping]}))
    params = SamplingParams(temperature=0, max_tokens=4, logit_bias=LETTERS)
    with Omni(tmp_path / "p.yaml", worker_backend="inline") as omni:
        [alone] = omni.stream("Hi", params)
        with omni.session() as session:
            [turn] = session.stream("Hi", params)
    draft = re.fullmatch(r"\[user]Not (.{4})\[assistant]", read(tiny, alone))[1]
    assert read(tiny, turn) == f"[user]Say Hi[assistant]{draft}[user]Not {draft}[assistant]"
    assert len(alone.value) == len(turn.value) == 4 and turn.meta["finish_reason"] == "length"


def test_an_interrupted_turn_is_remembered_through_a_pipeline(tiny):
    endless = SamplingParams(temperature=0, max_tokens=500, logit_bias=LETTERS)
    with Omni(tiny.folder, worker_backend="inline") as omni, omni.session() as session:
        stream = session.stream("Hello", endless)
        heard = next(stream).delta
        session.interrupt()
        list(stream)
        (out,) = session.generate("Stop", SamplingParams(max_tokens=1), use_tqdm=False)
    text = read(tiny, out)
    assert re.fullmatch(rf"\[user]Hello\[assistant]{heard}[a-z]*\[user]Stop\[assistant]", text)
    assert out.meta["cached_tokens"] == text.index("[user]Stop") - 1
