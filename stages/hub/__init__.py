"""Turns a model's name into a local folder, from Hugging Face, ModelScope or the disk."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from orchestrator import ConfigError, Stage

from .files import Selector, model_files

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class HubStage(Stage):
    """A stage whose `model`, `revision` and `model_source` arguments name what to download."""

    def __init_subclass__(cls) -> None:
        # A stage's module imports its libraries before it defines its class, so this is the one
        # moment that comes after those imports and before any loading, in every replica.
        super().__init_subclass__()
        for library in ("transformers", "diffusers"):
            if logging := sys.modules.get(f"{library}.utils.logging"):
                logging.disable_progress_bar()

    @classmethod
    def fetch_models(cls, engine_args: dict[str, Any]) -> dict[str, Any]:
        lora = engine_args.get("lora_path")
        if isinstance(lora, str) and _NAME.fullmatch(lora) and not os.path.exists(lora):
            engine_args = {**engine_args, "lora_path": fetch_model(lora)}
        if "model" not in engine_args:
            return engine_args
        folder = fetch_model(
            engine_args["model"],
            revision=engine_args.get("revision"),
            source=engine_args.get("model_source"),
        )
        return {**engine_args, "model": folder}


def fetch_model(
    model: str,
    *,
    revision: str | None = None,
    source: str | None = None,
    select: Selector = model_files,
) -> str:
    """A local folder that holds `model`, which is a folder already or a name on a hub.

    `select` chooses the files to download. By default those are the configs, the tokenizers and
    one format of weights.
    """
    if not isinstance(model, str | os.PathLike) or not model:
        raise ConfigError(f"model must be a name such as owner/model, or a folder, not {model!r}")
    if not isinstance(revision, str | None):
        raise ConfigError(f"revision must be text: put {revision!r} in quotes")
    source = _pick_source(source)
    model = os.fspath(model)
    path = os.path.abspath(os.path.expanduser(model))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise ConfigError(f"Model {model!r} is a file. Give the folder that holds the model.")
    if not _NAME.fullmatch(model):
        raise ConfigError(
            f"Model {model!r} is not a folder (looked for {path!r}). "
            "Mend the path, or give a name on the hub, such as owner/model."
        )
    # A hub's client is imported only for a model that needs it.
    if source == "modelscope":
        from .modelscope import fetch
    else:
        from .hugging_face import fetch
    return fetch(model, revision, select)


def _pick_source(source: str | None) -> str:
    if source is None:
        asked = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
        return "modelscope" if asked else "huggingface"
    if source not in ("huggingface", "modelscope"):
        raise ConfigError(f"model_source must be 'huggingface' or 'modelscope', not {source!r}")
    return source
