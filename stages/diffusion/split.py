"""Stable Diffusion as three stages, each of which loads only its own weights."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from orchestrator import Companion, ConfigError, InvalidRequest, Output, Request

from ..hub import HubStage, fetch_model
from .loading import load_pipeline, read_index
from .prompts import read_prompt
from .stable_diffusion import StableDiffusion, decode_latents, encode_text
from .stage import RunnerStage
from .stepping import Job, StepRunner

_NEGATIVE = "negative"


@dataclass
class NoParams:
    """The denoiser takes the sampling parameters. Any given to the other two are refused."""


def negative_prompt(prompt: dict[str, Any], stage0_params: Any) -> list[Companion]:
    """The `prompt_expand_func`. With no negative prompt, guidance pushes away from empty text."""
    text = prompt.get("negative_prompt")
    if not isinstance(text, str | None):
        raise InvalidRequest(f"negative_prompt must be text, not {type(text).__name__}")
    return [Companion({"prompt": text or ""}, _NEGATIVE)]


class TextEncoder(HubStage):
    """Text to its embeddings."""

    params_type = NoParams
    output_type = "tensor"

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        model_source: str | None = None,
        dtype: str | torch.dtype | None = None,
        quantization_config: Any = None,
    ) -> None:
        folder = fetch_model(model, revision=revision, source=model_source)
        self.pipeline = _load(folder, ("tokenizer", "text_encoder"), dtype, quantization_config)

    def process(self, request: Request) -> torch.Tensor:
        prompt = read_prompt(request)
        if "image" in prompt:
            raise InvalidRequest(
                "Stable Diffusion cannot use multi_modal_data.image. Leave it out."
            )
        if "prompt" not in prompt:
            raise InvalidRequest("Stable Diffusion needs a prompt")
        return encode_text(self.pipeline, prompt["prompt"]).cpu()


class Denoiser(RunnerStage):
    """Embeddings to latents, with requests at different steps in one batch."""

    output_type = "tensor"

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        model_source: str | None = None,
        dtype: str | torch.dtype | None = None,
        quantization_config: Any = None,
    ) -> None:
        folder = fetch_model(model, revision=revision, source=model_source)
        self.pipeline = _load(folder, ("unet", "scheduler"), dtype, quantization_config)
        vae = json.loads(Path(folder, "vae", "config.json").read_bytes())
        factor = 2 ** (len(vae["block_out_channels"]) - 1)
        self.pipeline.vae_scale_factor = factor
        self.pipeline.image_processor.register_to_config(vae_scale_factor=factor)
        self._runner = StepRunner(_FromEmbeddings(self.pipeline))


class _FromEmbeddings(StableDiffusion):
    def prompt_of(self, request: Request) -> dict[str, Any]:
        # The text has been encoded already. What remains is to check that each part has an effect.
        return {"prompt": "", "negative_prompt": request.prompt.get("negative_prompt")}

    def embed(self, request: Request, text: str, *, negative: bool) -> torch.Tensor:
        if negative and _NEGATIVE not in request.companions:
            raise InvalidRequest(
                "Guidance needs the negative prompt's embeddings. Give the text encoder "
                f"`prompt_expand_func: {__name__}:negative_prompt`, or set guidance_scale to 1."
            )
        embeddings = request.companions[_NEGATIVE] if negative else request.input
        width = self.unet.config.cross_attention_dim
        if not isinstance(embeddings, torch.Tensor) or embeddings.shape[::2] != (1, width):
            raise InvalidRequest(
                f"sd_denoiser reads sd_text_encoder's output: a tensor shaped (1, tokens, {width})"
            )
        return embeddings

    def finish(self, job: Job) -> Output:
        return Output(job.sample.cpu(), {"seed": job.seed})


class VaeDecoder(HubStage):
    """Latents to images, through the model's safety checker if it has one."""

    params_type = NoParams
    output_type = "image"

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        model_source: str | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> None:
        folder = fetch_model(model, revision=revision, source=model_source)
        self.pipeline = _load(folder, ("vae", "safety_checker", "feature_extractor"), dtype)

    def process(self, request: Request) -> Output:
        latents, channels = request.input, self.pipeline.vae.config.latent_channels
        if not isinstance(latents, torch.Tensor) or (latents.ndim, *latents.shape[1:2]) != (
            4,
            channels,
        ):
            raise InvalidRequest(
                f"sd_vae reads sd_denoiser's output: a tensor shaped (n, {channels}, height, width)"
            )
        return decode_latents(self.pipeline, latents, request.meta.get("seed", 0))


def _load(
    folder: str,
    components: Collection[str],
    dtype: str | torch.dtype | None,
    quantization_config: Any = None,
) -> Any:
    kind = read_index(folder).get("_class_name")
    if kind != "StableDiffusionPipeline":
        raise ConfigError(
            f"{folder} is a {kind}, and only a StableDiffusionPipeline runs as three stages. "
            "Use the diffusion stage for it."
        )
    return load_pipeline(
        folder, dtype=dtype, quantization_config=quantization_config, only=components
    )
