"""CFG parallelism inside a diffusers pipeline's own loop.

Classifier-free guidance runs the denoiser twice a step: with the prompt, and with the negative
prompt. Here each of two ranks runs one of these passes, and they exchange the results.

Some pipelines stack both passes in one batch, and each rank then takes half of its rows. Others
call the denoiser twice, and read neither result until they have both. There, rank 1 returns an
empty tensor from the first call and fills it in during the second, so both ranks compute at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from orchestrator import ConfigError

from ..loading import denoisers_of
from ..ranks import Ranks

# By exact class name, since a subclass may have another loop.
_ONE_BATCH = ("StableDiffusionImg2ImgPipeline", "StableDiffusionXLPipeline")
_TWO_CALLS = {  # With the argument that turns guidance on when above 1.
    "FluxPipeline": "true_cfg_scale",
    "WanImageToVideoPipeline": "guidance_scale",
    "WanPipeline": "guidance_scale",
}


def cannot_split_guidance(pipe: Any) -> ConfigError:
    able = ", ".join(["StableDiffusionPipeline", *_ONE_BATCH, *_TWO_CALLS])
    return ConfigError(
        f"This {type(pipe).__name__} has no halves of guidance that cfg_parallel_size can split. "
        f"These do, unless distilled: {able}. Leave parallel_config and runtime.group_size out, "
        "and use runtime.num_replicas."
    )


class GuidanceSplit:
    def __init__(self, pipe: Any, ranks: Ranks) -> None:
        name = type(pipe).__name__
        if not (
            name in _TWO_CALLS or (name in _ONE_BATCH and not pipe.unet.config.time_cond_proj_dim)
        ):
            raise cannot_split_guidance(pipe)
        self._scale = _TWO_CALLS.get(name, "guidance_scale")
        self._split = self._two_calls if name in _TWO_CALLS else self._one_batch
        self._ranks = ranks
        self._guided = False
        self._conditional: torch.Tensor | None = None  # The first call's result in this step.
        for denoiser in denoisers_of(pipe).values():
            forward = functools.partial(self._pass, denoiser.forward)
            denoiser.forward = functools.wraps(denoiser.forward)(forward)

    def begin(self, arguments: Mapping[str, Any], seed: int) -> None:
        self._guided = arguments[self._scale] > 1
        self._conditional = None
        torch.manual_seed(seed)  # Some loops give a stochastic scheduler no generator.

    def _pass(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._guided:
            return (self._split(forward, *args, **kwargs),)
        self._ranks.sync()  # So that an abort still stops both.
        return forward(*args, **kwargs)

    def _one_batch(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        def own(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: own(each) for key, each in value.items()}
            if isinstance(value, list):
                return [own(each) for each in value]
            has_rows = isinstance(value, torch.Tensor) and value.shape[:1] == args[0].shape[:1]
            return self._ranks.own_half(value) if has_rows else value

        return torch.cat(self._ranks.all_gather(forward(*map(own, args), **own(kwargs))[0]))

    def _two_calls(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        ranks = self._ranks
        if self._conditional is None:
            self._conditional = forward(*args, **kwargs)[0] if ranks.is_leader else torch.empty(0)
            return self._conditional
        conditional, self._conditional = self._conditional, None
        first, second = ranks.all_gather(
            conditional if ranks.is_leader else forward(*args, **kwargs)[0]
        )
        conditional.data = first
        return second
