"""A prompt is read to its end, or refused. The tiny CLIP reads 14 letters at a time."""

import diffusers
import pytest
import torch
from PIL import Image

from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import InvalidRequest
from support import tiny_diffusion as tiny
from support.tiny_diffusion import Watched, distance, make, run

pytestmark = pytest.mark.models

QUICK = {"seed": 0, "num_inference_steps": 2}
START = "a red fox in the "


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    return Diffusion(tiny.stable_diffusion(tmp_path_factory.mktemp("sd")))


def test_the_pieces_end_between_words_and_are_joined(stepped):
    library = tiny.reference(stepped.pipeline.name_or_path)

    def embed(*pieces):
        rows = [library.pipe.encode_prompt(each, "cpu", 1, False)[0] for each in pieces]
        return torch.cat(rows, dim=1)

    (expected,) = library(
        0,
        prompt_embeds=embed(START, "snow"),
        negative_prompt_embeds=embed("blur", "blur"),
        num_inference_steps=2,
    )
    long = Watched({"prompt": f"{START}snow", "negative_prompt": "blur"}, **QUICK)
    together = run(stepped, long, Watched(START, **QUICK))
    assert distance(together[0].value, expected) <= 1
    assert distance(together[1].value, library(0, prompt=START, num_inference_steps=2)[0]) <= 1


@pytest.mark.parametrize("kind", ["xl", "image to image"])
def test_a_pipelines_own_loop_reads_the_end_of_either_prompt(tmp_path, kind):
    if kind == "xl":
        stage, rest = Diffusion(tiny.sdxl(tmp_path)), {}
    else:
        stage = Diffusion(tiny.stable_diffusion(tmp_path, diffusers.StableDiffusionImg2ImgPipeline))
        rest = {"multi_modal_data": {"image": Image.new("RGB", (16, 16), "red")}}
    for name in ("prompt", "negative_prompt"):
        prompts = ({"prompt": "a", name: f"{START}a {end}", **rest} for end in ("snow", "jungle"))
        assert distance(*(make(stage, each, **QUICK) for each in prompts)) > 1


def test_more_pieces_than_the_limit_are_refused(stepped):
    with pytest.raises(InvalidRequest, match="negative_prompt is longer than the 224 tokens"):
        make(stepped, {"prompt": "a", "negative_prompt": "ab" * 113}, **QUICK)


def test_another_model_refuses_only_what_its_longest_encoder_would_cut(tmp_path):
    flux, params = Diffusion(tiny.flux(tmp_path)), {"height": 16, "width": 16, **QUICK}
    assert make(flux, "a " * 510, **params).size == (16, 16)
    with pytest.raises(InvalidRequest, match=r"the 512 tokens .* extra_args\.max_sequence_length"):
        make(flux, "a " * 511, **params)
    assert make(flux, "a " * 511, extra_args={"max_sequence_length": 8}, **params).size == (16, 16)
