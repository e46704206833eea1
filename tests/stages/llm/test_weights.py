"""The llm stage's weights through sleep and updates, on a tiny random model."""

import copy
import shutil

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file

from omni_run_stages.llm.split import Decode, Prefill
from omni_run_stages.llm.stage import LLM
from omni_run_stages.weights import Weights
from orchestrator import ConfigError, InvalidRequest
from support.llm import SIZES, Driver, Tiny, ask, counting_passes, handed, make_tiny, run, run_one

pytestmark = pytest.mark.models

PROMPT = "Once upon a time"
AWAKE = ["weights", "kv_cache"]
LAYER = "model.layers.0.mlp.down_proj.weight"
TIED = {**SIZES, "tie_word_embeddings": True}


def retrained(tiny, folder):
    network = copy.deepcopy(tiny.network)
    for weight in network.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.2)
    network.save_pretrained(folder)
    tiny.tokenizer.save_pretrained(folder)
    newer = Tiny(str(folder), network, tiny.tokenizer)
    assert newer.generate(PROMPT, 12) != tiny.generate(PROMPT, 12)
    return newer


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("old"), **TIED)


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return retrained(old, tmp_path_factory.mktemp("new"))


@pytest.fixture
def llm(old):
    return LLM(old.folder)


def answer(stage):
    result = run_one(stage, PROMPT)
    return result.tokens, result.meta["weights_version"]


def scores(stage):
    return run_one(stage, PROMPT, logprobs=3).meta["logprobs"]


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize(
    ("kind", "settings", "arguments"),
    [
        ("llama", TIED, {}),
        ("llama", TIED, {"quantization_config": "int8"}),
        ("llama", SIZES, {"dtype": "bfloat16"}),
        ("mistral", {**SIZES, "sliding_window": 8}, {}),
    ],
    ids=["plain", "int8", "bfloat16", "fallback"],
)
def test_a_model_wakes_as_it_was(tmp_path, kind, settings, arguments, level):
    stage = LLM(make_tiny(tmp_path, kind, **settings).folder, **arguments)
    network = stage._model.network
    before, forms = scores(stage), [(type(p), p.dtype) for p in network.parameters()]
    stage.sleep(1)
    stage.sleep(level)
    stage.wake_up(["kv_cache"])
    assert {each.is_meta for each in network.parameters()} == {level == 2}
    stage.wake_up(["weights"])
    assert [(type(p), p.dtype) for p in network.parameters()] == forms  # Tied ones count once.
    assert scores(stage) == before


def test_split_stages_wake_as_they_were(old):
    prefill, decode = Prefill(old.folder), Decode(old.folder)
    for stage in (prefill, decode):
        stage.sleep(2)
        stage.wake_up(AWAKE)
    assert run(decode, handed(prefill, PROMPT))[0].tokens == old.generate(PROMPT, 12)


@pytest.mark.parametrize("form", ["mapping", "pairs", "arrays", "file", "folder"])
def test_new_weights_in_any_form(llm, old, new, form, tmp_path):
    state = new.network.state_dict()
    save_file(dict(new.network.named_parameters()), tmp_path / "new.safetensors")
    weights = {
        "mapping": state,
        "pairs": list(new.network.named_parameters()),
        "arrays": {name: tensor.double().numpy() for name, tensor in state.items()},
        "file": tmp_path / "new.safetensors",
        "folder": new.folder,
    }[form]
    assert answer(llm) == (old.generate(PROMPT, 12), 0)
    assert llm.update_weights(weights) == 1
    assert answer(llm) == (new.generate(PROMPT, 12), 1)


@pytest.mark.parametrize("level", [None, 1, 2])
def test_an_update_may_be_partial_is_copied_and_may_come_while_asleep(llm, new, level):
    state = copy.deepcopy(new.network.state_dict())
    if level:
        llm.sleep(level)
    assert llm.update_weights({LAYER: state[LAYER]}, version=7) == 7
    assert llm.update_weights({name: state[name] for name in state if name != LAYER}) == 8
    for tensor in state.values():
        tensor.zero_()
    llm.wake_up(AWAKE)
    assert answer(llm) == (new.generate(PROMPT, 12), 8)


def test_level_1_keeps_an_update_and_level_2_does_not(llm, old, new):
    llm.update_weights(new.network.state_dict())
    for level, model, version in ((1, new, 1), (2, old, 0)):
        llm.sleep(level)
        llm.wake_up(AWAKE)
        assert answer(llm) == (model.generate(PROMPT, 12), version)
    assert llm.update_weights(new.folder) == 2, "1 has named other weights"
    llm.set_weights_version(7)
    assert answer(llm)[1] == 7 and llm.update_weights(new.folder) == 8


def test_gpt_2s_layers_are_quantized_too_and_stay_so_through_sleep_and_updates(tmp_path):
    tiny = make_tiny(tmp_path, "gpt2", n_embd=32, n_layer=2, n_head=4)
    stage = LLM(tiny.folder, quantization_config="int8")

    def scores(stage):
        found = run_one(stage, PROMPT, logprobs=258, max_tokens=1).meta["logprobs"][0]
        return torch.tensor([found[token] for token in range(258)])

    small = scores(stage)
    assert 1e-4 < (small - scores(LLM(tiny.folder))).abs().mean() < 0.1
    stage.sleep(2)
    stage.wake_up(AWAKE)
    stage.update_weights(tiny.network.state_dict())
    assert stage._model.network.transformer.h[0].mlp.c_fc.weight.qdata.dtype == torch.int8
    assert torch.equal(scores(stage), small)


def test_weights_wake_whole_while_another_inline_stage_is_loading():
    layer, saved = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    weights = Weights(layer, ".", lambda folder: saved)
    weights.sleep(2)
    with init_empty_weights():  # As diffusers does, for every thread at once.
        weights.wake()
    assert not layer.weight.is_meta and torch.equal(layer.weight, saved.weight)


def test_a_failed_wake_leaves_it_asleep_and_loses_no_update(old, new, tmp_path):
    folder = shutil.copytree(old.folder, tmp_path / "model")
    stage = LLM(str(folder))
    stage.sleep(2)
    stage.update_weights(new.folder)
    folder.rename(tmp_path / "away")
    with pytest.raises((ConfigError, InvalidRequest), match="model"):
        stage.wake_up(AWAKE)
    assert all(each.is_meta for each in stage._model.network.parameters())
    (tmp_path / "away").rename(folder)
    stage.wake_up(AWAKE)
    assert answer(stage) == (new.generate(PROMPT, 12), 1)


def test_an_int8_model_quantizes_its_new_weights(old, new):
    stage, fresh = (LLM(each.folder, quantization_config="int8") for each in (old, new))
    stage.update_weights(new.network.state_dict())
    assert scores(stage) == scores(fresh) != scores(LLM(new.folder))


def test_a_bad_update_changes_nothing(llm, old, new, tmp_path):
    state = new.network.state_dict()
    last = "model.norm.weight"
    (tmp_path / "notes").write_text("no tensors")
    wider = make_tiny(tmp_path / "wider", **{**TIED, "hidden_size": 64})
    for weights, message in [
        (state | {"model.norn.weight": state[last]}, f"The nearest is '{last}'"),
        (state | {last: torch.ones(3)}, r"must have the shape \(32,\), not \(3,\)"),
        (state | {last: state[last].long()}, "can't take torch.int64"),
        (state | {last: state[last] / 0}, "NaN or infinity"),
        (state | {last: state[last].to("meta")}, "holds its values"),
        (state | {last: [1.0] * 32}, "must be a tensor, not list"),
        (state | {"lm_head.weight": -state["lm_head.weight"]}, "are one tensor in this model"),
        ({}, "No weights"),
        (state[last], "must be names with tensors"),
        ([last], "one entry is"),
        (tmp_path / "absent", "no safetensors file or model folder"),
        (tmp_path / "notes", "is not a safetensors file"),
        (wider.folder, "must have the shape"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            llm.update_weights(weights)
    with pytest.raises(InvalidRequest, match="version must be a whole number"):
        llm.update_weights(state, version="two")
    assert answer(llm) == (old.generate(PROMPT, 12), 0)


@pytest.mark.parametrize("window", [None, 8], ids=["step loop", "fallback"])
def test_a_request_that_spans_an_update_says_which_version_wrote_what(tmp_path, window):
    old = make_tiny(tmp_path / "old", "mistral", **SIZES, sliding_window=window)
    new = retrained(old, tmp_path / "new")
    driver = Driver(LLM(old.folder))
    result = driver.add(ask(PROMPT))
    driver.step(5)
    driver.stage.update_weights(new.folder, version=3)
    driver.finish()
    start = old.generate(PROMPT, 5)
    assert result.tokens == start + new.generate(old.tokenizer.encode(PROMPT) + start, 7)
    assert result.meta["weights_versions"] == [0] * 5 + [3] * 7
    assert result.meta["weights_version"] == 3


def test_decode_uses_no_cache_that_older_weights_made(old, new):
    prefill, decode = Prefill(old.folder), Decode(old.folder)
    driver = Driver(decode)
    on_its_way = handed(prefill, PROMPT)
    arrived = driver.add(handed(prefill, PROMPT))
    for stage in (prefill, decode):
        stage.update_weights(new.folder)
    late = driver.add(on_its_way)
    driver.finish()
    assert arrived.tokens == late.tokens == new.generate(PROMPT, 12)

    current = handed(prefill, PROMPT)
    with counting_passes() as passes:
        assert run(decode, current)[0].tokens == late.tokens
    assert set(passes) == {1}


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_sleep_empties_a_gpu(old, level):
    before = torch.cuda.memory_allocated()
    stage = LLM(old.folder, dtype="float32")
    loaded = torch.cuda.memory_allocated()
    stage.sleep(level)
    weights = sum(each.nbytes for each in old.network.parameters())
    assert loaded - torch.cuda.memory_allocated() >= weights and loaded > before
    stage.wake_up(AWAKE)
    assert answer(stage) == (old.generate(PROMPT, 12), 0)
