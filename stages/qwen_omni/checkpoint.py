"""Loads one of a checkpoint's three parts, and opens no file that holds only the others."""

from __future__ import annotations

import json
import logging
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig

from orchestrator import ConfigError

from ..checks import check_flag
from ..hub import fetch_model

DEFAULT_MODEL = "Qwen/Qwen2.5-Omni-7B"
DEFAULT_SPEAKER = "Chelsie"
_SPEAKERS = "spk_dict.pt"


@dataclass(frozen=True)
class Speaker:
    bos_token: int  # In the thinker's vocabulary. Its embedding tells the talker whose voice it is.
    conditioning: Tensor
    reference_mel: Tensor


class Checkpoint:
    """A folder laid out as the published Qwen2.5-Omni models are."""

    def __init__(
        self, model: str, revision: str | None, source: str | None, trust_remote_code: bool
    ) -> None:
        check_flag("trust_remote_code", trust_remote_code)
        self.folder = Path(fetch_model(model, revision=revision, source=source))
        if self.read_json("config.json").get("model_type") != "qwen2_5_omni":
            raise ConfigError(
                f"{self.folder} is not a Qwen2.5-Omni model: its config.json lacks model_type "
                f"qwen2_5_omni. Give a model such as {DEFAULT_MODEL}."
            )
        self.config = _load_config(self.folder, trust_remote_code)

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(name, error) from None

    def load(self, part: str, model_class: Any, config: Any, dtype: torch.dtype) -> Any:
        """The model whose weights are stored under `part`, on the CPU."""
        weights = self._read_weights(f"{part}.")
        if not weights:
            raise ConfigError(
                f"{self.folder} has no {part} weights. Give a whole model, such as "
                f"{DEFAULT_MODEL}, or leave this stage out of the pipeline."
            )
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            output_loading_info=True,
        )
        # transformers would carry on, with random numbers in their place.
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(
                f"{self.folder} lacks {len(missing)} of the {part}'s weights, such as "
                f"{missing[0]}. Give a whole model that was not saved quantized."
            )
        return model.eval()

    def generation_config(self) -> Any:
        """What generation_config.json holds, if there is one. Qwen's own sets nothing."""
        name = "generation_config.json"
        return self.read_json(name) if (self.folder / name).exists() else {}

    def speakers(self, *, required: bool) -> dict[str, Speaker]:
        path = self.folder / _SPEAKERS
        if not required and not path.exists():
            return {}
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise self._damaged(_SPEAKERS, error) from None
        return {
            name: Speaker(int(voice["bos_token"]), voice["cond"].float(), voice["ref_mel"].float())
            for name, voice in stored.items()
        }

    def _read_weights(self, prefix: str) -> dict[str, Tensor]:
        def wanted(name: str) -> bool:
            # The published files hold rotary frequencies, which transformers computes instead.
            return name.startswith(prefix) and not name.endswith(".inv_freq")

        shards = {"model.safetensors"}
        if not (self.folder / "model.safetensors").exists():
            homes = self.read_json("model.safetensors.index.json")["weight_map"]
            shards = {shard for name, shard in homes.items() if wanted(name)}
        weights = {}
        for shard in sorted(shards):
            try:
                with safe_open(self.folder / shard, framework="pt") as file:
                    for name in filter(wanted, file.keys()):
                        weights[name.removeprefix(prefix)] = file.get_tensor(name)
            except (OSError, SafetensorError) as error:
                raise self._damaged(shard, error) from None
        return weights

    def _damaged(self, name: str, error: Exception) -> ConfigError:
        fault = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
        return ConfigError(
            f"{self.folder / name} {fault}. Download the model again, or give a whole one, "
            f"such as {DEFAULT_MODEL}."
        )


def _load_config(folder: Path, trust_remote_code: bool) -> Any:
    # The talker's config names text tokens, and transformers warns that they are no speech codes.
    def is_relevant(record: logging.LogRecord) -> bool:
        return "within the vocabulary" not in record.getMessage()

    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(is_relevant)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    finally:
        logger.removeFilter(is_relevant)
