"""Reads a LoRA for a pipeline from peft's folders, or from a file that diffusers can load.

diffusers knows many trainers' names for layers, and their ways to state an alpha. So it loads such
a file itself, through peft, into weightless copies of the models, and we then extract the adapter.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from orchestrator import InvalidRequest

from ..lora.layers import Lora, fit, read_peft
from ..weights import LOADING
from .loading import is_denoiser, main_denoiser
from .meta_models import weightless_copy

_NAME = "loaded"
_PEFT_CONFIG = "adapter_config.json"
_USUAL_FILE = "pytorch_lora_weights.safetensors"
_VARIANTS = {"dora_scale": "DoRA", "lora_magnitude": "DoRA", "lokr_": "LoKr", "hada_": "LoHa"}

Models = Mapping[str, torch.nn.Module]


def read_lora(location: str, pipe: Any, folder: str, models: Models) -> Lora:
    """`pipe` came from `folder`. `models` has stand-ins for those that it was loaded without."""
    path = Path(location)
    parts = _from_peft(path, models) or _from_diffusers(_only_file(path), pipe, folder, models)
    return Lora({layer: delta for part in parts for layer, delta in part.deltas.items()})


def _from_peft(path: Path, models: Models) -> list[Lora]:
    """A peft folder adapts one model: the component it is named after, or else the denoiser."""
    if path.name == "adapter_model.safetensors":
        path = path.parent
    if (path / _PEFT_CONFIG).is_file():
        homes = {path.name if path.name in models else main_denoiser(models): path}
    else:
        homes = {name: path / name for name in models}
    return [
        read_peft(str(home), models[name])
        for name, home in homes.items()
        if (home / _PEFT_CONFIG).is_file()
    ]


def _from_diffusers(file: Path, pipe: Any, folder: str, models: Models) -> list[Lora]:
    from peft import LoraConfig

    try:
        state = load_file(file)
        for sign, variant in _VARIANTS.items():
            if any(sign in key for key in state):
                raise ValueError(f"it is a {variant} adapter, and only plain LoRA is supported")
        with LOADING:  # peft, too, patches torch for as long as it loads.
            copies = {
                name: weightless_copy(model, Path(folder, name))
                for name, model in models.items()
                if name in _loadable(pipe) or is_denoiser(name)
            }
            _inject(file, state, pipe, copies)
            extracted = {name: _extract(model) for name, model in copies.items()}
    except Exception as error:  # Each trainer's format has a converter, with errors of its own.
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise InvalidRequest(f"diffusers cannot load {file}: {reason}") from None
    given, used = sum(each.ndim > 1 for each in state.values()), sum(map(len, extracted.values()))
    if used < given or not used:  # diffusers would only warn.
        raise InvalidRequest(
            f"{given - used} of the {given} matrices in {file} are not LoRA weights of this "
            f"model's {' or '.join(extracted)}. Was it trained on another model?"
        )
    config = LoraConfig(lora_alpha=1)
    return [fit(models[name], each, config) for name, each in extracted.items() if each]


def _loadable(pipe: Any) -> Collection[str]:
    return getattr(pipe, "_lora_loadable_modules", ())  # Some pipelines load none.


def _inject(file: Path, state: dict[str, torch.Tensor], pipe: Any, models: dict[str, Any]) -> None:
    """Has diffusers put the adapter into `models`, which take the place of `pipe`'s own."""
    with safe_open(file, "pt") as opened:
        metadata = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "null"))
    options = {"adapter_name": _NAME, "low_cpu_mem_usage": True}
    heads = {key.partition(".")[0] for key in state}
    denoiser = models[main_denoiser(models)]
    if heads <= dict(denoiser.named_children()).keys():  # As its `save_lora_adapter` writes.
        denoiser.load_lora_adapter(state, prefix=None, metadata=metadata, **options)
    elif _loadable(pipe):
        shell = copy.copy(pipe)
        vars(shell).update(models)
        shell.load_lora_weights(str(file.parent), weight_name=file.name, **options)
    for name in filter(is_denoiser, heads.intersection(models)):
        if "peft_config" not in vars(models[name]):  # Passed over, as Wan's second expert is.
            models[name].load_lora_adapter(state, prefix=name, metadata=metadata, **options)


def _only_file(path: Path) -> Path:
    if (path / _USUAL_FILE).is_file():
        return path / _USUAL_FILE
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if len(files) > 1:
        raise InvalidRequest(f"{path} holds several files. Give one, such as {files[0]}.")
    if not files or files[0].suffix != ".safetensors":
        raise InvalidRequest(f"{path} must be a .safetensors file, or a folder that holds one.")
    return files[0]


def _extract(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The adapter that peft has put into `model`, scaled to suit an alpha of 1."""
    from peft.tuners.lora import LoraLayer

    state = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and _NAME in layer.lora_A:
            down, up = (dict(each[_NAME].state_dict()) for each in (layer.lora_A, layer.lora_B))
            if down["weight"].is_meta or up["weight"].is_meta:
                raise ValueError(f"it lacks weights of the right shape for {name}")
            if "bias" in up and up["bias"].any():
                raise ValueError(f"it has a bias for {name}, and only plain LoRA is supported")
            factor = layer.scaling[_NAME] * len(down["weight"])
            state[f"{name}.lora_A.weight"] = down["weight"]
            state[f"{name}.lora_B.weight"] = up["weight"].float() * factor
    return state
