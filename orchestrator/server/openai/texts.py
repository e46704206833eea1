"""What chat and plain completions share: their sampling fields, usage and log-probabilities."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import msgspec

from orchestrator.server.http.body import Fields
from orchestrator.server.openai.builder import RequestBuilder

Meta = dict[str, Any]
# The last two are vLLM's, for an answer that is not whole.
_REASONS = ("stop", "length", "content_filter", "abort", "error")
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity.


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


def read_streaming(fields: Fields) -> tuple[bool, bool]:
    """Whether to stream, and whether the stream ends with its usage."""
    options = fields.take("stream_options", _StreamOptions, _StreamOptions())
    return fields.take("stream", bool, False), bool(options.include_usage)


def give_sampling(order: RequestBuilder, fields: Fields) -> None:
    """Clients send many fields at values that ask for nothing, which no stage need take."""
    for name in ("frequency_penalty", "presence_penalty"):
        # A 0 still reaches a stage that declares the field, since its default may be another.
        if (penalty := fields.take(name, float, None)) or order.declares(name):
            order.give(name, penalty)
    for name in ("reasoning_effort", "verbosity"):
        order.hint(name, fields.take(name, str, None))
    fields.unsupported(best_of=(1,))  # The completions route has taken it by now.
    order.give("stop", fields.take("stop", str | list[str], None) or None)
    order.give("max_tokens", fields.take("max_tokens", int, None))
    order.give("max_tokens", fields.take("max_completion_tokens", int, None))
    fields.drop("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction")


def envelope(prefix: str, kind: str, order: RequestBuilder) -> dict[str, Any]:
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
    """The entry of each token of the answer, in a chat's form."""
    for at, step in enumerate(meta.get("logprobs") or ()):
        # A step with a token is in that form already: another server made it.
        yield step if "token" in step else token_entry(meta, meta["token_ids"][at], step, top)


def token_entry(meta: Meta, chosen: int, step: dict[int, float] | None, top: int) -> dict[str, Any]:
    """One token with the `top` likeliest in its place. A prompt's first token has no `step`."""

    def entry(token: int) -> dict[str, Any]:
        text = meta.get("token_texts", {}).get(token, f"token_id:{token}")
        data = meta.get("token_bytes", {}).get(token) or [*text.encode()]
        logprob = max(step[token], _LEAST_LOGPROB) if step else None
        return {"token": text, "logprob": logprob, "bytes": data}

    likeliest = sorted(step, key=step.__getitem__, reverse=True)[:top] if step else []
    return {**entry(chosen), "top_logprobs": [*map(entry, likeliest)]}
