"""OpenAI's chat completions API as data: the request, the streamed answer and the faults."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import httpx
import msgspec

from orchestrator import InvalidRequest, Request, SamplingParams

from ..checks import refuse_adapters
from ..reasoning import ReasoningParser
from .messages import messages_to_send
from .structured import (
    StreamedToolCalls,
    ToolCallDelta,
    UnusableAnswer,
    structured_meta,
    with_portable_tools,
)

_UNSENDABLE = ("detokenize", "guidance_scale", "output_hidden_states", "prompt_logprobs")
_LONGEST_EVENT = 16 * 2**20
_LONGEST_ERROR = 2**16
# Reasons for which servers end an answer that the model had not finished. vLLM sends `abort` when
# it shuts down, and DeepSeek's API sends the last one.
_CUT_SHORT = re.compile(r"abort|error|cancel|insufficient_system_resource", re.IGNORECASE)
_THINK = "<think>"
_THINK_END = re.compile(r"(?<![`'\" ])</think>")  # After a quote or a space it is only mentioned.
_HINTS = {
    401: "Check api_key.",
    403: "Check api_key.",
    404: "Check model and base_url, which most often ends in /v1.",
}


class ServerFault(Exception):
    """An attempt failed. The message follows the server's address; `retryable` invites a retry."""

    def __init__(
        self,
        message: str,
        *,
        code: str = "stage_error",
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after


def request_body(
    request: Request, system_prompt: str | None, fixed: Mapping[str, Any]
) -> dict[str, Any]:
    """The JSON to post. The request's parameters win over `fixed`, where None drops a field."""
    messages = messages_to_send(request)
    if system_prompt and not any(each["role"] == "system" for each in messages):
        messages = [{"role": "system", "content": system_prompt}, *messages]
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    body = with_portable_tools({**body, **fixed, **_sampling(request.params)})
    return {name: value for name, value in body.items() if value is not None}


def _sampling(params: SamplingParams) -> dict[str, Any]:
    refuse_adapters(params, "The openai stage")
    # A field that was set is sent even at its default, since a server may have another default.
    body = {name: value for name, value in params.to_dict().items() if value is not None}
    defaults = vars(SamplingParams())
    for name in _UNSENDABLE:
        if body.pop(name, defaults[name]) != defaults[name]:
            raise InvalidRequest(f"The openai stage cannot send {name}. Leave it out.")
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": params.logprobs}
    if "top_k" in body:
        body["top_k"] = params.top_k or -1  # The one spelling of "off" that every server takes.
    if "repetition_penalty" in body:
        body["repeat_penalty"] = params.repetition_penalty  # llama.cpp's name for it.
    return body


class _ChoiceDelta(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class _Logprobs(msgspec.Struct):
    content: list[Any] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    delta: _ChoiceDelta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


class _StreamedChoice:
    """One choice of a response. Its reasoning may come in a field of its own, or between tags."""

    def __init__(self, template_opens_think: bool | None) -> None:
        self.texts: list[str] = []
        self.finish_reason: str | None = None
        self._template_opens_think = template_opens_think
        self._parser: ReasoningParser | None = None  # Made when the content begins.
        self._reasoning_field: list[str] = []
        self._logprobs: list[Any] = []
        self._calls = StreamedToolCalls()
        self._is_refusal = False
        self._structured: dict[str, Any] = {}

    def add(self, choice: _Choice) -> str:
        """Take in one event's part, and return what it adds to the answer."""
        if _CUT_SHORT.search(choice.finish_reason or ""):
            message = f"cut its answer short (finish_reason {choice.finish_reason!r:.40})"
            raise ServerFault(message, retryable=True)
        self.finish_reason = choice.finish_reason or self.finish_reason
        self._logprobs += (choice.logprobs and choice.logprobs.content) or ()
        delta = choice.delta or _ChoiceDelta()
        if reasoning := delta.reasoning or delta.reasoning_content:
            self._reasoning_field.append(reasoning)
        for call in delta.tool_calls or ():
            self._calls.add(call)
        self._is_refusal |= bool(delta.refusal)
        if not (content := delta.content or delta.refusal):
            return ""
        if self._parser is None:
            opened = self._template_opens_think
            opened = _closes_unopened(content) if opened is None else opened
            self._parser = ReasoningParser(_THINK if opened and not self._reasoning_field else None)
        self.texts.append(self._parser.push(content))
        return self.texts[-1]

    def finish(self, body: Mapping[str, Any]) -> str:
        """Check the answer against the request's body, and return the rest of its text."""
        rest = self._rest()
        # OpenAI's models may refuse in words, whatever form the answer was to have.
        if self._is_refusal and ("response_format" in body or "tools" in body):
            self.finish_reason = "content_filter"
        try:
            text = "".join(self.texts)
            self._structured = structured_meta(body, text, self._calls, self.finish_reason)
        except UnusableAnswer as error:
            raise ServerFault(str(error)) from None
        return rest

    def _rest(self) -> str:
        """The end of the answer, which was held back in case it became a tag."""
        if self._parser is None:
            return ""
        self.texts.append(self._parser.finish())
        unknown = self._template_opens_think is None and not self.has_reasoning
        if unknown and _closes_unopened("".join(self.texts)):
            raise ServerFault(
                "sent the model's reasoning as its answer: a </think> came with no <think>. Start "
                "the server with its reasoning parser, or set template_opens_think to true (to "
                "false, if that tag was part of the answer)."
            )
        return self.texts[-1]

    @property
    def has_reasoning(self) -> bool:
        return bool(self._reasoning_field or (self._parser and self._parser.found))

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning_field) + (self._parser.reasoning if self._parser else "")

    def notes(self) -> dict[str, Any]:
        extras = {"reasoning": self.reasoning, "logprobs": self._logprobs}
        present = {name: value for name, value in extras.items() if value}
        return {"finish_reason": self.finish_reason, **present, **self._structured}


def _closes_unopened(text: str) -> bool:
    """Whether the text ends a reasoning block that the server's chat template must have begun."""
    end = _THINK_END.search(text)
    return end is not None and _THINK not in text[: end.start()]


class StreamedResponse:
    """Puts together the `n` completions of one response from its events."""

    def __init__(self, body: Mapping[str, Any], template_opens_think: bool | None) -> None:
        self.has_tool_calls = False
        self._body = body
        self._n: int = body.get("n", 1)
        self._completions = defaultdict[int, _StreamedChoice](
            partial(_StreamedChoice, template_opens_think)
        )
        self._usage: dict[str, Any] | None = None

    @property
    def streamed(self) -> _StreamedChoice | None:
        """The first completion, once an event has named it."""
        return self._completions.get(0)

    def add(self, data: bytes) -> str:
        """Take in one event, and return what it adds to the first completion's text."""
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ServerFault(f"sent an event that is not a chat completion ({error})") from None
        if event.error:
            status = event.error.get("code") if isinstance(event.error, dict) else None
            raise _fault(status if isinstance(status, int) else 500, data, httpx.Headers())
        self._usage = event.usage or self._usage
        first = ""
        for choice in event.choices or ():
            text = self._completions[choice.index].add(choice)
            self.has_tool_calls |= bool(choice.delta and choice.delta.tool_calls)
            first += text if choice.index == 0 else ""
        return first

    def finish(self) -> str:
        """Check that the response is whole, and return the rest of the first completion's text."""
        reasons = [each.finish_reason for each in self._completions.values()]
        if not reasons or None in reasons:
            raise ServerFault("ended its answer before it was finished", retryable=True)
        if sorted(self._completions) != list(range(self._n)):
            message = f"gave {len(reasons)} completions for n={self._n}. Leave n out."
            raise ServerFault(message, code="invalid_request")
        rests = [self._completions[index].finish(self._body) for index in range(self._n)]
        return rests[0]

    def meta(self) -> dict[str, Any]:
        meta = self._completions[0].notes()
        if self._usage:
            meta["usage"] = self._usage
        if self._n > 1:
            meta["outputs"] = [
                {"text": "".join(each.texts), "token_ids": [], **each.notes()}
                for _, each in sorted(self._completions.items())
            ]
        return meta


async def read_events(response: httpx.Response) -> AsyncIterator[bytes]:
    """The data of each server-sent event, up to `[DONE]`."""
    kind = response.headers.get("content-type", "no content type")
    if not kind.lower().startswith("text/event-stream"):
        raise ServerFault(f"answered with {kind}, not a stream of events. Check base_url.")
    # httpx's own line reader also splits at characters such as U+2028, which JSON may hold.
    blocks = response.aiter_bytes()
    rest, data = b"", bytearray()
    async for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        if len(rest) + len(data) > _LONGEST_EVENT:
            raise ServerFault(f"sent an event of over {_LONGEST_EVENT >> 20} MiB")
        for line in lines:
            if line.startswith(b"data:"):
                data += line.removeprefix(b"data:")
            elif not line.strip() and data.strip() == b"[DONE]":
                # A connection can be used again only if its body was read to the end.
                with suppress(asyncio.TimeoutError, httpx.HTTPError):
                    await asyncio.wait_for(_drain(blocks), 0.1)
                return
            elif not line.strip() and data.strip():
                yield bytes(data)
                data.clear()


async def _drain(blocks: AsyncIterator[bytes]) -> None:
    async for _ in blocks:
        pass


async def fault_in(response: httpx.Response) -> ServerFault:
    """What a response with an error status means."""
    body = b""
    async for block in response.aiter_bytes():
        body += block
        if len(body) > _LONGEST_ERROR:
            break
    return _fault(response.status_code, body, response.headers)


def _fault(status: int, body: bytes, headers: httpx.Headers) -> ServerFault:
    retry_after = _retry_after(headers)
    hint = _HINTS.get(status, "Check base_url." if 300 <= status < 400 else "")
    if retry_after:
        hint = f"It asks for a wait of {retry_after:g} s."
    retryable = status in (408, 409, 429) or status >= 500
    return ServerFault(
        f"answered {status}: {_reason(body).rstrip('.') or 'no reason given'}. {hint}".strip(),
        code="invalid_request" if status in (400, 413, 422) else "stage_error",
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry"), retryable),
        retry_after=retry_after,
    )


def _reason(body: bytes) -> str:
    """The server's own words, on one line and with nothing that a terminal would act on."""
    reason: Any = body.decode(errors="replace")
    with suppress(ValueError):
        reason = json.loads(reason)
    for key in ("error", "message", "detail"):
        if isinstance(reason, dict):
            reason = reason.get(key, reason)
    return " ".join("".join(char if char.isprintable() else " " for char in str(reason)).split())


def _retry_after(headers: httpx.Headers) -> float | None:
    seconds = 0.0
    with suppress(KeyError, ValueError):
        seconds = parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000
    return seconds if seconds > 0 else None
