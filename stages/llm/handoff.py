"""The value that crosses from a prefill stage to a decode stage."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from torch import Tensor

from orchestrator import InvalidRequest, Output, SamplingParams

from ..adapters import Mix
from .batcher import Prefix
from .model import LanguageModel
from .prompts import check_fits
from .sampler import check_tokens

_DEFAULTS = asdict(SamplingParams())


def pack(prefix: Prefix, params: SamplingParams, model: LanguageModel, mix: Mix) -> Output:
    value = {
        "token_ids": prefix.tokens,
        "kv": prefix.kv,
        "hidden_states": prefix.hidden,
        "is_chat": prefix.is_chat,
        "source": prefix.source,
        "maker": _maker(model, mix),
        "params": {name: each for name, each in asdict(params).items() if each != _DEFAULTS[name]},
    }
    meta = {"prompt_tokens": len(prefix.tokens), "weights_version": model.weights.version}
    return Output(value, meta=meta)


def _maker(model: LanguageModel, mix: Mix) -> list[Any]:
    """What a cache depends on, besides its tokens."""
    adapters = [[each.request.lora_int_id, each.request.lora_path, scale] for each, scale in mix]
    return [model.weights.version, adapters]


def unpack(value: Any, model: LanguageModel, mix: Mix) -> Prefix:
    """The prompt. Its cache is left out if the weights or the stack changed on its way here."""
    match value:
        case {
            "token_ids": [_, *_] as tokens,
            "kv": Tensor() | None as kv,
            "hidden_states": Tensor() | None as hidden,
            "is_chat": bool() as is_chat,
            "maker": maker,
            "params": dict(),
        }:
            prompt = check_tokens("The prompt", tokens, model.vocab_size)
            check_fits(model, prompt)
            if maker != _maker(model, mix):
                return Prefix(prompt, is_chat=is_chat)
            return Prefix(prompt, kv, hidden, is_chat)
    raise InvalidRequest(
        "llm_decode reads the output of an llm_prefill stage. Put one before it, or use llm."
    )


def check_params(value: dict[str, Any], params: SamplingParams) -> None:
    """Refuse what was set for the prefill stage alone, where it could have no effect."""
    own = asdict(params)
    for name in ("lora_request", "lora_scale"):
        if value["params"].get(name) != own[name]:
            raise InvalidRequest(
                f"{name} differs between the prefill and decode stages. Give both the same."
            )
    for name, theirs in value["params"].items():
        if own.get(name) != theirs:
            raise InvalidRequest(
                f"{name} is {theirs!r} for the prefill stage, which picks no tokens, and "
                f"{own.get(name)!r} for the decode stage. Set it on the decode stage, or on both."
            )
