"""`/v1/completions`: continues a text as it is, with no chat template."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import accumulate
from statistics import fmean
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response

from orchestrator.server.errors import invalid
from orchestrator.server.http.body import Count, parse_request
from orchestrator.server.http.responses import event_stream, json_response
from orchestrator.server.openai import texts
from orchestrator.server.openai.builder import MAX_RESULTS, RequestBuilder
from orchestrator.server.openai.parts import Parts, collect


class CompletionRequest(texts.TextRequest):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"suffix": ("",)}

    prompt: Any
    logprobs: int | None = None
    echo: bool = False
    best_of: Count = 1


async def create_completion(request: Request) -> Response:
    body = await parse_request(request, CompletionRequest)
    builder, prompts = RequestBuilder.for_output(request, body, "text"), _prompts(body.prompt)
    if 1 < body.best_of < body.n:
        raise invalid(f"best_of must be at least n, which is {body.n}.", "best_of")
    if body.best_of > body.n and body.stream:
        raise invalid("best_of above n does not work with stream. Leave one out.", "best_of")
    echoes_ids = body.echo and "prompt" not in prompts[0]
    if echoes_ids and body.stream:
        raise invalid("echo of token ids does not work with stream. Leave one out.", "echo")
    serializer = _CompletionSerializer(body, builder.model.name, prompts)
    if serializer.prompt_only:
        body.max_tokens = 1  # A stage must write a token, which the response leaves out.
    top = body.logprobs
    builder.set_param("logprobs", 0 if top is None and body.best_of > body.n else top)
    if echoes_ids or (body.echo and top is not None):  # The stage then gives the tokens' texts too.
        builder.set_param("prompt_logprobs", top or 0, "echo")
    await texts.set_text_params(builder, body)
    negative = {"negative_prompt": body.negative_prompt}
    parts = await builder.run([each | negative for each in prompts], serializer.candidates)
    if body.stream:
        return event_stream(serializer.events(parts))
    return json_response(await serializer.response(parts))


def _prompts(given: Any) -> list[dict[str, Any]]:
    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(n) is int for n in value)

    listed = [given] if isinstance(given, str) or is_tokens(given) else given
    if isinstance(listed, list) and 0 < len(listed) <= MAX_RESULTS:
        if all(isinstance(each, str) for each in listed):
            return [{"prompt": each, "chat_template": False} for each in listed]
        if all(map(is_tokens, listed)):
            return [{"prompt_token_ids": each} for each in listed]
    message = f"prompt must be text, token ids, or a list of up to {MAX_RESULTS} of either."
    raise invalid(message, "prompt")


class _CompletionSerializer:
    """Writes the pipeline's outputs as a `text_completion`, or as a stream of them."""

    def __init__(self, body: CompletionRequest, model: str, prompts: list[dict[str, Any]]) -> None:
        self.envelope = texts.envelope("cmpl", "text_completion", model)
        self.body = body
        self.prompts: list[str | None] = [each.get("prompt") for each in prompts]  # None for ids.
        self.candidates = max(body.best_of, body.n)  # For each prompt. The likeliest n are sent.
        self.prompt_only = body.echo and body.max_tokens == 0  # The client only scores its prompt.

    async def response(self, parts: Parts) -> dict[str, Any]:
        found = await collect(parts)
        outputs = [found[index, "text"] for index in range(len(self.prompts) * self.candidates)]
        choices: list[dict[str, Any]] = []
        for start in range(0, len(outputs), self.candidates):
            candidates = outputs[start : start + self.candidates]
            if self.candidates > self.body.n:
                candidates.sort(key=lambda output: _mean_logprob(output.meta), reverse=True)
            for output in candidates[: self.body.n]:
                text = self._echo(len(choices), output.meta) + self._shown(output.joined(""))
                choices.append(self._choice(len(choices), text, output.meta))
        usage = self._usage([output.meta for output in outputs])
        return {**self.envelope, "choices": choices, "usage": usage}

    async def events(self, parts: Parts) -> AsyncGenerator[dict[str, Any], None]:
        metas: list[texts.Meta] = [{} for _ in range(len(self.prompts) * self.body.n)]
        echoes = {index: self._echo(index, {}) for index in range(len(metas))}

        def event(index: int, text: str, end: texts.Meta | None) -> dict[str, Any]:
            choice = self._choice(index, echoes.pop(index, "") + self._shown(text), end)
            return {**self.envelope, "choices": [choice]}

        async with aclosing(parts):
            async for part in parts:
                if part.kind == "text":
                    metas[part.index] = part.meta
                for text in part.values:
                    yield event(part.index, text, None)
        for index, meta in enumerate(metas):
            yield event(index, "", meta)
        if self.body.stream_options.include_usage:
            yield {**self.envelope, "choices": [], "usage": self._usage(metas)}

    def _shown(self, written: str) -> str:
        return "" if self.prompt_only else written

    def _echo(self, index: int, meta: texts.Meta) -> str:
        if not self.body.echo:
            return ""
        if (text := self.prompts[index // self.body.n]) is not None:
            return text
        data = b"".join(map(_bytes_of, _prompt_entries(meta, 0)))
        return data.decode(errors="replace")

    def _usage(self, metas: list[texts.Meta]) -> dict[str, int]:
        usage = texts.usage(metas, self.candidates)
        if self.prompt_only:
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage

    def _choice(self, index: int, text: str, end: texts.Meta | None) -> dict[str, Any]:
        reason = logprobs = None
        if end is not None:
            reason = "length" if self.prompt_only else texts.finish_reason(end)
            if self.body.logprobs is not None:
                logprobs = self._logprobs(index, end, self.body.logprobs)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, meta: texts.Meta, top: int) -> dict[str, Any]:
        echoed = _prompt_entries(meta, top) if self.body.echo else []
        entries = [*echoed, *(() if self.prompt_only else texts.logprobs(meta, top))]
        offsets = [0, *accumulate(map(_characters_in, entries))]
        # A tokenizer may begin a prompt with tokens, such as BOS, that its text does not have.
        added = offsets[len(echoed)] - len(self._echo(index, meta))
        return {
            "tokens": [*map(_token_name, entries)],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                None
                if entry["logprob"] is None
                else {_token_name(each): each["logprob"] for each in entry["top_logprobs"]}
                for entry in entries
            ],
            "text_offset": [max(0, offset - added) for offset in offsets[:-1]],
        }


def _prompt_entries(meta: texts.Meta, top: int) -> list[dict[str, Any]]:
    if "prompt_logprobs" not in meta:
        message = "This model does not report its prompt's tokens: echo needs text and no logprobs."
        raise invalid(message, "echo")
    steps = zip(meta["prompt_token_ids"], meta["prompt_logprobs"], strict=True)
    return [texts.token_entry(meta, token, step, top) for token, step in steps]


def _mean_logprob(meta: texts.Meta) -> float:
    if not (logprobs := [entry["logprob"] for entry in texts.logprobs(meta, 0)]):
        raise invalid("best_of needs a model that reports logprobs. Leave it out.", "best_of")
    return fmean(logprobs)


def _bytes_of(entry: dict[str, Any]) -> bytes:
    return bytes(entry.get("bytes") or entry["token"].encode())


def _characters_in(entry: dict[str, Any]) -> int:
    """How many characters begin in a token: its bytes other than UTF-8's continuation bytes."""
    return sum(byte >> 6 != 0b10 for byte in _bytes_of(entry))


def _token_name(entry: dict[str, Any]) -> str:
    """A token's text. One that holds a part of a character is named by its bytes, as by OpenAI."""
    data = _bytes_of(entry)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
