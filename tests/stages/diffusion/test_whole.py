"""Pipelines that run through their own call: video, image to image, and a user's own."""

import json
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_run_stages.diffusion.arguments import CallBuilder
from omni_run_stages.diffusion.results import videos_of
from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, InvalidRequest
from support import tiny_diffusion as tiny
from support.tiny_diffusion import Watched, distance, make, run

pytestmark = pytest.mark.models

CLIP = {"height": 16, "width": 32, "num_frames": 5, "num_inference_steps": 3}
PICTURE = {"height": 16, "width": 16, "num_inference_steps": 3}
SHORT = {"max_sequence_length": 8}

# A pipeline with no progress bar and no callback, which calls its denoiser twice a step.
OWN_PIPELINE = """
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput


class OwnPipeline(DiffusionPipeline):
    def __init__(self, unet, scheduler):
        self.register_modules(unet=unet, scheduler=scheduler)

    def __call__(self, num_inference_steps=4, generator=None, break_at=None):
        image = torch.randn(1, 3, 8, 8, generator=generator)
        self.scheduler.set_timesteps(num_inference_steps)
        for index, t in enumerate(self.scheduler.timesteps):
            if index == break_at:
                raise ValueError("broken")
            noise = (self.unet(image, t).sample + self.unet(-image, t).sample) / 2
            image = self.scheduler.step(noise, t, image, generator=generator).prev_sample
        return ImagePipelineOutput(self.numpy_to_pil(image.sigmoid().permute(0, 2, 3, 1).numpy()))
"""


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return Diffusion(tiny.wan(tmp_path_factory.mktemp("wan")))


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return Diffusion(tiny.flux(tmp_path_factory.mktemp("flux")))


@pytest.fixture(scope="module")
def img2img(tmp_path_factory):
    kind = diffusers.StableDiffusionImg2ImgPipeline
    return Diffusion(tiny.stable_diffusion(tmp_path_factory.mktemp("img2img"), kind, flags=False))


@pytest.fixture(scope="module")
def own_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    tiny.unconditional(folder)
    (folder / "own_pipeline.py").write_text(OWN_PIPELINE)
    index = json.loads((folder / "model_index.json").read_text())
    index["_class_name"] = ["own_pipeline", "OwnPipeline"]
    (folder / "model_index.json").write_text(json.dumps(index))
    return str(folder)


@pytest.fixture
def own(own_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path))
    return Diffusion(own_folder, trust_remote_code=True)


def library_of(stage):
    return tiny.reference(stage.pipeline.name_or_path)


def test_wan_equals_diffusers_only_for_its_own_seed_and_prompts(wan):
    library, asked = library_of(wan), {"prompt": "a red fox", "negative_prompt": "blurry"}
    video = make(wan, asked, seed=0, fps=12, **CLIP, extra_args=SHORT)
    assert (wan.output_type, video.fps) == ("video", 12)
    assert (video.frames.dtype, video.frames.shape) == (np.uint8, (5, 16, 32, 3))
    assert distance(video.frames, library(0, **asked, **CLIP, **SHORT)[0]) <= 0.51
    for seed, change in ((1, {}), (0, {"prompt": "the sea"}), (0, {"negative_prompt": ""})):
        assert distance(video.frames, library(seed, **asked | change, **CLIP, **SHORT)[0]) > 4


def test_several_videos_and_a_guidance_scale(wan):
    params = {**CLIP, "seed": 1, "guidance_scale": 2.0}
    videos = make(wan, "fox", **params, num_outputs_per_prompt=2, extra_args=SHORT)
    expected = library_of(wan)(prompt="fox", **params, num_videos_per_prompt=2, **SHORT)
    assert distance([video.frames for video in videos], expected) <= 0.51


def test_a_cancelled_video_stops_at_once_and_leaves_no_trace(wan):
    params = {**CLIP, "seed": 0, "extra_args": SHORT}
    before, passes = make(wan, "fox", **params), []
    stopped, after = Watched("sea", 1, **params), Watched("fox", **params)
    with wan.pipeline.transformer.register_forward_hook(lambda *_: passes.append(1)):
        nothing, output = run(wan, stopped, after)
    assert (nothing, len(passes)) == (None, 2 + 6)
    assert distance(output.value.frames, before.frames) == 0
    assert after.reports == [(0, 3), (1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"height": 20}, "height must be a multiple of 8"),
        ({"height": 24}, "WanPipeline refused it: .*divisible by 16"),
        ({"num_frames": 7}, "num_frames must be .* such as 5 or 9"),
        ({"true_cfg_scale": 2.0}, "cannot use true_cfg_scale"),
        ({"extra_args": {"output_type": "latent"}}, r"cannot use extra_args\.output_type"),
    ],
)
def test_bad_video_request_is_refused_by_name(wan, params, message):
    with pytest.raises(InvalidRequest, match=message):
        make(wan, "fox", **CLIP | params)


def test_a_size_that_the_pipeline_rounds_fails_the_request(tmp_path):
    stage = Diffusion(tiny.wan(tmp_path))
    stage.pipeline.vae_scale_factor_spatial = 16  # As in Wan 2.2, whose own check lets 48 pass.
    with pytest.raises(InvalidRequest, match="when asked for 48"):
        make(stage, "fox", **CLIP | {"height": 48}, extra_args=SHORT)


def test_true_cfg_scale_guides_with_or_without_a_negative_prompt(flux):
    library, params = library_of(flux), {**PICTURE, "seed": 0, "true_cfg_scale": 6.0}
    assert flux.output_type == "image"
    for given, negative in (({"negative_prompt": "blurry"}, "blurry"), ({}, "")):
        image = make(flux, {"prompt": "fox", **given}, **params, extra_args=SHORT)
        expected = library(prompt="fox", negative_prompt=negative, **params, **SHORT)[0]
        assert distance(image, expected) == 0
        assert distance(image, make(flux, "fox", **PICTURE, seed=0, extra_args=SHORT)) > 4


def test_qwen_image_is_guided_by_its_own_default(tmp_path):
    folder = tiny.qwen_image(tmp_path)
    stage, library, params = Diffusion(folder), tiny.reference(folder), {**PICTURE, "seed": 0}
    guided, unguided = (library(prompt="fox", negative_prompt=n, **params)[0] for n in ("", None))
    assert distance(make(stage, "fox", **params), guided) == 0 < distance(guided, unguided)
    assert distance(make(stage, "fox", **params, true_cfg_scale=1), unguided) == 0


def test_guidance_that_flux_would_ignore_is_refused(flux):
    with pytest.raises(InvalidRequest, match="no effect while true_cfg_scale is 1"):
        make(flux, {"prompt": "fox", "negative_prompt": "blurry"}, **PICTURE)
    with pytest.raises(InvalidRequest, match="not trained to take guidance_scale"):
        make(flux, "fox", **PICTURE, guidance_scale=3.5)


def test_an_input_image_comes_from_the_prompt_in_any_form_or_from_a_stage(img2img, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    image, path = Image.fromarray(pixels), tmp_path / "in.png"
    image.save(path)
    params = {"seed": 0, "num_inference_steps": 4, "extra_args": {"strength": 0.5}}
    library = library_of(img2img)
    expected = library(0, prompt="fox", image=image, num_inference_steps=4, strength=0.5)[0]

    forms = (image.convert("RGBA"), [image], pixels, str(path), path.read_bytes())
    requests = [
        Watched({"prompt": "fox", "multi_modal_data": {"image": form}}, **params) for form in forms
    ]
    requests.append(Watched("fox", **params))
    requests[-1].input = image
    for output in run(img2img, *requests):
        assert distance(output.value, expected) == 0
        assert output.meta["nsfw_content_detected"] == [False]


def test_a_mask_is_read_as_a_viewer_shows_it(img2img, tmp_path):
    diffusers.StableDiffusionInpaintPipeline(**img2img.pipeline.components).save_pretrained(
        tmp_path
    )
    stage, mask = Diffusion(str(tmp_path)), np.zeros((16, 16), np.uint8)
    mask[:8] = 200
    mask[8:] = 50
    stored = Image.fromarray(np.rot90(mask).astype(np.uint16) * 257)
    stored.getexif()[274] = 6
    prompt = {"prompt": "fox", "multi_modal_data": {"image": Image.new("RGB", (16, 16), "red")}}
    plain, turned, other = (
        make(stage, prompt, seed=0, num_inference_steps=2, extra_args={"mask_image": each})
        for each in (Image.fromarray(mask), stored, Image.fromarray(mask.T))
    )
    assert distance(plain, turned) == 0 < distance(plain, other)


def test_a_pipeline_says_whether_it_takes_an_image(img2img, flux):
    assert (img2img.input_media, flux.input_media) == (None, ())


@pytest.mark.parametrize(
    ("image", "message"),
    [(None, "StableDiffusionImg2ImgPipeline"), (b"words", "image"), ("gone.png", "gone.png")],
)
def test_a_missing_or_unreadable_image_is_refused(img2img, image, message):
    with pytest.raises(InvalidRequest, match=message):
        make(img2img, {"prompt": "fox", "multi_modal_data": {"image": image}})


def test_a_pipeline_with_no_callback_reports_progress_and_stops(tmp_path):
    kind, scheduler = diffusers.PNDMPipeline, diffusers.PNDMScheduler
    stage = Diffusion(tiny.unconditional(tmp_path, kind, scheduler))
    stopped, whole = (Watched("", at, num_inference_steps=4) for at in (1, None))
    nothing, output = run(stage, stopped, whole)
    assert (nothing, stopped.reports) == (
        None,
        [(0, 13), (1, 13)],
    )  # PNDM adds nine warm-up passes.
    assert (output.value.size, whole.reports[-1]) == ((8, 8), (13, 13))


def test_a_pipeline_with_no_progress_bar_either_reports_progress_and_stops(own):
    stopped, whole = Watched("", 2), Watched()
    assert run(own, stopped, whole)[0] is None
    assert stopped.reports == [(0, 4), (1, 4), (2, 4)]
    assert whole.reports == [(done, 4) for done in range(5)]


def test_an_error_after_the_first_step_is_not_blamed_on_the_request(own):
    broken, output = run(own, Watched(extra_args={"break_at": 1}), Watched())
    assert type(broken) is ValueError
    assert output.value.size == (8, 8)


def test_a_models_own_code_runs_only_when_trusted(own_folder):
    with pytest.raises(ConfigError, match="trust_remote_code"):
        Diffusion(own_folder)
    with pytest.raises(ConfigError, match="true or false"):
        Diffusion(own_folder, trust_remote_code="false")


def test_an_audio_pipeline_is_refused():
    with pytest.raises(ConfigError, match="makes audio"):
        CallBuilder(diffusers.DanceDiffusionPipeline(None, None))


def test_a_videos_sound_is_kept():
    pipe = SimpleNamespace(vocoder=SimpleNamespace(config=SimpleNamespace(output_sampling_rate=24)))
    sound = torch.tensor([[[0.0, 0.5, 2.0], [0.0, -0.5, -1.0]]])
    (video,) = videos_of(pipe, {"frames": np.ones((1, 2, 4, 4, 3)), "audio": sound}, 8)
    assert video.audio.sample_rate == 24
    assert video.audio.samples.tolist() == [[0, 0], [0.5, -0.5], [1, -1]]
