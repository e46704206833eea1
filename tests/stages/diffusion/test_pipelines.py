"""The diffusion stages through `Omni` and `omni-run`.

A worker takes seconds to import diffusers, so only the denoisers of two pipelines have processes.
"""

import itertools
import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import av
import pytest
import torch
from PIL import Image

from orchestrator import LoRARequest, Omni, RpcError
from orchestrator import OmniDiffusionSamplingParams as Params
from orchestrator.cli.main import main
from support import tiny_diffusion as tiny
from support import workers
from support.tiny_diffusion import WAN_CLIP, distance, lora_config

pytestmark = [pytest.mark.models, pytest.mark.first]

CLIP = {"height": 16, "width": 32, "num_frames": 5, "extra_args": {"max_sequence_length": 8}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("sd"), flags=False)


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return tiny.wan(tmp_path_factory.mktemp("wan"))


@contextmanager
def on_one_thread(omni):
    """The rounding of a sum depends on how many threads share it."""
    threads = torch.get_num_threads()
    with omni:
        omni.collective_rpc(lambda _: torch.set_num_threads(1))
        yield omni
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def two_ranks(folder):
    with Omni(folder, parallel_config={"cfg_parallel_size": 2}) as omni:
        yield omni


@pytest.fixture(scope="module")
def one_stage(folder):
    with on_one_thread(Omni(folder, worker_backend="inline")) as omni:
        yield omni


@pytest.fixture(scope="module")
def video(wan):
    cache = {"cache_backend": "tea_cache", "cache_config": '{"rel_l1_thresh": 0.1}'}
    with Omni(wan, worker_backend="inline", **cache) as omni:
        yield omni


@pytest.fixture(scope="module")
def three_stages(folder):
    inline = [f"{stage}.runtime.process=false" for stage in ("text_encoder", "vae")]
    with on_one_thread(
        Omni(folder, stage_configs_path="stable_diffusion", overrides=inline)
    ) as omni:
        yield omni


@pytest.fixture(params=["one_stage", "two_ranks", "three_stages"])
def either(request):
    return request.getfixturevalue(request.param)


def omni_run(*arguments, output):
    assert main([*arguments, "--worker-backend", "inline", "-o", str(output)]) == 0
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


def test_a_cached_video_model_can_be_aborted_in_the_middle_of_its_own_loop(video):
    # Many minutes of steps: the next request is answered only if the worker left this one.
    outputs = abort_at_first_step(video, Params(num_inference_steps=10**5, **CLIP))
    assert outputs[-1].error.code == "aborted"
    (out,) = video.generate("fox", Params(num_inference_steps=2, **CLIP))
    assert (out.final_output_type, out.value.frames.shape) == ("video", (5, 16, 32, 3))


def test_a_sessions_video_continues_until_it_is_reset(video):
    with video.session() as session:
        first, second = (session.generate(text, Params(**WAN_CLIP))[0] for text in ("fox", "sea"))
        session.reset()
        (third,) = session.generate("owl", Params(**WAN_CLIP))
    assert [out.meta["overlap_frames"] for out in (first, second, third)] == [0, 5, 0]
    assert distance(second.value.frames[:5], first.value.frames[-5:]) == 0


def image_of(omni, **params):
    (out,) = omni.generate("fox", Params(seed=0, num_inference_steps=2, **params))
    return out


def test_adapters_reach_every_worker_or_none(either, folder, tmp_path):
    configs = {"unet": lora_config("to_v"), "text_encoder": lora_config("v_proj")}
    path, library = tiny.lora(folder, tmp_path / "ink", **configs), tiny.reference(folder)
    library.pipe.load_lora_weights(path, adapter_name="ink")
    library.pipe.set_adapters("ink", 0.5)
    expected = library(0, prompt="ink fox", num_inference_steps=2)[0]
    base = image_of(either).value

    with pytest.raises(RpcError, match="safetensors"):
        either.add_lora(LoRARequest("bad", 2, tmp_path))
    either.add_lora(LoRARequest("ink", 1, path, trigger_words="ink"))
    assert list(either.list_loras()) == [1]
    assert distance(image_of(either, lora_request="ink", lora_scale=0.5).value, expected) <= 1
    assert distance(image_of(either).value, base) == 0
    either.set_lora_stack([("ink", 0.5)])
    assert distance(image_of(either).value, expected) <= 1 < distance(base, expected)
    either.remove_lora(1)
    assert distance(image_of(either).value, base) == 0


def test_a_training_loop_sleeps_and_pushes_weights(either, folder):
    base, trained = image_of(either), tiny.reference(folder)
    state = {"conv_out.bias": torch.ones(4), "text_encoder.final_layer_norm.bias": torch.ones(16)}
    trained.pipe.unet.conv_out.bias.data.fill_(1)
    trained.pipe.text_encoder.final_layer_norm.bias.data.fill_(1)
    either.sleep(2)
    either.wake_up(["weights"])
    either.collective_rpc("update_weights", args=(state,), kwargs={"version": 3})
    either.wake_up(["kv_cache"])
    new = image_of(either)
    assert distance(new.value, trained(0, prompt="fox", num_inference_steps=2)[0]) <= 1
    either.sleep(2)
    either.wake_up()
    assert distance(image_of(either).value, new.value) == 0
    either.forget_replay("update_weights")
    either.sleep(2)
    either.wake_up()
    old = image_of(either)
    assert distance(old.value, base.value) == 0 < distance(new.value, base.value)
    assert [out.meta["weights_version"] for out in (base, new, old)] == [0, 3, 0]


def test_two_ranks_give_the_one_rank_image_and_killing_one_costs_no_request(one_stage, two_ranks):
    params = Params(seed=0, num_inference_steps=5)
    (expected,) = one_stage.generate("fox", params)
    assert distance(two_ranks.generate("fox", params)[0].value, expected.value) <= 1

    def die_once_in_the_third_pass(stage):
        passes = itertools.count(1)

        def hook(*_):
            if next(passes) == 3 and torch.distributed.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        stage.pipeline.unet.register_forward_pre_hook(hook)

    before = {worker["pid"] for worker in workers(two_ranks, 0)}
    two_ranks.collective_rpc(die_once_in_the_third_pass)
    for out in two_ranks.generate(["fox", "fox"], params):
        assert distance(out.value, expected.value) <= 1
    after = {worker["pid"] for worker in workers(two_ranks, 0)}
    assert (len(before), len(after), before & after) == (2, 2, set())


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
    params = {"writer": {"max_tokens": 4}, "painter": {"seed": 0, "num_inference_steps": 3}}
    with Omni(folder, stage_configs_path="illustrate", worker_backend="inline") as omni:
        text, image = omni.generate({"prompt": "a fox", "negative_prompt": "blurry"}, params)
    library = tiny.reference(folder)
    painted, plain = (
        library(0, prompt=prompt, negative_prompt="blurry", num_inference_steps=3)[0]
        for prompt in (text.value, "a fox")
    )
    assert distance(image.value, painted) <= 1 < distance(image.value, plain)
