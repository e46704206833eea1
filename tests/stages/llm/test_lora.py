"""The llm stage's adapters against peft's own results, on tiny random models."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from omni_run_stages.llm.prompts import expand_negative
from omni_run_stages.llm.split import Decode, Prefill
from omni_run_stages.llm.stage import LLM
from orchestrator import ConfigError, InvalidRequest, LoRARequest, Omni
from support.llm import (
    SIZES,
    TEMPLATE,
    VOCAB,
    Driver,
    ask,
    counting_passes,
    generate,
    handed,
    make_adapter,
    make_tiny,
    run,
    run_one,
)

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

PROMPT = "Once upon a time"
WEIGHTS = "adapter_model.safetensors"


def by_peft(tiny, *mix, prompt=PROMPT):
    """Greedy tokens under these `(adapter, scale)`."""
    model = PeftModel.from_pretrained(copy.deepcopy(tiny.network), mix[0][0].lora_path)
    for adapter, _ in mix:
        model.load_adapter(adapter.lora_path, adapter.lora_name)
    names, scales = [adapter.lora_name for adapter, _ in mix], [scale for _, scale in mix]
    if scales != [1]:
        model.add_weighted_adapter(names, scales, "mix", combination_type="cat")
        model.set_adapter("mix")
    tokens = generate(model.get_base_model(), tiny.tokenizer.encode(prompt), 12)
    assert tokens != tiny.generate(prompt, 12)
    return tokens


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("llama"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def red(tiny, tmp_path_factory):
    return make_adapter(tiny, tmp_path_factory.mktemp("adapters") / "red", 1)


@pytest.fixture(scope="module")
def blue(tiny, tmp_path_factory):
    layers = ["embed_tokens", "q_proj", "v_proj", "lm_head"]
    return make_adapter(
        tiny, tmp_path_factory.mktemp("adapters") / "blue", 2, target_modules=layers
    )


@pytest.fixture
def llm(tiny, red, blue):
    stage = LLM(tiny.folder, chat_template=False, max_num_batched_tokens=24)
    assert stage.add_lora(red) and stage.add_lora(blue)
    return stage


def tokens(stage, **params):
    return run_one(stage, PROMPT, **params).tokens


def scores(stage, **params):
    return run_one(stage, PROMPT, logprobs=3, **params).meta["logprobs"]


def test_each_request_of_a_batch_has_its_own_adapter_and_scale(llm, tiny, red, blue):
    cases = [
        ({"lora_request": red}, by_peft(tiny, (red, 1))),
        ({}, tiny.generate(PROMPT, 12)),
        ({"lora_request": "blue"}, by_peft(tiny, (blue, 1))),
        ({"lora_request": 1, "lora_scale": 0.5}, by_peft(tiny, (red, 0.5))),
        ({"lora_request": "red", "lora_scale": 0}, tiny.generate(PROMPT, 12)),
        ({"lora_request": "red"}, by_peft(tiny, (red, 1))),
    ]
    with counting_passes() as passes:
        results = run(llm, *(ask(PROMPT, **params) for params, _ in cases))
    assert [result.tokens for result in results] == [expected for _, expected in cases]
    assert len(cases) in passes


@pytest.mark.parametrize(
    ("kind", "settings", "adapter"),
    [
        ("llama", SIZES, {"use_rslora": True}),
        ("llama", SIZES, {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 20}}),
        ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4}, {"fan_in_fan_out": True}),
        ("opt", {**SIZES, "ffn_dim": 64, "word_embed_proj_dim": 32}, {}),  # It flattens its rows.
        ("gemma", {**SIZES, "head_dim": 8}, {"target_modules": ["embed_tokens", "o_proj"]}),
        ("mistral", {**SIZES, "sliding_window": 8}, {}),  # These two run through `generate`.
        ("t5", {"d_model": 32, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": 257}, {}),
    ],
)
def test_other_models_and_settings_equal_peft(tmp_path, kind, settings, adapter):
    tiny = make_tiny(tmp_path / "model", kind, **settings)
    mine = make_adapter(tiny, tmp_path / "mine", **adapter)
    adapted, plain = run(LLM(tiny.folder), ask(PROMPT, lora_request=mine), ask(PROMPT))
    assert (adapted.tokens, plain.tokens) == (by_peft(tiny, (mine, 1)), tiny.generate(PROMPT, 12))


def test_the_stack_is_for_requests_that_name_no_adapter(llm, tiny, red, blue, tmp_path):
    green = make_adapter(tiny, tmp_path / "green", 3, r=2, target_modules=["q_proj", "up_proj"])
    llm.add_lora(green)
    llm.set_lora_stack([("red", 0.5), ("green", 1.5)])
    assert tokens(llm) == by_peft(tiny, (red, 0.5), (green, 1.5))
    assert tokens(llm, lora_scale=2) == by_peft(tiny, (red, 1), (green, 3))
    assert tokens(llm, lora_request="blue") == by_peft(tiny, (blue, 1))
    llm.remove_lora(1)
    assert tokens(llm) == by_peft(tiny, (green, 1.5))
    llm.set_lora_stack([])
    assert tokens(llm) == tiny.generate(PROMPT, 12)


def test_removal_restores_the_model_and_spares_a_running_request(llm, tiny, red):
    driver = Driver(llm)
    running = driver.add(ask(PROMPT, lora_request="red"))
    driver.step(4)
    assert llm.list_loras() == [1, 2]
    for number in (1, 2, 99):
        llm.remove_lora(number)
    driver.finish()
    assert (running.tokens, llm.list_loras()) == (by_peft(tiny, (red, 1)), [])
    assert scores(llm) == scores(LLM(tiny.folder, chat_template=False))


def test_an_adapter_that_was_not_added_is_loaded_on_first_use_and_few_are_kept(llm, tiny, red):
    for number in range(10, 40):
        own = LoRARequest(f"own{number}", number, red.lora_path)
        result = run_one(llm, PROMPT, lora_request=own, max_tokens=1)
    assert result.tokens == by_peft(tiny, (red, 1))[:1]
    assert llm.list_loras() == [1, 2, *range(24, 40)]


@pytest.mark.parametrize("name", ["lora_scale", "static_lora_scale"])
def test_an_adapter_from_the_start_applies_while_there_is_no_stack(tiny, red, blue, name):
    stage = LLM(tiny.folder, chat_template=False, lora_path=red.lora_path, **{name: 0.5})
    assert (tokens(stage), stage.list_loras()) == (by_peft(tiny, (red, 0.5)), [0])
    stage.add_lora(blue)
    stage.set_lora_stack([("blue", 1)])
    assert tokens(stage) == by_peft(tiny, (blue, 1))
    stage.set_lora_stack([])
    assert tokens(stage) == by_peft(tiny, (red, 0.5))
    stage.remove_lora(0)
    assert tokens(stage) == tiny.generate(PROMPT, 12)


def test_bad_start_arguments_are_refused(tiny, red):
    for arguments, message in [
        ({"lora_scale": 2}, "needs a lora_path"),
        ({"lora_path": 5}, "lora_path must be"),
        ({"lora_path": tiny.folder}, "adapter_config.json"),
        ({"lora_path": red.lora_path, "lora_scale": "big"}, "must be a number"),
        ({"lora_path": red.lora_path, "lora_scale": 1, "static_lora_scale": 2}, "Give one"),
    ]:
        with pytest.raises(ConfigError, match=message):
            LLM(tiny.folder, **arguments)


def test_trigger_words_go_round_the_users_last_text(tiny, red, blue):
    def read(prompt, **params):
        return tiny.tokenizer.decode(run_one(stage, prompt, **params).meta["prompt_token_ids"])

    stage = LLM(tiny.folder)
    stage.add_lora(replace(red, trigger_words="RED"))
    stage.add_lora(replace(blue, trigger_words="BLUE", trigger_position="after"))
    assert read("Hi") == read("Hi", lora_request=1, lora_scale=0) == "[user]Hi[assistant]"
    assert read("Hi", lora_request=red) == "[user]RED Hi[assistant]"
    stage.set_lora_stack([("blue", 1), ("red", 1)])
    chat = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "So?"}
    assert read(chat) == "[user]Hi[user]RED So? BLUE[assistant]"
    assert read({"prompt_token_ids": [64]}) == "a"
    with pytest.raises(InvalidRequest, match="empty"):
        read("")


def test_a_bad_adapter_changes_nothing(llm, tiny, red, tmp_path):
    def damaged(name, change=None, **settings):
        folder = shutil.copytree(red.lora_path, tmp_path / name)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        if change:
            save_file(change(load_file(f"{red.lora_path}/{WEIGHTS}")), folder / WEIGHTS)
        return folder

    key = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"
    (damaged("cut") / WEIGHTS).write_bytes(b"half a download")
    ia3 = IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    get_peft_model(copy.deepcopy(tiny.network), ia3).save_pretrained(tmp_path / "ia3")
    deeper = make_tiny(tmp_path / "deep", **{**SIZES, "num_hidden_layers": 3})
    before = scores(llm), scores(llm, lora_request="red")
    for path, message in [
        (tmp_path / "absent", "is not a folder"),
        (tiny.folder, "must be a folder with adapter_config.json"),
        (tmp_path / "cut", "peft can't read"),
        (tmp_path / "ia3", "not a LoRA adapter"),
        (make_adapter(deeper, tmp_path / "deeper").lora_path, "has no layer model.layers.2"),
        (make_adapter(tiny, tmp_path / "dora", use_dora=True).lora_path, "sets use_dora"),
        (damaged("pissa", init_lora_weights="pissa"), "alters the base model"),
        (damaged("shape", lambda state: state | {key: torch.ones(5, 4)}), "this model needs"),
        (damaged("nan", lambda state: state | {key: state[key] / 0}), "NaN or infinity"),
        (damaged("half", lambda state: {key: state[key]}), "only one of lora_A and lora_B"),
        (damaged("more", lambda state: state | {"bias": torch.ones(1)}), "It holds bias"),
    ]:
        bad = LoRARequest("bad", 9, path)
        with pytest.raises(InvalidRequest, match=f"Adapter 'bad' can't be used.*{message}"):
            llm.add_lora(bad)
        with pytest.raises(InvalidRequest, match=message):
            llm.add(ask(PROMPT, lora_request=bad))
    assert llm.list_loras() == [1, 2]
    assert (scores(llm), scores(llm, lora_request="red")) == before


def test_wrong_names_and_scales_are_refused(llm, tiny, red, blue):
    for params, message in [
        ({"lora_request": "green"}, "no adapter 'green'.*Added: 'red', 'blue'"),
        ({"lora_request": replace(blue, lora_int_id=1)}, "'red' has been added with the id 1"),
        ({"lora_scale": 0.5}, "no adapter to scale"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            llm.add(ask(PROMPT, **params))
    assert llm.add_lora(red)
    with pytest.raises(InvalidRequest, match=r"remove_lora\(1\) first"):
        llm.add_lora(replace(red, lora_path=blue.lora_path))
    llm.set_lora_stack([("blue", 1)])
    for entry in [("green", 1), ("red", 2), ("blue", float("nan")), "blue"]:
        with pytest.raises(InvalidRequest, match=r"'green'|twice|a number|list of"):
            llm.set_lora_stack([("red", 1), entry])
    assert tokens(llm) == by_peft(tiny, (blue, 1))


def test_adapters_last_through_sleep_and_updates_and_may_come_while_asleep(tiny, red, blue):
    stage = LLM(tiny.folder, chat_template=False)
    stage.add_lora(red)
    stage.set_lora_stack([("red", 0.5)])
    stage.sleep(2)
    stage.add_lora(blue)
    stage.wake_up(["weights", "kv_cache"])
    stage.update_weights(tiny.network.state_dict())
    assert tokens(stage) == by_peft(tiny, (red, 0.5))
    assert tokens(stage, lora_request="blue") == by_peft(tiny, (blue, 1))


def test_an_int8_model_takes_adapters(llm, tiny, red):
    def first_scores(stage, **params):
        (found,) = run_one(stage, PROMPT, logprobs=VOCAB, max_tokens=1, **params).meta["logprobs"]
        return torch.tensor([found[token] for token in range(VOCAB)])

    small = LLM(tiny.folder, chat_template=False, quantization_config="int8")
    adapted = first_scores(small, lora_request=red)
    assert 0 < (adapted - first_scores(llm, lora_request=red)).abs().mean() < 0.2
    assert (adapted - first_scores(small)).abs().mean() > 1


def test_split_stages_take_adapters_as_one_does(llm, tiny, red):
    prefill, decode = Prefill(tiny.folder, chat_template=False), Decode(tiny.folder)
    params = {"lora_request": replace(red, trigger_words="RED"), "guidance_scale": 2}
    prompt = {"prompt": PROMPT, "negative_prompt": "A dark night"}
    request = handed(prefill, prompt, **params)
    (companion,) = expand_negative(prompt, None)
    request.companions = {"negative": handed(prefill, companion.prompt, **params).input}
    with counting_passes() as passes:
        (split,) = run(decode, request)
    assert set(passes) == {2}
    assert split.tokens == run_one(llm, prompt, **params).tokens

    request = handed(prefill, PROMPT)
    request.params.lora_request = red
    with pytest.raises(InvalidRequest, match="lora_request differs between the prefill and decode"):
        decode.add(request)

    request = handed(prefill, PROMPT)  # The stack changes while it is on its way.
    decode.add_lora(red)
    decode.set_lora_stack([("red", 1)])
    assert run(decode, request)[0].tokens == by_peft(tiny, (red, 1))


def test_a_split_pipeline_takes_adapters_from_the_start_and_by_request(tiny, red, blue):
    def guided(**params):
        (out,) = omni.generate(prompt, {**greedy, **params}, use_tqdm=False)
        return out.meta["token_ids"]

    greedy = {"temperature": 0, "max_tokens": 12, "guidance_scale": 2}
    prompt = {"prompt": PROMPT, "negative_prompt": "A dark night"}
    start = {"lora_path": red.lora_path, "static_lora_scale": 0.5}
    worded = replace(blue, trigger_words="BLUE")
    whole = LLM(tiny.folder, **start)
    expected = [run_one(whole, prompt, **greedy, lora_request=x).tokens for x in (None, worded)]
    overrides = [f"prefill.engine_args.model={tiny.folder}"]
    with Omni("guided", overrides=overrides, worker_backend="inline", **start) as omni:
        unpatched = PreTrainedModel.tie_weights
        for _ in range(3):
            omni.sleep(level=2)
            omni.add_lora(worded)
            omni.wake_up()
            # Two loads at once, on the stages' threads, would leave transformers' patches on.
            assert PreTrainedModel.tie_weights is unpatched
        assert [guided(), guided(lora_request="blue")] == expected
    assert expected[0] != expected[1]
