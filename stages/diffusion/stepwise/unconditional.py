"""DDPM and DDIM pipelines, taken apart into steps."""

from __future__ import annotations

from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor

from orchestrator import Output, Request

from ..arguments import CallBuilder, SeedAndAdapters, sample_sides
from ..results import make_output
from .runner import DenoisingJob, fraction, scheduler_copy


class Unconditional:
    supports_guidance = False

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._calls = CallBuilder(pipe)
        self.unet = pipe.unet

    def start(self, request: Request, choices: SeedAndAdapters) -> DenoisingJob:
        call = self._calls.build(request, choices, self._calls.prompt_of(request, choices))
        arguments = self._calls.defaults | call.arguments
        generator = call.generator()
        options: dict[str, Any] = {"generator": generator}
        if "eta" in arguments:  # DDIM
            options["eta"] = fraction(arguments, "eta")
            options["use_clipped_model_output"] = arguments["use_clipped_model_output"]
        scheduler = scheduler_copy(self._pipe, arguments["num_inference_steps"])
        shape = (arguments["batch_size"], self.unet.config.in_channels, *sample_sides(self.unet))
        noise = randn_tensor(shape, generator, self.unet.device, self.unet.dtype)
        return DenoisingJob(choices, scheduler, noise, options)

    def model_input(self, job: DenoisingJob) -> torch.Tensor:
        return job.sample

    def guide(self, job: DenoisingJob, prediction: torch.Tensor) -> torch.Tensor:
        return prediction

    def finish(self, job: DenoisingJob) -> Output:
        pixels = (job.sample / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).float().cpu().numpy()
        return make_output(self._pipe.numpy_to_pil(pixels), job.choices.seed)
