"""What chat and plain completions share: their sampling fields, usage and log-probabilities."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import msgspec

from orchestrator.server.fields import Fields
from orchestrator.server.orders import Order

Meta = dict[str, Any]
_REASONS = ("stop", "length", "content_filter")
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity.


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


def read_streaming(fields: Fields) -> tuple[bool, bool]:
    """Whether to stream, and whether the stream ends with its usage."""
    options = fields.take("stream_options", _StreamOptions, _StreamOptions())
    return fields.take("stream", bool, False), bool(options.include_usage)


def give_sampling(order: Order, fields: Fields) -> None:
    """Clients send many fields at values that ask for nothing, which no stage need take."""
    for name in ("frequency_penalty", "presence_penalty"):
        order.give(name, fields.take(name, float, None) or None)
    order.give("stop", fields.take("stop", str | list[str], None) or None)
    order.give("max_tokens", fields.take("max_tokens", int, None))
    order.give("max_tokens", fields.take("max_completion_tokens", int, None))
    fields.drop("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction")


def envelope(prefix: str, kind: str, order: Order) -> dict[str, Any]:
    name = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": order.model.name}


def finish_reason(meta: Meta) -> str:
    reason = meta.get("finish_reason")
    return reason if isinstance(reason, str) and reason in _REASONS else "stop"


def usage(metas: Sequence[Meta], copies: int) -> dict[str, int]:
    """A stage that reports no tokens counts as 0. Copies share their prompt."""
    read = sum(_count(meta, "prompt_tokens", "prompt_token_ids") for meta in metas[::copies])
    written = sum(_count(meta, "completion_tokens", "token_ids") for meta in metas)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _count(meta: Meta, name: str, tokens: str) -> int:
    """A user's stage may keep anything under these names, and its answer is good all the same."""
    stated = meta["usage"] if isinstance(meta.get("usage"), dict) else meta
    if isinstance(count := stated.get(name), Integral):
        return int(count)
    with suppress(TypeError):
        return len(meta.get(tokens, ()))
    return 0


def logprobs(meta: Meta, top: int) -> Iterator[dict[str, Any]]:
    """Each token's entry, in a chat's form."""
    texts = meta.get("token_texts", {})

    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = texts.get(token, f"token_id:{token}")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": [*text.encode()]}

    for at, step in enumerate(meta.get("logprobs") or ()):
        if "token" in step:  # Another server made it.
            yield step
            continue
        likeliest = sorted(step.items(), key=lambda pair: -pair[1])[:top]
        chosen = meta["token_ids"][at]
        yield {**entry(chosen, step[chosen]), "top_logprobs": [entry(*each) for each in likeliest]}
