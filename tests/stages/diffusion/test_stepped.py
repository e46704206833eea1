"""The families whose requests share a batch: DDPM, DDIM and Stable Diffusion."""

import diffusers
import pytest
import torch
from PIL import Image

from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, InvalidRequest
from support import tiny_diffusion as tiny
from support.tiny_diffusion import Watched, distance, finish, make, run

pytestmark = pytest.mark.models

ROUNDING = 1  # Levels of 255.
DIFFERENT = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="module")
def stage(folder):
    return Diffusion(folder)


@pytest.fixture(scope="module")
def library(folder):
    return tiny.reference(folder)


@pytest.fixture(scope="module")
def ddpm(tmp_path_factory):
    return tiny.unconditional(tmp_path_factory.mktemp("ddpm"))


@pytest.fixture
def batch_rows(stage):
    """The timesteps of each of the UNet's passes."""
    seen = []
    hook = stage.pipeline.unet.register_forward_pre_hook(
        lambda _, args: seen.append(args[1].tolist())
    )
    yield seen
    hook.remove()


def test_cifar_equals_diffusers_alone_and_joining_late():
    stage = Diffusion("google/ddpm-cifar10-32")
    library = tiny.reference(stage.pipeline.name_or_path)
    expected = [library(seed, num_inference_steps=3)[0] for seed in (0, 1)]
    assert distance(*expected) > DIFFERENT
    assert distance(make(stage, seed=0, num_inference_steps=3), expected[0]) <= ROUNDING

    early, late = (Watched(seed=seed, num_inference_steps=3) for seed in (1, 0))
    stage.add(early)
    stage.step()
    stage.add(late)
    for output, image in zip(finish(stage, late, early), expected, strict=True):
        assert distance(output.value, image) <= ROUNDING


def test_ddim_equals_diffusers_with_eta_and_several_outputs(tmp_path):
    folder = tiny.unconditional(tmp_path, diffusers.DDIMPipeline)
    library = tiny.reference(folder)
    images = make(
        Diffusion(folder),
        seed=0,
        num_inference_steps=4,
        num_outputs_per_prompt=2,
        extra_args={"eta": 0.7},
    )
    expected = library(0, num_inference_steps=4, batch_size=2, eta=0.7)
    assert distance(images, expected) <= ROUNDING
    assert distance(images, library(0, num_inference_steps=4, batch_size=2)) > DIFFERENT


def test_unconditional_model_refuses_what_it_cannot_use_and_says_it_reads_no_text(ddpm, caplog):
    stage = Diffusion(ddpm)
    for name, value in {"height": 16, "guidance_scale": 2, "num_frames": 5, "fps": 8}.items():
        with pytest.raises(InvalidRequest, match=f"DDPMPipeline cannot use {name}"):
            make(stage, **{name: value})
    with pytest.raises(InvalidRequest, match="cannot use negative_prompt"):
        make(stage, {"prompt": "", "negative_prompt": "dog"})
    for _ in range(2):
        assert make(stage, "a cat", height=8, width=8, num_inference_steps=1).size == (8, 8)
    assert caplog.text.count("reads no text") == 1


def test_stable_diffusion_equals_diffusers_only_for_its_own_seed_and_prompts(stage, library):
    asked = {"prompt": "a red fox", "negative_prompt": "blurry"}
    image = make(stage, asked, seed=0, num_inference_steps=4)
    assert distance(image, library(0, **asked, num_inference_steps=4)[0]) <= ROUNDING
    for seed, change in ((1, {}), (0, {"prompt": "the sea"}), (0, {"negative_prompt": ""})):
        other = library(seed, **asked | change, num_inference_steps=4)[0]
        assert distance(image, other) > DIFFERENT


@pytest.mark.parametrize(
    ("params", "extra_args"),
    [
        ({"guidance_scale": 1.0}, {}),
        ({"guidance_scale": 20.0}, {}),
        ({"height": 24, "width": 8}, {}),
        ({}, {"eta": 1.0}),
        ({}, {"guidance_rescale": 1.0}),
        ({}, {"latents": torch.linspace(-2, 2, 256).view(1, 4, 8, 8)}),
    ],
    ids=lambda given: "-".join(given),
)
def test_each_parameter_acts_as_in_diffusers(stage, library, params, extra_args):
    common = {"seed": 3, "num_inference_steps": 3}
    image = make(stage, "fox", **common, **params, extra_args=extra_args)
    assert distance(image, library(prompt="fox", **common, **params, **extra_args)[0]) <= ROUNDING
    plain = make(stage, "fox", **common)
    assert image.size != plain.size or distance(image, plain) > 2 * ROUNDING


def test_one_side_given_leaves_the_other_to_the_model(stage):
    assert make(stage, "fox", width=24, num_inference_steps=1).size == (24, 16)


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.PNDMScheduler,
        diffusers.EulerAncestralDiscreteScheduler,
        diffusers.DPMSolverMultistepScheduler,
        diffusers.HeunDiscreteScheduler,
    ],
)
def test_schedulers_with_a_memory_or_noise_of_their_own_stay_apart(tmp_path, scheduler):
    folder = tiny.stable_diffusion(tmp_path, scheduler=scheduler)
    stage, library = Diffusion(folder), tiny.reference(folder)
    first = Watched("fox", seed=0, num_inference_steps=5)
    second = Watched("sea", seed=1, num_inference_steps=4)
    stage.add(first)
    stage.step()
    stage.add(second)
    one, other = finish(stage, first, second)
    assert distance(one.value, library(0, prompt="fox", num_inference_steps=5)[0]) <= ROUNDING
    assert distance(other.value, library(1, prompt="sea", num_inference_steps=4)[0]) <= ROUNDING


def test_distilled_model_with_a_schedule_of_the_users_own(tmp_path):
    folder = tiny.stable_diffusion(tmp_path, scheduler=diffusers.LCMScheduler, time_cond_proj_dim=8)
    stage, schedule = Diffusion(folder), {"timesteps": [999, 499, 19]}
    image = make(stage, "fox", seed=0, guidance_scale=4.0, extra_args=schedule)
    expected = tiny.reference(folder)(0, prompt="fox", guidance_scale=4.0, **schedule)[0]
    assert distance(image, expected) <= ROUNDING
    with pytest.raises(InvalidRequest, match="cannot use negative_prompt"):
        make(stage, {"prompt": "fox", "negative_prompt": "dog"})
    with pytest.raises(InvalidRequest, match=r"LCMScheduler cannot use extra_args\.eta"):
        make(stage, "fox", extra_args={"eta": 0.5})


@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_requests_at_different_steps_share_a_pass_and_keep_their_results(
    stage, library, batch_rows, order
):
    cases = [
        ("fox", 1, {"seed": 0, "num_inference_steps": 6}),
        ("sea", 2, {"seed": 1, "num_inference_steps": 5, "guidance_scale": 1.0}),
        ("owl", 1, {"seed": 2, "num_inference_steps": 6, "height": 24, "width": 24}),
        ("elk", 2, {"seed": 0, "num_inference_steps": 7, "guidance_scale": 3.0}),
    ][::order]
    requests = [Watched(text, num_outputs_per_prompt=n, **params) for text, n, params in cases]
    for request in requests:
        stage.add(request)
        assert stage.step() == []
    for output, (text, n, params) in zip(finish(stage, *requests), cases, strict=True):
        expected = library(prompt=text, num_images_per_prompt=n, **params)
        assert distance(output.value, expected if n > 1 else expected[0]) <= ROUNDING
    assert any(len(rows) == 8 and len(set(rows)) == 3 for rows in batch_rows)


def test_an_unseeded_request_reports_the_seed_that_repeats_it(stage):
    one, other = run(stage, *(Watched("fox", num_inference_steps=2) for _ in range(2)))
    assert distance(one.value, other.value) > DIFFERENT
    again = make(stage, "fox", seed=one.meta["seed"], num_inference_steps=2)
    assert distance(again, one.value) <= ROUNDING


def test_a_cancelled_request_leaves_the_batch_and_the_other_reports_each_step(stage, batch_rows):
    stopped, kept = (Watched("fox", at, num_inference_steps=4) for at in (2, None))
    nothing, output = run(stage, stopped, kept)
    assert nothing is None
    assert isinstance(output.value, Image.Image)
    assert [len(rows) for rows in batch_rows] == [4, 4, 2, 2]
    assert kept.reports == [(done, 4) for done in range(5)]


def test_a_paused_request_waits(stage, batch_rows):
    request = Watched("fox", num_inference_steps=1)
    stage.add(request)
    request.paused = True
    assert (stage.step(), batch_rows) == ([], [])
    request.paused = False
    assert [event.kind for event in stage.step()] == ["done"]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("fox", {"height": 20}, "height must be a multiple of 8"),
        ("fox", {"width": 80000}, "width must be .* at most 8192"),
        ("fox", {"num_outputs_per_prompt": 10**12}, "more than this machine has"),
        ("fox", {"num_inference_steps": 1001}, "num_inference_steps must be at most 1000"),
        ("fox", {"true_cfg_scale": 2.0}, "cannot use true_cfg_scale"),
        ("fox", {"num_frames": 9}, "cannot use num_frames"),
        ("fox", {"fps": 8}, "cannot use fps"),
        ("fox", {"extra_args": {"etta": 1}}, r"extra_args\.etta. Its extra_args: eta"),
        ("fox", {"extra_args": {"eta": "much"}}, r"extra_args\.eta must be a number"),
        ("fox", {"extra_args": {"timesteps": [9]}}, r"scheduler cannot use extra_args\.timesteps"),
        ("fox", {"extra_args": {"latents": torch.ones(3)}}, r"latents must be a tensor shaped"),
        ({"prompt": "fox", "negative_prompt": "dog"}, {"guidance_scale": 1}, "has no effect"),
        ({"prompt": 7}, {}, "prompt must be text"),
        ({"prompt": "\ud83d"}, {}, "half of a character"),
        ({"messages": []}, {}, "needs a prompt"),
        (
            {"prompt": "fox", "multi_modal_data": {"image": Image.new("RGB", (16, 16))}},
            {},
            r"cannot use multi_modal_data\.image",
        ),
    ],
)
def test_bad_request_is_refused_by_name(stage, prompt, params, message):
    with pytest.raises(InvalidRequest, match=message):
        stage.add(Watched(prompt, **params))
    assert stage.step() == []


@pytest.mark.parametrize("flags", [True, False])
def test_safety_checker_runs(tmp_path, flags):
    stage = Diffusion(tiny.stable_diffusion(tmp_path, flags=flags))
    (output,) = run(stage, Watched("fox", num_inference_steps=1))
    assert output.meta["nsfw_content_detected"] == [flags]
    assert (output.value.getbbox() is None) == flags


@pytest.mark.parametrize("setting", [{"dtype": "bfloat16"}, {"quantization_config": "int8"}])
def test_lower_precision_changes_the_image_a_little(folder, stage, setting):
    params = {"seed": 0, "num_inference_steps": 2, "guidance_scale": 1.0}
    gap = distance(
        make(Diffusion(folder, **setting), "fox", **params), make(stage, "fox", **params)
    )
    assert 0 < gap < 30


def test_a_folder_that_is_no_pipeline_or_lacks_weights_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"no model_index\.json"):
        Diffusion(str(tmp_path))
    tiny.unconditional(tmp_path)
    (tmp_path / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(ConfigError, match="diffusers cannot load"):
        Diffusion(str(tmp_path))
