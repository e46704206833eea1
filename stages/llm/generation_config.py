"""What a model's `generation_config.json` says of its end tokens and sampling defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator import ConfigError, InvalidRequest, SamplingParams

# The keys that vLLM reads as defaults, and our names for them.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int]
    sampling: Mapping[str, Any]

    @classmethod
    def read(cls, config: Mapping[str, Any], tokenizer: Any) -> GenerationDefaults:
        """From the contents of `generation_config.json`.

        The tokenizer's end token counts too: a fine-tuned model often ends its turns with that
        one, while the file still names its base model's.
        """
        named = config.get("eos_token_id")
        ends = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
        sampling = {
            ours: config[key] for key, ours in _SAMPLING_KEYS.items() if config.get(key) is not None
        }
        try:
            SamplingParams(**sampling)
        except InvalidRequest as error:
            raise ConfigError(
                f"In the model's generation_config.json, {error}. Correct or remove that key."
            ) from None
        return cls(frozenset(ends - {None}), sampling)

    def apply(self, params: SamplingParams) -> SamplingParams:
        """`params`, with the model's defaults for the fields that nobody has set."""
        defaults = dict(self.sampling)
        if "max_tokens" in defaults:
            defaults["max_tokens"] = max(defaults["max_tokens"], params.min_tokens)
        return SamplingParams(**(defaults | params.to_dict())) if defaults else params
