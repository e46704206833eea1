"""The `diffusion` stage: any diffusers image or video pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from diffusers.pipelines.ddim.pipeline_ddim import DDIMPipeline
from diffusers.pipelines.ddpm.pipeline_ddpm import DDPMPipeline
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import StableDiffusionPipeline

from orchestrator import OmniDiffusionSamplingParams, Request, StepEvent, StepStage

from ..hub import HubStage, fetch_model
from .caches import read_cache_settings
from .loading import load_pipeline
from .stable_diffusion import StableDiffusion
from .stepping import Family, StepRunner
from .unconditional import Unconditional
from .whole import WholeRunner

# By exact class: a subclass may have a loop of its own.
_FAMILIES: dict[type, Callable[[Any], Family]] = {
    DDIMPipeline: Unconditional,
    DDPMPipeline: Unconditional,
    StableDiffusionPipeline: StableDiffusion,
}


class RunnerStage(HubStage, StepStage):
    """Hands its requests to a runner."""

    params_type = OmniDiffusionSamplingParams
    max_batch_size = 8
    _runner: StepRunner | WholeRunner

    def add(self, request: Request) -> None:
        self._runner.add(request)

    def step(self) -> list[StepEvent]:
        return self._runner.step()

    def abort(self, request: Request) -> None:
        self._runner.abort(request)


class Diffusion(RunnerStage):
    """Makes images or video. `pipeline` is the diffusers object, for `collective_rpc`."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        model_source: str | None = None,
        dtype: str | torch.dtype | None = None,
        quantization_config: Any = None,
        trust_remote_code: bool = False,
        cache_backend: str | None = None,
        cache_config: dict[str, Any] | str | None = None,
    ) -> None:
        cache = read_cache_settings(cache_backend, cache_config)
        self.pipeline = load_pipeline(
            fetch_model(model, revision=revision, source=model_source),
            dtype=dtype,
            quantization_config=quantization_config,
            trust_remote_code=trust_remote_code,
        )
        family = _FAMILIES.get(type(self.pipeline))
        if family is not None and cache is None:
            self._runner = StepRunner(family(self.pipeline))
            self.output_type = "image"
        else:
            self._runner = WholeRunner(self.pipeline, cache)
            self.output_type = self._runner.output_type
            self.max_batch_size = 1
