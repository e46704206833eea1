"""In a session, a video continues from the last frames of the step before."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, InvalidRequest
from support import tiny_diffusion as tiny
from support.tiny_diffusion import WAN_CLIP, Watched, distance, output_of, run

pytestmark = pytest.mark.models

PIXELS = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def wan(folder):
    return Diffusion(folder)


def step(stage, session, prompt="fox", **params):
    output = output_of(stage, prompt, session=session, **WAN_CLIP | {"seed": 0} | params)
    return output.value.frames, output.meta.get("overlap_frames")


def with_image(image, **prompt):
    return {**prompt, "multi_modal_data": {"image": image}}


def test_each_segment_begins_with_the_end_of_the_one_before(wan):
    session = {}
    first, second, third = (step(wan, session, seed=seed) for seed in range(3))
    assert [overlap for _, overlap in (first, second, third)] == [0, 5, 5]
    assert distance(second[0][:5], first[0][-5:]) == distance(third[0][:5], second[0][-5:]) == 0
    alone, overlap = step(wan, None)
    assert (distance(alone, first[0]), overlap) == (0, None)


def test_the_denoiser_sees_the_overlap_with_the_noise_of_each_step(wan, monkeypatch):
    pipe, session, seen = wan.pipeline, {}, []
    before, _ = step(wan, session)
    decode = pipe.vae.decode
    monkeypatch.setattr(pipe.vae, "decode", lambda z, **k: seen.append(z) or decode(z, **k))
    with pipe.transformer.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["hidden_states"]), with_kwargs=True
    ):
        after, _ = step(wan, session, seed=1, guidance_scale=1)
    noise, halfway, decoded = (latents[:, :, :2] for latents in seen)

    pixels = pipe.video_processor.preprocess_video([Image.fromarray(f) for f in before[-5:]])
    encoded = pipe.vae.encode(pixels).latent_dist.mode()
    torch.testing.assert_close(decoded, encoded)
    mean, spread = (
        torch.tensor(pipe.vae.config[name]).view(-1, 1, 1, 1)
        for name in ("latents_mean", "latents_std")
    )
    sigma = pipe.scheduler.sigmas[1]
    torch.testing.assert_close(halfway, torch.lerp((encoded - mean) / spread, noise, sigma))
    assert distance(after[5:], step(wan, None, seed=1, guidance_scale=1)[0][5:]) > 4


def test_a_step_that_fails_or_is_cancelled_leaves_the_video_as_it_was(wan):
    session = {}
    first, _ = step(wan, session)
    for params, message in [
        ({"width": 32}, "width is 32, and the video so far has 16"),
        ({"num_frames": 5}, "num_frames must be more than the 5"),
        ({"num_outputs_per_prompt": 2}, "one video"),
        ({"extra_args": {"latents": torch.ones(3)}}, "latents must be a tensor shaped"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            step(wan, session, **params)
    assert run(wan, Watched("owl", 1, session, **WAN_CLIP)) == [None]
    second, _ = step(wan, session, height=None, width=None)  # The size carries over.
    assert distance(second[:5], first[-5:]) == 0


def test_the_overlap_is_as_long_as_asked_or_as_the_segment_before_allows(folder):
    stage, session = Diffusion(folder, overlap_frames=9), {}
    overlaps = [step(stage, session, num_frames=count)[1] for count in (1, 13, 13)]
    assert overlaps == [0, 1, 9]
    with pytest.raises(ConfigError, match="overlap_frames must be 1 more than a multiple of 4"):
        Diffusion(folder, overlap_frames=4)


def test_wans_image_to_video_is_given_the_overlaps_first_frame(tmp_path):
    stage, session = Diffusion(tiny.wan(tmp_path, kind=diffusers.WanImageToVideoPipeline)), {}
    first, _ = step(stage, session, with_image(PIXELS, prompt="fox"))
    encoded = []
    with stage.pipeline.vae.encoder.register_forward_pre_hook(lambda _, a: encoded.append(a[0])):
        second, overlap = step(stage, session)
    assert (overlap, distance(second[:5], first[-5:])) == (5, 0)
    condition = encoded[2][0, :, 0].permute(1, 2, 0)  # After the overlap's own two chunks.
    assert distance((condition + 1) / 2, first[-5]) < 0.01
    again, overlap = step(stage, session, with_image(PIXELS, prompt="fox"))  # A new shot.
    assert (overlap, distance(again, first)) == (0, 0)


def test_another_image_to_video_pipeline_starts_from_the_last_frame(tmp_path):
    folder = tiny.stable_video(tmp_path)
    stage, session, params = Diffusion(folder), {}, {"num_frames": 3, "extra_args": {}}
    first, _ = step(stage, session, with_image(PIXELS), **params)
    second, overlap = step(stage, session, "", **params)
    expected, _ = step(stage, None, with_image(first[-1]), **params)
    assert (overlap, distance(second[0], first[-1]), distance(second[1:], expected[1:])) == (
        1,
        0,
        0,
    )
    assert distance(second[1:], first[1:]) > 4
    with pytest.raises(ConfigError, match="overlap_frames must be 1"):
        Diffusion(folder, overlap_frames=5)


def test_a_pipeline_that_cannot_continue_says_so(tmp_path):
    folder = tiny.wan(tmp_path, kind=diffusers.WanVideoToVideoPipeline)
    stage, session = Diffusion(folder), {}
    extra_args = WAN_CLIP["extra_args"] | {"video": [Image.fromarray(PIXELS)]}
    assert step(stage, session, num_frames=None, extra_args=extra_args)[1] == 0
    with pytest.raises(InvalidRequest, match=r"cannot continue a video.*Reset the session"):
        step(stage, session, num_frames=None, extra_args=extra_args)
    with pytest.raises(ConfigError, match="cannot continue a video"):
        Diffusion(folder, overlap_frames=1)
