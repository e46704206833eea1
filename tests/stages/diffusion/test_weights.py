"""Sleep and weight updates on the diffusion stage."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from omni_run_stages.diffusion.stage import Diffusion
from orchestrator import ConfigError, InvalidRequest
from support import tiny_diffusion as tiny
from support.tiny_diffusion import Watched, distance, finish, make, output_of

pytestmark = pytest.mark.models

DIFFERENT = 8  # Levels of 255.
QUICK = {"seed": 0, "num_inference_steps": 2}
ALL = ["weights", "kv_cache"]
BIAS = "conv_out.bias"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.stable_diffusion(tmp_path_factory.mktemp("sd"), flags=False)


@pytest.fixture(scope="module")
def base(folder):
    return make(Diffusion(folder), "fox", **QUICK)


@pytest.fixture(scope="module")
def trained(folder):
    """diffusers' pipeline with another UNet, and its image."""
    library = tiny.reference(folder)
    torch.manual_seed(1)
    for parameter in library.pipe.unet.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    return library.pipe, library(prompt="fox", **QUICK)[0]


@pytest.fixture
def stage(folder):
    return Diffusion(folder)


def bytes_held(stage):
    models = [part for part in vars(stage.pipeline).values() if isinstance(part, torch.nn.Module)]
    return sum(p.nbytes for model in models for p in model.parameters() if not p.is_meta)


def test_level_1_keeps_updated_weights_and_level_2_drops_all_until_their_tag(stage, base):
    whole = bytes_held(stage)
    stage.update_weights({BIAS: torch.ones(4)})
    updated = make(stage, "fox", **QUICK)
    stage.sleep(1)
    stage.wake_up(ALL)
    output = output_of(stage, "fox", **QUICK)
    assert (distance(output.value, updated), output.meta["weights_version"]) == (0, 1)
    assert distance(updated, base) > DIFFERENT

    stage.sleep(1)
    stage.sleep(2)
    stage.wake_up(["kv_cache"])
    assert bytes_held(stage) == 0
    stage.wake_up(["weights"])
    output = output_of(stage, "fox", **QUICK)
    assert (distance(output.value, base), output.meta["weights_version"]) == (0, 0)
    assert bytes_held(stage) == whole


def test_a_failed_wake_can_be_tried_again_and_keeps_an_update_made_asleep(
    folder, trained, tmp_path
):
    home = shutil.copytree(folder, tmp_path / "model")
    stage = Diffusion(str(home))
    stage.sleep(2)
    assert stage.update_weights(trained[0].unet.state_dict(), version=7) == 7
    home.rename(tmp_path / "away")
    with pytest.raises((ConfigError, InvalidRequest)):
        stage.wake_up(ALL)
    assert bytes_held(stage) == 0
    (tmp_path / "away").rename(home)
    stage.wake_up(ALL)
    output = output_of(stage, "fox", **QUICK)
    assert (distance(output.value, trained[1]), output.meta["weights_version"]) == (0, 7)


def as_pairs(pipe, path):
    return [(f"unet.{name}", tensor) for name, tensor in pipe.unet.named_parameters()]


def as_file(pipe, path):
    save_file(pipe.unet.state_dict(), path / "unet.safetensors")
    return path / "unet.safetensors"


def as_pipeline_folder(pipe, path):
    pipe.save_pretrained(path)
    return str(path)


def as_unet_folder(pipe, path):
    pipe.unet.save_pretrained(path)
    return str(path)


@pytest.mark.parametrize("form", [as_pairs, as_file, as_pipeline_folder, as_unet_folder])
def test_new_weights_give_the_trained_models_image(stage, base, trained, tmp_path, form):
    pipe, image = trained
    assert stage.update_weights(form(pipe, tmp_path)) == 1
    assert distance(make(stage, "fox", **QUICK), image) == 0
    assert distance(image, base) > DIFFERENT


def test_one_bad_weight_changes_none(stage, base):
    good = {BIAS: torch.ones(4), "text_encoder.final_layer_norm.bias": torch.ones(16)}
    for weights, message in [
        (good | {"conv_out.bais": torch.ones(4)}, "nearest is 'unet.conv_out.bias'"),
        (good | {"vae.decoder.conv_out.bias": torch.ones(4)}, r"must have the shape \(3,\)"),
        (good | {f"unet.{BIAS}": torch.ones(4)}, "given twice"),
        (good | {3: torch.ones(4)}, "must be names with tensors"),
        (torch.ones(3), "must be names with tensors"),
        ({}, "No weights"),
        ("gone.safetensors", "no safetensors file or model folder"),
        (__file__, "cannot be read"),
        (Path(__file__).parent, "cannot be read"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            stage.update_weights(weights)
    output = output_of(stage, "fox", **QUICK)
    assert (distance(output.value, base), output.meta["weights_version"]) == (0, 0)
    assert stage.update_weights(good) == 1


def test_a_request_that_spans_an_update_names_both_versions(stage):
    early, late = Watched("fox", **QUICK), Watched("fox", **QUICK)
    stage.add(early)
    stage.step()
    stage.update_weights({BIAS: torch.ones(4)}, version=5)
    stage.add(late)
    spanning, after = (output.meta for output in finish(stage, early, late))
    assert (spanning["weights_version"], spanning["weights_versions"]) == (5, [0, 5])
    assert (after["weights_version"], "weights_versions" in after) == (5, False)
