"""`/v1/completions`: text is continued as it stands, with no chat template."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from orchestrator.server.errors import invalid
from orchestrator.server.http.body import Count, Fields, fields_of
from orchestrator.server.http.responses import event_stream, json_response
from orchestrator.server.openai import texts
from orchestrator.server.openai.builder import MOST_COPIES, RequestBuilder
from orchestrator.server.openai.parts import Part, collect


async def complete(request: Request) -> Response:
    fields = fields_of(request)
    order, given = RequestBuilder.of(request, fields, "text"), _prompts(fields.take("prompt", Any))
    copies, top = fields.take("n", Count, 1), fields.take("logprobs", int, None)
    (streams, with_usage), echoes = texts.read_streaming(fields), fields.take("echo", bool, False)
    candidates = _read_best_of(fields, copies, streams)
    fields.unsupported(suffix=("",))
    # With echo, a client may ask for no tokens, so as only to score its prompt.
    max_tokens = fields.take("max_tokens", int, None)
    prompt_only = echoes and max_tokens == 0
    order.give("max_tokens", 1 if prompt_only else max_tokens)
    order.give("logprobs", 0 if top is None and candidates > copies else top)
    echoes_ids = echoes and "prompt" not in given[0]
    if echoes_ids and streams:
        raise invalid("echo of token ids does not work with stream. Leave one out.", "echo")
    if echoes_ids or (echoes and top is not None):  # The stage then gives the tokens' texts too.
        order.give("prompt_logprobs", top or 0, "echo")
    negative = {"negative_prompt": fields.take("negative_prompt", str, None)}
    texts.give_sampling(order, fields)
    await order.give_rest(fields)
    parts = order.run([await order.prompt(each | negative) for each in given], candidates)
    answer = _Answer(
        texts.envelope("cmpl", "text_completion", order),
        [each.get("prompt") for each in given],
        copies,
        candidates,
        top,
        echoes,
        prompt_only,
    )
    if streams:
        return event_stream(answer.events(parts, with_usage))
    return json_response(await answer.whole(parts))


def _read_best_of(fields: Fields, copies: int, streams: bool) -> int:
    """How many completions to write for each prompt. The likeliest `n` of them are returned."""
    best_of: int = fields.take("best_of", Count, 1)
    if 1 < best_of < copies:
        raise invalid(f"best_of must be at least n, which is {copies}.", "best_of")
    if best_of > copies and streams:
        raise invalid("best_of above n does not work with stream. Leave one out.", "best_of")
    return max(best_of, copies)


def _prompts(given: Any) -> list[dict[str, Any]]:
    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(n) is int for n in value)

    listed = [given] if isinstance(given, str) or is_tokens(given) else given
    if isinstance(listed, list) and 0 < len(listed) <= MOST_COPIES:
        if all(isinstance(each, str) for each in listed):
            return [{"prompt": each, "chat_template": False} for each in listed]
        if all(map(is_tokens, listed)):
            return [{"prompt_token_ids": each} for each in listed]
    message = f"prompt must be text, token ids, or a list of up to {MOST_COPIES} of either."
    raise invalid(message, "prompt")


@dataclass
class _Answer:
    envelope: dict[str, Any]
    prompts: list[str | None]  # None for token ids.
    copies: int
    candidates: int
    top: int | None
    echoes: bool
    prompt_only: bool

    async def whole(self, parts: AsyncGenerator[Part, None]) -> dict[str, Any]:
        found = await collect(parts)
        wholes = [found[index, "text"] for index in range(len(self.prompts) * self.candidates)]
        choices: list[dict[str, Any]] = []
        for start in range(0, len(wholes), self.candidates):
            rivals = wholes[start : start + self.candidates]
            if self.candidates > self.copies:
                rivals.sort(key=lambda whole: _mean_logprob(whole.meta), reverse=True)
            for whole in rivals[: self.copies]:
                text = self._echo(len(choices), whole.meta) + self._shown(whole.joined(""))
                choices.append(self._choice(len(choices), text, whole.meta))
        usage = self._usage([whole.meta for whole in wholes])
        return {**self.envelope, "choices": choices, "usage": usage}

    async def events(
        self, parts: AsyncGenerator[Part, None], with_usage: bool
    ) -> AsyncGenerator[dict[str, Any], None]:
        metas: list[texts.Meta] = [{} for _ in range(len(self.prompts) * self.copies)]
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
        if with_usage:
            yield {**self.envelope, "choices": [], "usage": self._usage(metas)}

    def _shown(self, written: str) -> str:
        return "" if self.prompt_only else written

    def _echo(self, index: int, meta: texts.Meta) -> str:
        if not self.echoes:
            return ""
        if (text := self.prompts[index // self.copies]) is not None:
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
            logprobs = None if self.top is None else self._logprobs(index, end, self.top)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, meta: texts.Meta, top: int) -> dict[str, Any]:
        echoed = _prompt_entries(meta, top) if self.echoes else []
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
