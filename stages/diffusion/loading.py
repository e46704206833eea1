"""Loads a diffusers pipeline, whole or in part, onto this worker's device."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from orchestrator import ConfigError, InvalidRequest

from ..checks import check_flag
from ..torch_setup import pick_device, pick_dtype, quantize
from ..variants import weights_variant

# Quantizing these would save little, and would change the pixels or the verdicts the most.
_NEVER_QUANTIZED = ("vae", "vqvae", "movq", "vocoder", "safety_checker")


def read_index(folder: str) -> dict[str, Any]:
    """The folder's `model_index.json`, which names the pipeline's class and its components."""
    path = Path(folder, "model_index.json")
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(
            f"{folder} is not a diffusers pipeline: it has no model_index.json. "
            "Give a model that DiffusionPipeline.from_pretrained loads."
        ) from None
    except ValueError as error:
        raise ConfigError(f"{path} is not JSON ({error}). Download the model again.") from None
    return index


def load_pipeline(
    folder: str,
    *,
    dtype: str | torch.dtype | None,
    trust_remote_code: bool = False,
    only: Collection[str] | None = None,
) -> Any:
    """The pipeline in `folder`, on the CPU. With `only`, its other components are never read."""
    check_flag("trust_remote_code", trust_remote_code)
    index = read_index(folder)
    options: dict[str, Any] = {"trust_remote_code": True} if trust_remote_code else {}
    components = [name for name, entry in index.items() if isinstance(entry, list)]
    wanted = (Path(folder, name) for name in components if only is None or name in only)
    options["variant"] = weights_variant(wanted)
    if only is not None:
        options |= {name: None for name in components if name not in only}
        if "safety_checker" not in only:
            options["requires_safety_checker"] = False  # The stage that makes the pixels has it.
    options["dtype"] = pick_dtype(dtype, pick_device())
    try:
        return DiffusionPipeline.from_pretrained(folder, **options)
    except (OSError, ValueError) as error:
        raise ConfigError(f"diffusers cannot load {folder}: {error}") from None


def place(pipe: Any, quantization_config: Any) -> None:
    """Moves a pipeline to this worker's device, and quantizes it if asked."""
    pipe.to(pick_device())
    if quantization_config is not None:
        modules = {k: v for k, v in modules_of(pipe).items() if k not in _NEVER_QUANTIZED}
        quantize(torch.nn.ModuleDict(modules), quantization_config)


def modules_of(pipe: Any) -> dict[str, torch.nn.Module]:
    """The components that have weights, by name."""
    return {name: part for name, part in vars(pipe).items() if isinstance(part, torch.nn.Module)}


def is_denoiser(component: str) -> bool:
    return component.startswith(("unet", "transformer"))


def main_denoiser(components: Collection[str]) -> str:
    """The component that weights and adapters are for, when they name none."""
    if found := sorted(filter(is_denoiser, components)):
        return found[0]
    raise InvalidRequest(
        "This model has no unet or transformer, so names must begin with one of its components: "
        f"{', '.join(components)}"
    )


def denoisers_of(pipe: Any) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in modules_of(pipe).items() if is_denoiser(name)}
