"""The diffusion stages in real workers, through `Omni` and `omni-run`."""

import json
import subprocess
import sys
from pathlib import Path

import av
import pytest
import tiny_diffusion as tiny
from PIL import Image
from tiny_diffusion import distance

from orchestrator import Omni
from orchestrator import OmniDiffusionSamplingParams as Params

pytestmark = pytest.mark.models

CLIP = {"height": 16, "width": 32, "num_frames": 5, "extra_args": {"max_sequence_length": 8}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("sd"), flags=False)


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return tiny.wan(tmp_path_factory.mktemp("wan"))


def one_thread(*stages):
    """The rounding of a sum depends on how many threads share it."""
    return [f"{stage}.runtime.threads=1" for stage in stages]


@pytest.fixture(scope="module")
def one_stage(folder):
    with Omni(folder, overrides=one_thread(0)) as omni:
        yield omni


@pytest.fixture(scope="module")
def three_stages(folder):
    options = {"stage_configs_path": "stable_diffusion", "overrides": one_thread(0, 1, 2)}
    with Omni(folder, **options) as omni:
        yield omni


@pytest.fixture(params=["one_stage", "three_stages"])
def either(request):
    return request.getfixturevalue(request.param)


def omni_run(*arguments, output):
    command = [Path(sys.executable).with_name("omni-run"), *arguments, "-o", output]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (line,) = (output / "results.jsonl").read_text().splitlines()
    return json.loads(line)["outputs"]


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ("a red fox", {}),
        ({"prompt": "a red fox", "negative_prompt": "blurry"}, {"num_outputs_per_prompt": 2}),
        ("a red fox", {"guidance_scale": 1.0, "height": 24, "extra_args": {"eta": 1.0}}),
    ],
)
def test_three_stages_equal_one_bit_for_bit(one_stage, three_stages, prompt, params):
    params = Params(seed=0, num_inference_steps=4, **params)
    (whole,), (split,) = (omni.generate(prompt, params) for omni in (one_stage, three_stages))
    assert (whole.final_output_type, split.final_output_type) == ("image", "image")
    assert len(split.images) == params.num_outputs_per_prompt
    assert distance(split.images, whole.images) == 0
    assert split.meta["nsfw_content_detected"] == whole.meta["nsfw_content_detected"]
    assert split.meta["seed"] == 0


def test_an_impossible_size_fails_alone_and_the_rest_equal_diffusers(either, folder):
    prompts = [
        {
            "prompt": text,
            "negative_prompt": negative,
            "sampling_params": {"seed": seed, "num_inference_steps": 3 + seed, "height": height},
        }
        for seed, (text, negative, height) in enumerate(
            [("fox", "dog", 16), ("sea", "", 17), ("owl", "cat", 16)]
        )
    ]
    fox, sea, owl = either.generate(prompts)
    assert sea.error.code == "invalid_request"
    assert "height must be a multiple" in sea.error.message
    library = tiny.reference(folder)
    expected = library(0, prompt="fox", negative_prompt="dog", num_inference_steps=3)
    expected += library(2, prompt="owl", negative_prompt="cat", num_inference_steps=5)
    assert distance([fox.value, owl.value], expected) <= 1


def progress_of(outputs):
    return [out.meta["progress"] for out in outputs if not out.finished]


def abort_at_first_step(omni, params):
    outputs = []
    for out in omni.stream("fox", params):
        outputs.append(out)
        if not out.finished and out.meta["progress"]["done"]:
            omni.abort(out.request_id)
    return outputs


def test_a_stream_shows_progress_and_can_be_aborted(either):
    outputs = abort_at_first_step(either, Params(num_inference_steps=999))
    assert outputs[-1].error.code == "aborted"
    assert all(each["done"] < each["total"] == 999 for each in progress_of(outputs))

    outputs = list(either.stream("fox", Params(num_inference_steps=3)))
    assert progress_of(outputs)[-1] == {"done": 3, "total": 3}
    assert outputs[-1].value.size == (16, 16)


def test_a_cached_video_model_can_be_aborted_in_the_middle_of_its_own_loop(wan):
    with Omni(wan, cache_backend="tea_cache", cache_config='{"rel_l1_thresh": 0.1}') as omni:
        # Many minutes of steps: the next request is answered only if the worker left this one.
        outputs = abort_at_first_step(omni, Params(num_inference_steps=10**5, **CLIP))
        assert outputs[-1].error.code == "aborted"
        (out,) = omni.generate("fox", Params(num_inference_steps=2, **CLIP))
    assert (out.final_output_type, out.value.frames.shape) == ("video", (5, 16, 32, 3))


def test_command_saves_a_png_from_the_bundled_image_pipeline(tmp_path):
    setting = "painter.default_sampling_params={seed: 0, num_inference_steps: 2}"
    (saved,) = omni_run("image", "-p", "anything", "--set", setting, output=tmp_path / "out")
    expected = tiny.reference("google/ddpm-cifar10-32")(0, num_inference_steps=2)[0]
    with Image.open(tmp_path / "out" / saved["path"]) as image:
        assert (saved["type"], image.format) == ("image", "PNG")
        assert distance(image, expected) <= 1


def test_command_saves_an_mp4_from_a_video_model(wan, tmp_path):
    params = json.dumps({**CLIP, "num_inference_steps": 2, "fps": 10})
    setting = f"0.default_sampling_params={params}"
    (saved,) = omni_run(wan, "-p", "fox", "--set", setting, output=tmp_path / "out")
    assert (saved["type"], Path(saved["path"]).suffix) == ("video", ".mp4")
    with av.open(tmp_path / "out" / saved["path"]) as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(16, 32)] * 5
        assert video.streams.video[0].average_rate == 10


def test_illustrate_paints_what_the_language_model_wrote(folder):
    params = {"writer": {"max_tokens": 8}, "painter": {"seed": 0, "num_inference_steps": 3}}
    with Omni(folder, stage_configs_path="illustrate") as omni:
        text, image = omni.generate({"prompt": "a fox", "negative_prompt": "blurry"}, params)
    library = tiny.reference(folder)
    painted, plain = (
        library(0, prompt=prompt, negative_prompt="blurry", num_inference_steps=3)[0]
        for prompt in (text.value, "a fox")
    )
    assert distance(image.value, painted) <= 1 < distance(image.value, plain)
