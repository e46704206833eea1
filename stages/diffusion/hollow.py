"""Copies of a pipeline's models that have its layers and shapes, and take no memory.

Adapters are tried on these, so a bad one never touches a real model. They also stand for the
models of a stage's siblings, so that all the stages of a split pipeline refuse the same things.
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


def absent_models(pipe: Any, folder: str) -> dict[str, torch.nn.Module]:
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


def hollow(model: torch.nn.Module, folder: Path) -> Any:
    """A new one of `model`'s kind from `folder`'s config, whose tensors each repeat one zero."""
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
