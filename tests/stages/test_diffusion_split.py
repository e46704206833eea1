"""Stable Diffusion's three stages, called directly."""

import shutil

import pytest
import tiny_diffusion as tiny
import torch
from tiny_diffusion import Watched, run

from omni_run_stages.diffusion.split import Denoiser, TextEncoder, VaeDecoder
from orchestrator import ConfigError, InvalidRequest, Request

pytestmark = pytest.mark.models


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
