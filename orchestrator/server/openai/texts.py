"""What chat and plain completions share: their sampling fields, usage and log-probabilities."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import msgspec

from orchestrator.server.http.body import Count
from orchestrator.server.openai.builder import OpenAIRequest, RequestBuilder

Meta = dict[str, Any]
# The last two are vLLM's, for an answer that was cut short.
_REASONS = ("stop", "length", "content_filter", "abort", "error")
_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity.


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class TextRequest(OpenAIRequest, kw_only=True):
    IGNORED = (
        *OpenAIRequest.IGNORED,
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    )

    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    negative_prompt: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None


async def set_text_params(builder: RequestBuilder, body: TextRequest) -> None:
    """Clients send many fields with values that ask for nothing, which no stage has to accept."""
    for name in ("frequency_penalty", "presence_penalty"):
        # A 0 still reaches a stage that declares the field, since its default may differ.
        if (penalty := getattr(body, name)) or builder.declares(name):
            builder.set_param(name, penalty)
    builder.hint("reasoning_effort", body.reasoning_effort)
    builder.hint("verbosity", body.verbosity)
    builder.set_param("stop", body.stop or None)
    builder.set_param("max_tokens", body.max_tokens)
    builder.set_param("max_tokens", body.max_completion_tokens)
    await builder.set_extra_params(body)


def envelope(prefix: str, kind: str, model: str) -> dict[str, Any]:
    """The fields that a response shares with each of its streamed chunks."""
    name = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def finish_reason(meta: Meta) -> str:
    if any(item.get("finish_reason") == "length" for item in _items(meta)):
        return "length"
    reason = meta.get("finish_reason")
    return reason if isinstance(reason, str) and reason in _REASONS else "stop"


def usage(metas: Sequence[Meta], copies: int) -> dict[str, int]:
    """A stage that reports no tokens counts as 0. The copies of a prompt count it once."""
    read = sum(_count(meta, "prompt_tokens", "prompt_token_ids") for meta in metas[::copies])
    written = sum(_count(meta, "completion_tokens", "token_ids") for meta in metas)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _count(meta: Meta, name: str, tokens: str) -> int:
    """A user's stage may put anything under these keys, which must not fail its answer."""
    if counted := sum(_count(item, name, tokens) for item in _items(meta)):
        return counted
    stated = meta["usage"] if isinstance(meta.get("usage"), dict) else meta
    if isinstance(count := stated.get(name), Integral):
        return int(count)
    with suppress(TypeError):
        return len(meta.get(tokens, ()))
    return 0


def _items(meta: Meta) -> list[Meta]:
    """The meta of each item, if the answer is a `for_each` stage's."""
    items = meta.get("items")
    return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []


def logprobs(meta: Meta, top: int) -> Iterator[dict[str, Any]]:
    """An entry for each token of the answer, in the chat route's format."""
    for at, step in enumerate(meta.get("logprobs") or ()):
        # A step with a "token" came from another OpenAI server, and has that format already.
        yield step if "token" in step else token_entry(meta, meta["token_ids"][at], step, top)


def token_entry(meta: Meta, chosen: int, step: dict[int, float] | None, top: int) -> dict[str, Any]:
    """One token with the `top` likeliest in its place. A prompt's first token has no `step`."""

    def entry(token: int) -> dict[str, Any]:
        text = meta.get("token_texts", {}).get(token, f"token_id:{token}")
        data = meta.get("token_bytes", {}).get(token) or [*text.encode()]
        logprob = max(step[token], _MIN_LOGPROB) if step else None
        return {"token": text, "logprob": logprob, "bytes": data}

    likeliest = sorted(step, key=step.__getitem__, reverse=True)[:top] if step else []
    return {**entry(chosen), "top_logprobs": [*map(entry, likeliest)]}
