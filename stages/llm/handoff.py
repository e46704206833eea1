"""The value that crosses from a prefill stage to a decode stage."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from torch import Tensor

from orchestrator import InvalidRequest, Output, SamplingParams

from .batcher import Prefix
from .model import LanguageModel
from .prompts import check_fits
from .sampler import check_tokens

_DEFAULTS = asdict(SamplingParams())


def pack(prefix: Prefix, params: SamplingParams) -> Output:
    value = {
        "token_ids": prefix.tokens,
        "kv": prefix.kv,
        "hidden_states": prefix.hidden,
        "params": {name: each for name, each in asdict(params).items() if each != _DEFAULTS[name]},
    }
    return Output(value, meta={"prompt_tokens": len(prefix.tokens)})


def unpack(value: Any, model: LanguageModel) -> Prefix:
    match value:
        case {
            "token_ids": [_, *_] as tokens,
            "kv": Tensor() | None as kv,
            "hidden_states": Tensor() | None as hidden,
            "params": dict(),
        }:
            prompt = check_tokens("The prompt", tokens, model.vocab_size)
            check_fits(model, prompt)
            return Prefix(prompt, kv, hidden)
    raise InvalidRequest(
        "llm_decode reads the output of an llm_prefill stage. Put one before it, or use llm."
    )


def check_params(value: dict[str, Any], params: SamplingParams) -> None:
    """Refuse what was set for the prefill stage alone, where it could have no effect."""
    own = asdict(params)
    for name, theirs in value["params"].items():
        if own.get(name) != theirs:
            raise InvalidRequest(
                f"{name} is {theirs!r} for the prefill stage, which picks no tokens, and "
                f"{own.get(name)!r} for the decode stage. Set it on the decode stage, or on both."
            )
