"""Deals the two halves of a guided step to two ranks, inside a pipeline's own loop.

Some pipelines stack both halves in one batch, and each rank then takes half of its rows. Others
call their transformer with the prompt, then with the negative prompt, and read neither result until
they have both. There, the first call may hand back an empty tensor for the second to fill in: rank
0 computes during the first and rank 1 during the second, so they run side by side.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from orchestrator import ConfigError

from .loading import denoisers_of
from .ranks import Ranks

# By exact class, since others have other loops.
_STACKED = ("StableDiffusionImg2ImgPipeline", "StableDiffusionXLPipeline")
_IN_TURN = {  # With the argument that turns guidance on when above 1.
    "FluxPipeline": "true_cfg_scale",
    "WanImageToVideoPipeline": "guidance_scale",
    "WanPipeline": "guidance_scale",
}


def refusal(pipe: Any) -> ConfigError:
    able = ", ".join(["StableDiffusionPipeline", *_STACKED, *_IN_TURN])
    return ConfigError(
        f"This {type(pipe).__name__} has no halves of guidance that cfg_parallel_size can split. "
        f"These do, unless distilled: {able}. Leave parallel_config and runtime.group_size out, "
        "and use runtime.num_replicas."
    )


class Halves:
    def __init__(self, pipe: Any, ranks: Ranks) -> None:
        name = type(pipe).__name__
        if not (name in _IN_TURN or (name in _STACKED and not pipe.unet.config.time_cond_proj_dim)):
            raise refusal(pipe)
        self._scale = _IN_TURN.get(name, "guidance_scale")
        self._split = self._in_turn if name in _IN_TURN else self._stacked
        self._ranks = ranks
        self._guided = False
        self._prompted: torch.Tensor | None = None  # Between the two passes of a step.
        for denoiser in denoisers_of(pipe).values():
            forward = functools.partial(self._pass, denoiser.forward)
            denoiser.forward = functools.wraps(denoiser.forward)(forward)

    def begin(self, arguments: Mapping[str, Any], seed: int) -> None:
        self._guided = arguments[self._scale] > 1
        self._prompted = None
        torch.manual_seed(seed)  # Some loops give a stochastic scheduler no generator.

    def _pass(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._guided:
            return (self._split(forward, *args, **kwargs),)
        self._ranks.meet()  # So that an abort still stops both.
        return forward(*args, **kwargs)

    def _stacked(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        def own(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: own(each) for key, each in value.items()}
            if isinstance(value, list):
                return [own(each) for each in value]
            has_rows = isinstance(value, torch.Tensor) and value.shape[:1] == args[0].shape[:1]
            return self._ranks.own_half(value) if has_rows else value

        return torch.cat(self._ranks.swap(forward(*map(own, args), **own(kwargs))[0]))

    def _in_turn(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        ranks = self._ranks
        if self._prompted is None:
            self._prompted = forward(*args, **kwargs)[0] if ranks.leads else torch.empty(0)
            return self._prompted
        prompted, self._prompted = self._prompted, None
        first, second = ranks.swap(prompted if ranks.leads else forward(*args, **kwargs)[0])
        prompted.data = first
        return second
