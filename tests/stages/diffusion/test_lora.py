"""LoRA on the diffusion stage, against diffusers' and peft's own use of the same files."""

from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, InvalidRequest, LoRARequest
from orchestrator.testing import run_stage
from support import tiny_diffusion as tiny
from support.tiny_diffusion import Watched, distance, finish, lora_config, make, run

pytestmark = pytest.mark.models

ROUNDING = 1  # Levels of 255.
DIFFERENT = 8
QUICK = {"seed": 0, "num_inference_steps": 2}
FILE = "pytorch_lora_weights.safetensors"
QUERY = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="module")
def ink(folder, tmp_path_factory):
    configs = {"unet": lora_config("to_q", "to_v"), "text_encoder": lora_config("v_proj")}
    return LoRARequest("ink", 1, tiny.lora(folder, tmp_path_factory.mktemp("ink"), 1, **configs))


@pytest.fixture(scope="module")
def oil(folder, tmp_path_factory):
    config = lora_config("to_v", "conv1", "time_emb_proj", r=3)
    return LoRARequest("oil", 2, tiny.lora(folder, tmp_path_factory.mktemp("oil"), 2, unet=config))


@pytest.fixture(scope="module")
def library(folder, ink, oil):
    """diffusers' own image, with the adapters given as keywords at their scales."""
    call = tiny.reference(folder)
    for adapter in (ink, oil):
        call.pipe.load_lora_weights(adapter.lora_path, adapter_name=adapter.lora_name)

    def image(prompt="fox", ink=0.0, oil=0.0):
        call.pipe.set_adapters(["ink", "oil"], [ink, oil])
        return call(prompt=prompt, **QUICK)[0]

    return image


@pytest.fixture(scope="module")
def shared(folder):
    stage = Diffusion(folder)
    return stage, make(stage, "fox", **QUICK)


@pytest.fixture
def stage(shared):
    """Whatever a test has done, removing its adapters must restore the base image exactly."""
    stage, base = shared
    yield stage
    for each in stage.list_loras():
        stage.remove_lora(each)
    assert (stage.list_loras(), distance(make(stage, "fox", **QUICK), base)) == ([], 0)


def test_each_request_in_a_batch_has_its_own_adapter_and_scale(stage, library, ink, oil):
    stage.add_lora(ink)
    cases = [
        ({"lora_request": "ink"}, {"ink": 1}),
        ({}, {}),
        ({"lora_request": oil, "lora_scale": 0.5}, {"oil": 0.5}),  # Loaded on first use.
        ({"lora_request": 1, "lora_scale": -0.7}, {"ink": -0.7}),
    ]
    rows = []
    with stage.pipeline.unet.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        results = run_stage(stage, ["fox"] * 4, params=[QUICK | own for own, _ in cases])
    assert (rows, stage.list_loras()) == ([8, 8], [1, 2])
    for result, (own, scales) in zip(results, cases, strict=True):
        assert distance(result.value, library(**scales)) <= ROUNDING
        assert distance(result.value, make(stage, "fox", **QUICK, **own)) <= ROUNDING
        assert all(r is result or distance(r.value, result.value) > DIFFERENT for r in results)


def test_a_weighted_stack_with_trigger_words_is_for_requests_that_name_no_adapter(
    stage, library, ink, oil
):
    stage.add_lora(replace(ink, trigger_words="ink"))
    stage.add_lora(replace(oil, trigger_words="oil", trigger_position="after"))
    stage.set_lora_stack([("ink", 0.6), ("oil", 1.5)])
    stacked, own = run(stage, Watched("fox", **QUICK), Watched("fox", lora_request="oil", **QUICK))
    assert distance(stacked.value, library("ink fox oil", ink=0.6, oil=1.5)) <= ROUNDING
    assert distance(stacked.value, library("fox", ink=0.6, oil=1.5)) > DIFFERENT
    assert distance(own.value, library("fox oil", oil=1)) <= ROUNDING
    stage.set_lora_stack([])
    assert distance(make(stage, "fox", **QUICK), library()) <= ROUNDING


def test_a_request_under_way_keeps_an_adapter_that_is_removed(stage, library, oil):
    stage.add_lora(oil)
    stage.add(request := Watched("fox", lora_request="oil", **QUICK))
    stage.step()
    stage.remove_lora(2)
    assert distance(finish(stage, request)[0].value, library(oil=1)) <= ROUNDING
    with pytest.raises(InvalidRequest, match="no adapter 'oil'"):
        make(stage, "fox", lora_request="oil")


@pytest.mark.parametrize("keyword", ["lora_scale", "static_lora_scale"])
def test_an_adapter_applies_from_the_start(folder, library, ink, keyword):
    stage = Diffusion(folder, lora_path=f"{ink.lora_path}/{FILE}", **{keyword: 0.5})
    assert distance(make(stage, "fox", **QUICK), library(ink=0.5)) <= ROUNDING


def test_adapters_outlast_sleep_and_may_come_during_it(stage, library, ink, oil):
    stage.add_lora(ink)
    stage.sleep(2)
    stage.add_lora(oil)
    stage.set_lora_stack([("ink", 1), ("oil", 1)])
    stage.wake_up(["weights", "kv_cache"])
    assert distance(make(stage, "fox", **QUICK), library(ink=1, oil=1)) <= ROUNDING


def by_peft(pipe, path):
    config = lora_config("to_q", "to_v", use_rslora=True, alpha_pattern={"to_v": 1})
    peft.get_peft_model(pipe.unet, config).save_pretrained(path)


def by_peft_in_subfolders(pipe, path):
    for name, target in (("unet", "to_v"), ("text_encoder", "v_proj")):
        peft.get_peft_model(pipe.components[name], lora_config(target)).save_pretrained(path / name)


def by_the_unet(pipe, path):
    pipe.unet.add_adapter(lora_config("to_v"))
    pipe.unet.save_lora_adapter(path)


def by_kohya(pipe, path):
    state = {}
    sizes = {f"unet.{QUERY}": (8, 8), "te.text_model.encoder.layers.0.mlp.fc2": (32, 16)}
    for layer, (inputs, outputs) in sizes.items():
        name = f"lora_{layer.replace('.', '_')}"
        state[f"{name}.lora_down.weight"] = torch.randn(2, inputs)
        state[f"{name}.lora_up.weight"] = torch.randn(outputs, 2)
        state[f"{name}.alpha"] = torch.tensor(1.0)
    save_file(state, path / "style.safetensors")
    pipe.load_lora_weights(path, weight_name="style.safetensors")


@pytest.mark.parametrize("save", [by_peft, by_peft_in_subfolders, by_the_unet, by_kohya])
def test_each_file_format_gives_what_the_model_that_saved_it_gives(shared, stage, tmp_path, save):
    trained = tiny.reference(stage.pipeline.name_or_path)
    torch.manual_seed(0)
    save(trained.pipe, tmp_path)
    image = make(stage, "fox", lora_request=LoRARequest("new", 3, tmp_path), **QUICK)
    assert distance(image, trained(prompt="fox", **QUICK)[0]) <= ROUNDING
    assert distance(image, shared[1]) > DIFFERENT


def test_a_model_with_no_adapter_loader_of_its_own_takes_one_even_quantized(tmp_path):
    folder = tiny.unconditional(tmp_path / "model")
    trained, path = tiny.reference(folder), tmp_path / "lora.safetensors"
    peft.inject_adapter_in_model(lora_config("to_v", "conv1", lora_alpha=2), trained.pipe.unet)
    save_file(peft.get_peft_model_state_dict(trained.pipe.unet), path)
    expected = trained(**QUICK)[0]
    assert distance(make(Diffusion(folder, lora_path=path), **QUICK), expected) <= ROUNDING
    int8 = Diffusion(folder, lora_path=path, quantization_config="int8")
    near, base = make(int8, **QUICK), make(int8, lora_scale=0, **QUICK)
    assert distance(near, expected) < distance(base, expected) / 4


DOWN, UP = (f"unet.{QUERY}.lora_{half}.weight" for half in "AB")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({DOWN: torch.ones(2, 9)}, "size mismatch"),
        ({UP: torch.full((8, 2), torch.nan)}, "NaN"),
        ({UP: None}, "to_q|matrices"),
        ({"unet.gone.lora_A.weight": torch.ones(2, 8)}, "1 of the .* matrices"),
        ({f"unet.{QUERY}.lora_magnitude_vector": torch.ones(8)}, "DoRA"),
        (b"not tensors", "cannot load"),
        (None, "must be a .safetensors file"),
    ],
    ids=["shape", "nan", "half", "layer", "dora", "damaged", "empty"],
)
def test_a_bad_adapter_changes_nothing(stage, ink, tmp_path, change, message):
    if isinstance(change, dict):
        state = load_file(Path(ink.lora_path, FILE)) | change
        save_file({k: v for k, v in state.items() if v is not None}, tmp_path / FILE)
    elif change:
        (tmp_path / FILE).write_bytes(change)
    with pytest.raises(InvalidRequest, match=f"'bad' can't be used.*({message})"):
        stage.add_lora(LoRARequest("bad", 9, tmp_path))
    assert stage.list_loras() == []


def test_another_models_adapter_stops_the_start(ink, tmp_path):
    with pytest.raises(ConfigError, match="trained on another model"):
        Diffusion(tiny.wan(tmp_path), lora_path=ink.lora_path)


@pytest.mark.parametrize(
    ("build", "parts"),
    [(tiny.flux, ("transformer", "text_encoder")), (tiny.sdxl, ("unet", "text_encoder_2"))],
)
def test_other_families_take_adapters_as_in_diffusers(tmp_path, build, parts):
    folder, params = build(tmp_path / "model"), {"height": 16, "width": 16, **QUICK}
    configs = dict(zip(parts, map(lora_config, ("to_v", "v_proj")), strict=True))
    library, path = tiny.reference(folder), tiny.lora(folder, tmp_path / "lora", **configs)
    base = library(prompt="fox", **params)[0]
    library.pipe.load_lora_weights(path)
    image = make(Diffusion(folder, lora_path=path), "fox", **params)
    assert distance(image, library(prompt="fox", **params)[0]) <= ROUNDING < distance(image, base)


def test_both_of_wans_experts_take_adapters_as_in_diffusers(tmp_path):
    folder = tiny.wan(tmp_path / "model", experts=2)
    path = Path(
        tiny.lora(folder, tmp_path, transformer=lora_config("to_v", "proj_out", lora_alpha=2)), FILE
    )
    state = load_file(path)
    second = {key.replace("transformer", "transformer_2"): t.clone() for key, t in state.items()}
    save_file(state | second, both := tmp_path / "both.safetensors")
    stage, library = Diffusion(folder), tiny.reference(folder)
    params = {**tiny.WAN_CLIP, "seed": 0, "num_frames": 1, "num_inference_steps": 4}
    arguments = {k: v for k, v in params.items() if k != "extra_args"} | params["extra_args"]
    clips = [make(stage, "fox", **params).frames]
    for number, file in enumerate((path, both)):
        library.pipe.load_lora_weights(state, load_into_transformer_2=file == both)
        adapter = LoRARequest(file.name, number, file)
        clips.append(make(stage, "fox", lora_request=adapter, **params).frames)
        assert distance(clips[-1], library(prompt="fox", **arguments)[0]) <= ROUNDING
        assert distance(clips[-1], clips[-2]) > 2 * ROUNDING
    with pytest.raises(InvalidRequest, match="Set lora_scale"):
        make(stage, "fox", extra_args={"attention_kwargs": {"scale": 0.5}})
