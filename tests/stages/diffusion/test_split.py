"""Stable Diffusion's three stages, called directly."""

import shutil

import pytest
import torch

from omni_run_stages.diffusion.split import Denoiser, TextEncoder, VaeDecoder, negative_prompt
from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, InvalidRequest, LoRARequest, Request
from support import tiny_diffusion as tiny
from support.tiny_diffusion import Watched, distance, lora_config, make, run

pytestmark = pytest.mark.models

QUICK = {"seed": 0, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("sd"), flags=True)


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (TextEncoder, {"text_encoder"}),
        (Denoiser, {"unet"}),
        (VaeDecoder, {"vae", "safety_checker"}),
    ],
)
def test_each_stage_loads_with_the_others_weights_gone(folder, tmp_path, kind, own):
    copy = shutil.copytree(folder, tmp_path / "model")
    for weights in copy.glob("*/*.safetensors"):
        if weights.parent.name not in own:
            weights.unlink()
    parts = kind(str(copy)).pipeline.components
    assert {name for name, part in parts.items() if isinstance(part, torch.nn.Module)} == own


def test_the_safety_checker_runs_in_the_last_stage(folder):
    output = VaeDecoder(folder).process(Request(torch.ones(1, 4, 8, 8)))
    assert output.meta["nsfw_content_detected"] == [True]
    assert output.value.getbbox() is None


def test_without_the_companion_only_an_unguided_request_runs(folder):
    denoiser = Denoiser(folder)
    guided, unguided = (Watched("fox", guidance_scale=g, num_inference_steps=1) for g in (2, 1))
    guided.input = unguided.input = TextEncoder(folder).process(Watched("fox")).value
    with pytest.raises(InvalidRequest, match=r"prompt_expand_func: \S+split:negative_prompt"):
        denoiser.add(guided)
    assert run(denoiser, unguided)[0].value.shape == (1, 4, 8, 8)


def test_a_stage_fed_by_the_wrong_source_says_what_it_reads(folder):
    with pytest.raises(InvalidRequest, match="reads sd_text_encoder's output"):
        Denoiser(folder).add(Watched("fox"))
    with pytest.raises(InvalidRequest, match="reads sd_denoiser's output"):
        VaeDecoder(folder).process(Request(torch.ones(1, 16, 16)))


def test_another_kind_of_pipeline_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"is a DDPMPipeline.*Use the diffusion stage"):
        TextEncoder(tiny.unconditional(tmp_path))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("plain"), flags=False)


def paint(encoder, denoiser, decoder, for_denoiser=None):
    """One prompt through the three stages, as a pipeline passes it."""
    text = encoder.process(Watched("fox", **QUICK))
    (companion,) = negative_prompt({}, None)
    request = Watched("fox", **text.params | (for_denoiser or {}))
    request.input, request.meta = text.value, text.meta
    request.companions = {companion.role: encoder.process(Watched(companion.prompt)).value}
    (latents,) = run(denoiser, request)
    return decoder.process(Request(latents.value, meta=latents.meta))


def test_an_adapter_that_acts_on_the_text_must_reach_the_text_encoder(plain, tmp_path):
    quiet = tiny.lora(plain, tmp_path / "quiet", unet=lora_config("to_v"))
    texty = tiny.lora(plain, tmp_path / "texty", text_encoder=lora_config("v_proj"))
    stages = TextEncoder(plain), Denoiser(plain), VaeDecoder(plain)
    own = {"lora_request": LoRARequest("quiet", 1, quiet)}
    assert distance(paint(*stages, own).value, make(Diffusion(plain), "fox", **QUICK, **own)) == 0
    for adapter in (LoRARequest("texty", 2, texty), LoRARequest("quiet", 1, quiet, "ink")):
        with pytest.raises(InvalidRequest, match="Give that stage the same lora_request"):
            paint(*stages, {"lora_request": adapter})

    start = {"lora_path": texty, "lora_scale": 0.5}
    denoiser = Denoiser(plain, **start)
    with pytest.raises(InvalidRequest, match="Give that stage the same"):
        paint(stages[0], denoiser, stages[2])
    image = paint(TextEncoder(plain, **start), denoiser, stages[2]).value
    assert distance(image, make(Diffusion(plain, **start), "fox", **QUICK)) == 0


def test_all_three_refuse_a_bad_weight_whichever_holds_it(plain):
    stages = TextEncoder(plain), Denoiser(plain), VaeDecoder(plain)
    good = {
        "text_encoder.final_layer_norm.bias": torch.ones(16),
        "conv_out.bias": torch.ones(4),
        "vae.decoder.conv_out.bias": torch.ones(3),
        "safety_checker.special_care_embeds_weights": torch.full((3,), 3.0),
    }
    before = paint(*stages)
    for stage in stages:
        for name, tensor in good.items():
            for bad, message in ((tensor[:2], "shape"), (tensor * torch.nan, "NaN")):
                with pytest.raises(InvalidRequest, match=message):
                    stage.update_weights(good | {name: bad})
    after = paint(*stages)
    assert (distance(after.value, before.value), after.meta["weights_version"]) == (0, 0)
    stages[1].update_weights(good, 4)
    assert paint(*stages).meta["weights_versions"] == [0, 4]
