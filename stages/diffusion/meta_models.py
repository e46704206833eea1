"""Copies of a pipeline's models that have the same layers and shapes, and take no memory.

An adapter is first loaded into such a copy, so that a bad one never touches a real model. In a
pipeline that is split into stages, meta-device copies also stand in for the models that the other
stages hold, so that every stage accepts and refuses the same adapters and weights.
"""

from __future__ import annotations

import importlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from diffusers import pipelines
from diffusers.loaders.peft import PeftAdapterMixin
from diffusers.models.modeling_utils import ModelMixin

from ..weights import LOADING
from .loading import read_index


def unloaded_models(pipe: Any, folder: str) -> dict[str, torch.nn.Module]:
    """On the meta device, the models in `folder` that `pipe` was loaded without."""
    models = {}
    for name, entry in read_index(folder).items():
        if vars(pipe).get(name, ...) is None and Path(folder, name, "config.json").is_file():
            library, kind = entry
            with suppress(ModuleNotFoundError):  # A safety checker's library is its pipeline.
                library = importlib.import_module(f"{pipelines.__name__}.{library}").__name__
            if kind is not None:
                found = getattr(importlib.import_module(library), kind)
                with LOADING:
                    models[name] = _on_meta(found, Path(folder, name))
    return models


def weightless_copy(model: torch.nn.Module, folder: Path) -> Any:
    """A model like `model`, built from `folder`'s config, whose tensors are views of one zero."""
    kind = type(model)
    if issubclass(kind, ModelMixin) and not issubclass(kind, PeftAdapterMixin):
        kind = type(kind.__name__, (kind, PeftAdapterMixin), {})  # The unconditional UNet.
    # Not left on the meta device, where peft would move an adapter's weights too.
    return _on_meta(kind, folder)._apply(lambda t: torch.zeros((), dtype=t.dtype).expand(t.shape))


def _on_meta(kind: Any, folder: Path) -> Any:
    with torch.device("meta"):
        if issubclass(kind, ModelMixin):
            return kind.from_config(kind.load_config(folder))
        return kind(kind.config_class.from_pretrained(folder))
