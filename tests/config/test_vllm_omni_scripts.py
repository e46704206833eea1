"""Parameters as vLLM-Omni's example scripts write them."""

import pytest

from orchestrator import InvalidRequest, OmniDiffusionSamplingParams, SamplingParams
from orchestrator.wire import codec


@pytest.mark.models
def test_a_generator_is_its_seed():
    import torch

    generator = torch.Generator("cpu").manual_seed(42)
    params = OmniDiffusionSamplingParams(height=64, generator=generator)
    assert params.to_dict() == params.clone().to_dict() == {"height": 64, "seed": 42}
    params.generator = generator.manual_seed(0)
    assert params.seed == 0
    with pytest.raises(InvalidRequest, match="generator and seed disagree"):
        OmniDiffusionSamplingParams(generator=generator, seed=1)
    with pytest.raises(InvalidRequest, match=r"must be one torch\.Generator"):
        OmniDiffusionSamplingParams(generator=[generator])


def test_their_other_names_are_translated_and_none_is_not_given():
    extra = {"mine": 1}
    params = OmniDiffusionSamplingParams(
        generator=None, strength=None, guidance_scale_2=3.0, frame_rate=24, extra_args=extra
    )
    params.eta = 0.5
    expected = {"fps": 24, "extra_args": {"mine": 1, "guidance_scale_2": 3.0, "eta": 0.5}}
    assert params.to_dict() == expected and extra == {"mine": 1}
    assert codec.decode(*codec.encode(params)) == params


def test_a_parameter_that_we_lack_passes_only_where_it_asks_for_nothing():
    params = SamplingParams(best_of=1, skip_special_tokens=True, seed=1)
    assert params.to_dict() == {"seed": 1}
    for name, value in {"best_of": 2, "frame_rate": 24, "generator": None}.items():
        with pytest.raises(InvalidRequest, match=f"SamplingParams has no '{name}'"):
            SamplingParams(**{name: value})
        with pytest.raises(InvalidRequest, match=f"SamplingParams has no '{name}'"):
            setattr(params, name, value)
