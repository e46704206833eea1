"""cache_dit and tea_cache: they skip blocks, stay close, and keep nothing between requests."""

import copy
import functools
import sys
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch

from omni_run_stages.diffusion.caches.tea_cache import TeaCache
from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, LoRARequest
from support import tiny_diffusion as tiny
from support.tiny_diffusion import Watched, distance, make, run

pytestmark = pytest.mark.models

STEPS = 20
SHAPE = {"height": 16, "width": 16, "num_inference_steps": STEPS}
SHORT = {"max_sequence_length": 8}
BACKENDS = ["cache_dit", "tea_cache"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "wan": tiny.wan(tmp_path_factory.mktemp("wan")),
        "experts": tiny.wan(tmp_path_factory.mktemp("experts"), experts=2),
        "flux": tiny.flux(tmp_path_factory.mktemp("flux")),
    }


def clip(stage, prompt="fox", **params):
    return make(stage, prompt, **{"seed": 0, "num_frames": 1, "extra_args": SHORT} | SHAPE | params)


def pixels(stage, prompt="fox", **params):
    value = clip(stage, prompt, **params)
    return value.frames if stage.output_type == "video" else value


@functools.cache
def uncached(folder, **guidance):
    plain = Diffusion(folder)
    return pixels(plain, **guidance), pixels(plain, "the sea", **guidance)


def count_last_blocks(stage):
    """Grows by one whenever the last block of one of the stage's transformers runs."""
    runs = []
    for name in ("transformer", "transformer_2"):
        if transformer := vars(stage.pipeline).get(name):
            lists = [part for part in transformer.children() if type(part) is torch.nn.ModuleList]
            lists[-1][-1].register_forward_hook(lambda *_: runs.append(1))
    return runs


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("model", "guidance", "passes"),
    [
        ("wan", {"guidance_scale": 5.0}, 2),
        ("wan", {"guidance_scale": 1.0}, 1),
        ("experts", {"guidance_scale": 5.0}, 2),
        ("flux", {}, 1),
        ("flux", {"true_cfg_scale": 5.0}, 2),
    ],
)
def test_cache_skips_blocks_and_stays_close(folders, backend, model, guidance, passes):
    cached = Diffusion(folders[model], cache_backend=backend)
    runs = count_last_blocks(cached)
    near, (exact, other_prompt) = pixels(cached, **guidance), uncached(folders[model], **guidance)
    assert len(runs) <= passes * STEPS / 2
    assert distance(near, exact) < distance(other_prompt, exact)
    assert distance(near, exact, np.mean) < distance(other_prompt, exact, np.mean) / 2


@pytest.mark.parametrize(("scale", "separate"), [(5.0, True), (1.0, False)])
def test_cache_dit_equals_the_package_set_up_by_hand_with_our_defaults(folders, scale, separate):
    ours = pixels(Diffusion(folders["wan"], cache_backend="cache_dit"), guidance_scale=scale)
    import cache_dit

    library = tiny.reference(folders["wan"])
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1,
        Bn_compute_blocks=0,
        max_warmup_steps=4,
        residual_diff_threshold=0.24,
        max_continuous_cached_steps=3,
        enable_separate_cfg=separate,
    )
    cache_dit.enable_cache(library.pipe.transformer, cache_config=config)
    expected = library(0, prompt="fox", num_frames=1, guidance_scale=scale, **SHAPE, **SHORT)[0]
    assert distance(ours, expected) <= 0.51


@pytest.mark.parametrize(
    ("backend", "config"),
    [("cache_dit", {"enable_taylorseer": True, "max_warmup_steps": 0}), ("tea_cache", None)],
)
def test_nothing_of_a_finished_or_cancelled_request_reaches_the_next(folders, backend, config):
    stage = Diffusion(folders["wan"], cache_backend=backend, cache_config=config)
    first = pixels(stage)
    pixels(stage, "sea", seed=1, guidance_scale=1.0, num_inference_steps=7)
    assert distance(pixels(stage), first) == 0
    assert run(stage, Watched("owl", 5, num_frames=1, extra_args=SHORT, **SHAPE)) == [None]
    assert distance(pixels(stage), first) == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_stays_right_through_adapters_updates_and_sleep(folders, backend, tmp_path):
    folder, params = folders["wan"], {"guidance_scale": 1.0}
    stage, plain = Diffusion(folder, cache_backend=backend), Diffusion(folder)
    runs, base = count_last_blocks(stage), pixels(stage, **params)

    def assert_follows_the_plain_stage(**own):
        runs.clear()
        near, exact = pixels(stage, **params, **own), pixels(plain, **params, **own)
        assert 0 < len(runs) <= STEPS / 2
        assert distance(near, exact, np.mean) < distance(base, exact, np.mean) / 4

    path = tiny.lora(folder, tmp_path, transformer=tiny.lora_config("to_v", "ffn.net.2"))
    assert_follows_the_plain_stage(lora_request=LoRARequest("ink", 1, path), lora_scale=6)
    stage.remove_lora(1)
    stage.sleep(2)
    stage.wake_up(["weights"])
    assert distance(pixels(stage, **params), base) == 0
    for each in (stage, plain):
        each.update_weights({"blocks.3.ffn.net.2.bias": torch.linspace(-9, 9, 24)})
    assert_follows_the_plain_stage()


@pytest.mark.parametrize(
    ("backend", "config", "expected"),
    [
        ("cache_dit", '{"residual_diff_threshold": 0}', STEPS),
        ("cache_dit", {"max_cached_steps": 2}, STEPS - 2),
        ("tea_cache", '{"rel_l1_thresh": 0}', STEPS),
        ("tea_cache", {"rel_l1_thresh": 1e9}, 3),  # Two to measure the gain, and the last.
        ("tea_cache", {"coefficients": [0.07]}, 8),  # Every third from the first, and the last.
    ],
)
def test_cache_config_decides_how_many_steps_run_in_full(folders, backend, config, expected):
    stage = Diffusion(folders["wan"], cache_backend=backend, cache_config=config)
    runs = count_last_blocks(stage)
    pixels(stage, guidance_scale=1.0)
    assert len(runs) == expected


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
    )
    inputs = {"hidden_states": torch.randn(1, 4, 4, 4), "pooled_projections": torch.randn(1, 8)}
    return transformer, inputs


def qwen_image():
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(8, 4, 4),
    )
    return transformer, {"hidden_states": torch.randn(1, 4, 16), "img_shapes": [(1, 2, 2)]}


@pytest.mark.parametrize("build", [sd3, qwen_image])
@torch.no_grad()
def test_tea_cache_gives_back_what_the_blocks_added(build):
    torch.manual_seed(0)
    transformer, inputs = build()
    inputs |= {"encoder_hidden_states": torch.randn(1, 3, 8), "timestep": torch.tensor([0.5])}
    expected = copy.deepcopy(transformer)(**inputs).sample
    watch, runs = SimpleNamespace(step=0, steps=3, passes=1), []
    TeaCache(transformer, watch, 0.2, [1.0, 0.0])
    transformer.transformer_blocks[0].register_forward_hook(lambda *_: runs.append(1))
    for watch.step in (0, 1):
        torch.testing.assert_close(transformer(**inputs).sample, expected)
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("backend", "config", "message"),
    [
        ("teacache", None, "must be cache_dit, tea_cache or none"),
        (None, {"rel_l1_thresh": 0.1}, "needs a cache_backend"),
        ("tea_cache", {"Fn_compute_blocks": 1}, "no 'Fn_compute_blocks'.*rel_l1_thresh"),
        ("cache_dit", '{"max_warmup": 1}', "no 'max_warmup'.*max_warmup_steps"),
        ("cache_dit", "{not json", "must be a dict"),
        ("tea_cache", {"rel_l1_thresh": -1}, ">= 0.*rel_l1_thresh"),
        ("cache_dit", {"max_warmup_steps": "4"}, "int.*max_warmup_steps"),
        ("cache_dit", {"Fn_compute_blocks": 3, "Bn_compute_blocks": 1}, "nothing to skip"),
        ("cache_dit", {"taylorseer_order": 2}, "needs enable_taylorseer"),
    ],
)
def test_bad_cache_settings_are_refused(folders, backend, config, message):
    with pytest.raises(ConfigError, match=message):
        Diffusion(folders["wan"], cache_backend=backend, cache_config=config)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_that_cannot_act_on_the_model_is_refused(tmp_path, backend):
    with pytest.raises(ConfigError, match=f"{backend} cannot act on DDPMPipeline"):
        Diffusion(tiny.unconditional(tmp_path), cache_backend=backend)


def test_without_the_package_cache_dit_gives_the_install_command(folders, monkeypatch):
    monkeypatch.setitem(sys.modules, "cache_dit", None)
    with pytest.raises(ConfigError, match=r"pip install 'omni-run\[cache\]'"):
        Diffusion(folders["wan"], cache_backend="cache_dit")
