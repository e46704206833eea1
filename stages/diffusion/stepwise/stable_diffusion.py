"""Stable Diffusion, taken apart: encode the text, denoise step by step, decode.

The one-stage and three-stage forms both run this code, which is why their results are the same.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg

from orchestrator import InvalidRequest, Output, Request

from ..arguments import CallBuilder, SeedAndAdapters, check_side, first_latents, sample_sides
from ..long_prompts import same_length, split_text
from ..results import make_output
from .runner import DenoisingJob, fraction, scheduler_copy

_EXTRAS = ("eta", "guidance_rescale", "latents", "sigmas", "timesteps")


@torch.no_grad()
def encode_text(pipe: Any, text: str) -> torch.Tensor:
    embeddings: torch.Tensor = pipe.encode_prompt(split_text(pipe, text), pipe.device, 1, False)[0]
    return embeddings.flatten(0, 1)[None]


@torch.no_grad()
def decode_latents(pipe: Any, latents: torch.Tensor, seed: int) -> Output:
    """Images, after the model's safety checker if it has one, which blacks out what it flags."""
    vae = pipe.vae
    latents = latents.to(vae.device, vae.dtype).contiguous() / vae.config.scaling_factor
    pixels = vae.decode(latents, generator=torch.Generator().manual_seed(seed)).sample
    pixels, flagged = pipe.run_safety_checker(pixels, vae.device, vae.dtype)
    shown = [not flag for flag in flagged or [False] * len(pixels)]
    return make_output(
        pipe.image_processor.postprocess(pixels, do_denormalize=shown), seed, flagged
    )


class StableDiffusion:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._calls = CallBuilder(pipe, _EXTRAS)
        self._step_takes = inspect.signature(pipe.scheduler.step).parameters
        self.unet = pipe.unet
        self.supports_guidance = (
            not pipe.unet.config.time_cond_proj_dim
        )  # Or its guidance is distilled.

    def prompt_of(self, request: Request, choices: SeedAndAdapters) -> dict[str, Any]:
        return self._calls.prompt_of(request, choices)

    def embed(self, request: Request, text: str, *, negative: bool) -> torch.Tensor:
        return encode_text(self._pipe, text)

    def start(self, request: Request, choices: SeedAndAdapters) -> DenoisingJob:
        call = self._calls.build(request, choices, self.prompt_of(request, choices))
        arguments = self._calls.defaults | call.arguments
        generator = call.generator()
        scheduler = self._schedule(arguments, steps_given="num_inference_steps" in call.arguments)
        noise = self._noise(arguments, generator) * scheduler.init_noise_sigma
        options = {"generator": generator, "eta": fraction(arguments, "eta")}
        if options["eta"] and "eta" not in self._step_takes:
            raise InvalidRequest(f"{type(scheduler).__name__} cannot use extra_args.eta")
        options = {name: value for name, value in options.items() if name in self._step_takes}
        job = DenoisingJob(choices, scheduler, noise, options)
        self._condition(job, request, arguments)
        return job

    def _schedule(self, arguments: dict[str, Any], *, steps_given: bool) -> Any:
        custom = {
            key: arguments[key] for key in ("timesteps", "sigmas") if arguments[key] is not None
        }
        if len(custom) + steps_given > 1:
            raise InvalidRequest(
                "Give only one of num_inference_steps, extra_args.timesteps and extra_args.sigmas"
            )
        steps = None if custom else arguments["num_inference_steps"]
        return scheduler_copy(self._pipe, steps, device=self.unet.device, **custom)

    def _noise(self, arguments: dict[str, Any], generator: torch.Generator) -> torch.Tensor:
        unet, factor = self.unet, self._pipe.vae_scale_factor
        sides = []
        for name, usual in zip(("height", "width"), sample_sides(unet), strict=True):
            side = arguments[name] or usual * factor
            check_side(name, side, math.lcm(8, factor))
            sides.append(side // factor)
        shape = (arguments["num_images_per_prompt"], unet.config.in_channels, *sides)
        return first_latents(arguments["latents"], shape, generator, unet).to(unet.dtype)

    def _condition(self, job: DenoisingJob, request: Request, arguments: dict[str, Any]) -> None:
        unet, count, scale = self.unet, len(job.sample), arguments["guidance_scale"]
        negative = arguments["negative_prompt"] or ""
        texts = [self.embed(request, arguments["prompt"], negative=False)]
        if width := unet.config.time_cond_proj_dim:  # A distilled model takes the scale as input.
            if negative:
                raise InvalidRequest("This model cannot use negative_prompt. Leave it out.")
            scales = torch.tensor(scale - 1).repeat(count)
            embedded = self._pipe.get_guidance_scale_embedding(scales, embedding_dim=width)
            job.conditions["timestep_cond"] = embedded.to(unet.device, unet.dtype)
        elif scale > 1:
            job.guidance_scale = scale
            texts.insert(0, self.embed(request, negative, negative=True))
        job.guidance_rescale = fraction(arguments, "guidance_rescale")
        if job.guidance_rescale and job.guidance_scale is None:
            raise InvalidRequest("extra_args.guidance_rescale needs a guidance_scale above 1")
        rows = torch.cat(same_length(texts)).to(unet.device, unet.dtype)
        job.conditions["encoder_hidden_states"] = rows.repeat_interleave(count, dim=0)

    def model_input(self, job: DenoisingJob) -> torch.Tensor:
        rows = job.sample if job.guidance_scale is None else torch.cat([job.sample] * 2)
        if hasattr(job.scheduler, "scale_model_input"):  # Flow-matching schedulers have none.
            rows = job.scheduler.scale_model_input(rows, job.timestep)
        return rows

    def guide(self, job: DenoisingJob, prediction: torch.Tensor) -> torch.Tensor:
        if job.guidance_scale is None:
            return prediction
        unguided, conditional = prediction.chunk(2)
        guided = unguided + job.guidance_scale * (conditional - unguided)
        if job.guidance_rescale:
            guided = rescale_noise_cfg(guided, conditional, job.guidance_rescale)
        return guided

    def finish(self, job: DenoisingJob) -> Output:
        return decode_latents(self._pipe, job.sample, job.choices.seed)
