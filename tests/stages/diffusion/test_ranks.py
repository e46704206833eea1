"""Guidance on two ranks. This process is rank 0, and this file, run as a script, is rank 1."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch.distributed as dist

from omni_run_stages.diffusion.split import TextEncoder
from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, InvalidRequest, LoRARequest, Video
from support import tiny_diffusion as tiny
from support.tiny_diffusion import WAN_CLIP, Watched, distance, make, output_of, run

pytestmark = pytest.mark.models

ROUNDING = 1  # Levels of 255.
QUICK = {"seed": 0, "num_inference_steps": 2}
FLUX = {"height": 16, "width": 16, "true_cfg_scale": 4, "extra_args": {"max_sequence_length": 8}}
IMAGE = {"image": np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)}


def join(store, rank):
    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)


class Pair:
    """Runs this file's functions on both ranks."""

    def __init__(self, store):
        self.peer = subprocess.Popen(
            [sys.executable, __file__, store],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(Path(tiny.__file__).parents[1])},
        )
        join(store, 0)

    def __call__(self, function, *arguments):
        self.peer.stdin.write(json.dumps([function.__name__, *arguments]).encode() + b"\n")
        self.peer.stdin.flush()
        return from_both(function(*arguments))


def from_both(result):
    dist.all_gather_object(both := [None, None], result)
    return both


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("OMNI_RUN_GROUP_SIZE", "2")
        pair = Pair(tmp_path_factory.mktemp("group") / "store")
        with pair.peer:
            yield pair
            pair.peer.kill()
    dist.destroy_process_group()


def alone(function, *arguments):
    """As an inline stage is in a trainer that uses torch.distributed itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMNI_RUN_GROUP_SIZE")
        return function(*arguments)


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return tiny.wan(tmp_path_factory.mktemp("wan"), experts=2)


def count_rows(stage):
    """The rows of each pass that this rank really computes."""
    rows = []
    for name, layer in (
        ("unet", "conv_out"),
        ("transformer", "proj_out"),
        ("transformer_2", "proj_out"),
    ):
        if denoiser := vars(stage.pipeline).get(name):
            denoiser.get_submodule(layer).register_forward_hook(lambda *a: rows.append(len(a[2])))
    return rows


def mixed_batch(folder, adapter):
    stage = Diffusion(folder)
    rows = count_rows(stage)
    outputs = run(
        stage,
        Watched({"prompt": "fox", "negative_prompt": "dog"}, num_outputs_per_prompt=2, **QUICK),
        Watched("sea", guidance_scale=1, **QUICK),
        Watched("owl", lora_request=LoRARequest("ink", 1, adapter), **QUICK),
    )
    return [output and output.value for output in outputs], rows


def test_a_batch_gives_the_one_rank_images_and_each_rank_computes_half(pair, sd, tmp_path):
    adapter = tiny.lora(sd, tmp_path, unet=tiny.lora_config("to_v"))
    (images, rows), (_, other_rows) = pair(mixed_batch, sd, adapter)
    expected, all_rows = alone(mixed_batch, sd, adapter)
    assert max(map(distance, images, expected)) <= ROUNDING
    assert (rows, other_rows, all_rows) == ([4, 4], [4, 4], [7, 7])


def own_loop(folder, params, image):
    stage = Diffusion(folder)
    rows, session = count_rows(stage), {}
    prompt = {"prompt": "fox", "negative_prompt": "dog", "multi_modal_data": IMAGE if image else {}}
    values = [make(stage, prompt, session=session, **QUICK | params)]
    guided_rows = sum(rows)
    if stage.output_type == "video":
        values.append(make(stage, "sea", session=session, **QUICK | params))
    unguided = {"true_cfg_scale" if "true_cfg_scale" in params else "guidance_scale": 1}
    values.append(make(stage, prompt | {"negative_prompt": None}, **QUICK | params | unguided))
    return [each.frames if isinstance(each, Video) else each for each in values], guided_rows


@pytest.mark.parametrize(
    ("build", "kind", "params"),
    [
        (tiny.wan, diffusers.WanPipeline, WAN_CLIP),
        (tiny.wan, diffusers.WanImageToVideoPipeline, WAN_CLIP),
        (tiny.stable_diffusion, diffusers.StableDiffusionImg2ImgPipeline, {}),
        (tiny.sdxl, None, {}),
        (tiny.flux, None, FLUX),
    ],
    ids=["wan", "wan-i2v", "img2img", "sdxl", "flux"],
)
def test_a_pipelines_own_loop_gives_the_one_rank_result_for_half_the_work(
    pair, tmp_path, build, kind, params
):
    folder = build(tmp_path, kind=kind) if kind else build(tmp_path)
    arguments = folder, params, kind not in (None, diffusers.WanPipeline)
    (values, rows), (_, other_rows) = pair(own_loop, *arguments)
    expected, all_rows = alone(own_loop, *arguments)
    assert max(map(distance, values, expected)) <= ROUNDING < distance(values[0], values[-1])
    assert rows == other_rows == all_rows / 2 > 0


def unseeded(folder):
    return output_of(
        Diffusion(folder, parallel_config={"cfg_parallel_size": 2}), "fox", num_inference_steps=2
    )


def test_an_unseeded_request_has_one_seed_for_both(pair, sd):
    output, _ = pair(unseeded, sd)
    expected = tiny.reference(sd)(output.meta["seed"], prompt="fox", num_inference_steps=2)[0]
    assert distance(output.value, expected) <= ROUNDING


def troubles(folder, params):
    """What each rank makes of things that only one of them sees, and then of a good request."""
    stage, rank, seen = Diffusion(folder), dist.get_rank(), []
    rows, params = count_rows(stage), QUICK | params

    with pytest.raises(InvalidRequest, match="height must be"):
        stage.add(Watched("fox", **params | {"height": 17 if rank else 16}))
    seen.append(stage.step())

    # Between steps both ranks hear of an abort, and within a pipeline's own loop only rank 0.
    hears = rank == 0 or stage.output_type == "image"
    stage.add(request := Watched("fox", 1 if hears else None, **params))
    seen.append((stage.step(), stage.step(), len(rows)))
    stage.abort(request)

    for failing in (0, 1):
        with pytest.MonkeyPatch.context() as patch:
            if rank == failing:
                patch.setattr(type(stage.pipeline.scheduler), "step", lambda *_, **__: 1 / 0)
            seen.append(repr(run(stage, Watched("fox", **params))[0]))

    return seen, run(stage, Watched("fox", **params))[0]


@pytest.mark.parametrize(("model", "params"), [("sd", {}), ("wan", WAN_CLIP)], ids=["sd", "wan"])
def test_ranks_stay_in_step_through_refusals_aborts_and_failures(pair, request, model, params):
    folder = request.getfixturevalue(model)
    (first, output), (second, _) = pair(troubles, folder, params)
    own = "ZeroDivisionError('division by zero')"
    told = "RuntimeError('rank {} raised ZeroDivisionError: division by zero')"
    assert first == [[], ([], [], 1), own, told.format(1)]
    late = model == "wan"  # Rank 1 has its next half done when it hears.
    assert second == [[], ([], [], 1 + late), told.format(0), own]
    expected = make(alone(Diffusion, folder), "fox", **QUICK | params)
    pixels = [each.frames if model == "wan" else each for each in (output.value, expected)]
    assert distance(*pixels) <= ROUNDING


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tensor_parallel_size": 2}, "cannot use parallel_config.tensor_parallel_size=2"),
        ({"cfg_parallel_size": 2, "ring_degree": 2}, "cannot use parallel_config.ring_degree=2"),
        ('{"ulysses_degree": 2}', "cannot use parallel_config.ulysses_degree=2"),
        ({"use_hsdp": True}, "cannot use parallel_config.use_hsdp"),
        ({"cfg_parallel_size": 3}, "must be 1 or 2"),
        ({"cfg_parallel_size": 1, "ring_degree": 1}, "is 1, and the stage runs as 2"),
        ("two", "must be a dict"),
    ],
)
def test_another_parallel_mode_is_refused_by_name(pair, sd, config, message):
    with pytest.raises(ConfigError, match=message):
        Diffusion(sd, parallel_config=config)


def test_what_has_no_halves_to_split_is_refused(pair, sd, wan, tmp_path):
    for folder, name in [
        (tiny.unconditional(tmp_path / "ddpm"), "DDPMPipeline"),
        (tiny.unconditional(tmp_path / "pndm", diffusers.PNDMPipeline), "PNDMPipeline"),
        (tiny.stable_diffusion(tmp_path / "lcm", time_cond_proj_dim=8), "StableDiffusionPipeline"),
    ]:
        with pytest.raises(ConfigError, match=f"This {name} has no halves"):
            Diffusion(folder)
    with pytest.raises(ConfigError, match="tea_cache cannot be used with cfg_parallel_size"):
        Diffusion(wan, cache_backend="tea_cache")
    with pytest.raises(ConfigError, match="sd_text_encoder has no parallel mode"):
        TextEncoder(sd)


if __name__ == "__main__":
    join(sys.argv[1], 1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        from_both(globals()[name](*arguments))
