"""The `openai` stage: chat completions, streamed from any server that speaks OpenAI's API.

The HTTP calls run on an event loop in a thread of their own. Each leaves its text in a short queue
and writes to a socket that the worker waits on; `step` only empties the queues. A paused request's
queue fills, its call stops reading, and TCP holds the server back.
"""

from __future__ import annotations

import asyncio
import random
import socket
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import httpx

from orchestrator import (
    ConfigError,
    InvalidRequest,
    Output,
    Request,
    RequestFailed,
    SamplingParams,
    StepEvent,
    StepStage,
)

from ..chats import Messages, prompt_of
from ..checks import check_flag
from ..reasoning import first_chunk, still_reasoning
from .protocol import ServerFault, StreamedResponse, fault_in, read_events, request_body

_QUEUE_LENGTH = 32
_CONNECT_TIMEOUT_S = 10.0
_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 8.0
_LONGEST_RETRY_AFTER_S = 60.0
_RESERVED = ("messages", "model", "n", "stream", "tools")
_CONVERSATION = "omni_run.openai.conversation"  # A key of `request.session`.


@dataclass
class _HttpCall:
    """The state of one request that the worker's thread and the HTTP thread share."""

    body: dict[str, Any]
    said: list[str] = field(default_factory=list)  # What was streamed, if there is a session.
    texts: deque[str] = field(default_factory=deque)
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_QUEUE_LENGTH))
    begun: bool = False  # Once text may have reached a reader, a retry would repeat it.
    alive: bool = False  # Reasoning or a tool call, and no text, has arrived since the last step.
    reasoning: str = ""  # All of it, until it has gone out with the first text.
    result: Future[StreamedResponse] = field(init=False)


class OpenAI(StepStage):
    """Streams text from the chat completions endpoint under `base_url`."""

    output_type = "text"
    params_type = SamplingParams
    max_batch_size = 64

    def __init__(
        self,
        base_url: str,
        model: str,
        api_key: str | None = None,
        system_prompt: str | None = None,
        timeout: float = 600.0,
        max_retries: int = 2,
        extra_body: Mapping[str, Any] | None = None,
        template_opens_think: bool | None = None,
    ) -> None:
        self._url = _endpoint(base_url)
        self._key = _checked_key(api_key)
        _check_arguments(model, system_prompt, timeout, max_retries, extra_body)
        if template_opens_think is not None:
            check_flag("template_opens_think", template_opens_think)
        self._template_opens_think = template_opens_think
        self._fixed = {"model": model, **(extra_body or {})}
        self._system_prompt = system_prompt
        self._timeout = timeout
        self._max_retries = max_retries
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT_S)),
            limits=httpx.Limits(max_connections=None),  # `max_batch_size` is the limit.
        )
        self._calls: dict[Request, _HttpCall] = {}
        self._wakeups, self._waker = socket.socketpair()
        self._wakeups.setblocking(False)
        self._waker.setblocking(False)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="openai", daemon=True)
        self._thread.start()

    def wake_fd(self) -> int:
        return self._wakeups.fileno()

    def add(self, request: Request) -> None:
        body = request_body(request, self._system_prompt, self._fixed)
        history = request.session and request.session.get(_CONVERSATION)
        if history and prompt_of(request).get("messages") is None:
            body["messages"] = [*history, body["messages"][-1]]
        try:
            post = self._client.build_request("POST", self._url, json=body)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"The request cannot be sent as JSON: {error}") from None
        call = self._calls[request] = _HttpCall(body)
        call.result = asyncio.run_coroutine_threadsafe(self._complete(call, post), self._loop)
        call.result.add_done_callback(lambda _: self._wake())

    def step(self) -> list[StepEvent]:
        with suppress(BlockingIOError):
            while self._wakeups.recv(4096):
                pass
        events = []
        for request, call in list(self._calls.items()):
            if request.paused:
                continue
            ended = call.result.done()  # Asked first, so that no text can arrive unseen after it.
            if count := len(call.texts):
                text = "".join(call.texts.popleft() for _ in range(count))
                events.append(request.chunk(first_chunk(text, call.reasoning)))
                call.reasoning = ""
                call.said.append(text)
                self._loop.call_soon_threadsafe(_release, call.room, count)
            elif call.alive:
                call.alive = False
                events.append(request.chunk(still_reasoning()))
            if ended:
                del self._calls[request]
                events.append(self._last_event(request, call))
        return events

    def abort(self, request: Request) -> None:
        if call := self._calls.pop(request, None):
            call.result.cancel()  # Closes the connection, which is how this API cancels.
            if call.said:
                _remember(request, call)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._wakeups.close()
        self._waker.close()

    def _last_event(self, request: Request, call: _HttpCall) -> StepEvent:
        try:
            answer = call.result.result()
        except ServerFault as fault:
            # Servers quote a wrong key back, and an address can hold a password.
            address = self._url.copy_with(username=None, password=None, query=None)
            message = f"{address} {fault}"
            message = (message.replace(self._key, "***") if self._key else message)[:600]
            if fault.code == "invalid_request":
                return request.fail(InvalidRequest(message))
            return request.fail(RequestFailed(fault.code, message))
        meta = answer.meta()
        stopped_early = meta["finish_reason"] == "stop" and "reasoning" in meta and not call.begun
        if stopped_early and request.params.stop:
            reason = "The server applied stop to the model's reasoning, so no answer came."
            return request.fail(InvalidRequest(f"{reason} Leave stop out."))
        messages = _remember(request, call, meta.get("tool_calls"))
        if request.params.tools:
            meta["messages"] = deepcopy(messages)
        return request.done(Output(None if call.begun else "", meta=meta))

    def _wake(self) -> None:
        with suppress(BlockingIOError):  # A full socket is readable already.
            self._waker.send(b"\0")

    async def _complete(self, call: _HttpCall, post: httpx.Request) -> StreamedResponse:
        retries = 0
        while True:
            try:
                return await self._attempt(call, post)
            except ServerFault as fault:
                backoff = min(_FIRST_BACKOFF_S * 2 ** min(retries, 8), _LONGEST_BACKOFF_S)
                wait = fault.retry_after or backoff * random.uniform(0.75, 1)
                spent = retries == self._max_retries or wait > _LONGEST_RETRY_AFTER_S
                if call.begun or not fault.retryable or spent:
                    raise
            retries += 1
            await asyncio.sleep(wait)

    async def _attempt(self, call: _HttpCall, post: httpx.Request) -> StreamedResponse:
        try:
            response = await self._client.send(post, stream=True)
            try:
                return await self._read(
                    call, response, StreamedResponse(call.body, self._template_opens_think)
                )
            finally:
                await response.aclose()
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = str(error) or "no answer"
            message = f"cannot be reached ({cause}). Check base_url, and that the server is up."
            raise ServerFault(message, retryable=True) from None
        except httpx.TimeoutException:
            message = f"was silent for {self._timeout:g} s. If it needs longer, raise `timeout`."
            raise ServerFault(message, code="timeout", retryable=True) from None
        except httpx.HTTPError as error:
            message = f"broke off its answer ({str(error) or type(error).__name__})"
            raise ServerFault(message, retryable=True) from None

    async def _read(
        self, call: _HttpCall, response: httpx.Response, answer: StreamedResponse
    ) -> StreamedResponse:
        if not response.is_success:
            raise await fault_in(response)
        async for event in read_events(response):
            await self._queue(call, answer.add(event), answer)
        await self._queue(call, answer.finish(), answer)
        return answer

    async def _queue(self, call: _HttpCall, text: str, answer: StreamedResponse) -> None:
        if not call.begun and answer.streamed and answer.streamed.has_reasoning:
            call.reasoning = answer.streamed.reasoning if text else ""
            call.alive = not text
        elif answer.has_tool_calls:
            call.alive = not text
        if text:
            await call.room.acquire()
            call.begun = True
            call.texts.append(text)
        if text or call.alive:
            self._wake()

    async def _shut_down(self) -> None:
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await self._client.aclose()
        await self._loop.shutdown_asyncgens()


def _remember(request: Request, call: _HttpCall, tool_calls: list[Any] | None = None) -> Messages:
    """The chat with its answer. It becomes the session's conversation, if there is a session."""
    calls = {"tool_calls": deepcopy(tool_calls)} if tool_calls else {}
    answer = {"role": "assistant", "content": "".join(call.said), **calls}
    messages = [*call.body["messages"], answer]
    if request.session is not None:
        request.session[_CONVERSATION] = messages
    return messages


def _release(room: asyncio.Semaphore, count: int) -> None:
    for _ in range(count):
        room.release()


def _endpoint(base_url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, TypeError):
        url = httpx.URL(base_url)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url.copy_with(path=f"{url.path.rstrip('/')}/chat/completions")
    raise ConfigError("base_url must be a web address, such as http://127.0.0.1:8000/v1")


def _checked_key(api_key: object) -> str:
    key = "" if api_key is None else str(api_key).strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("api_key holds a line break or a character that is not ASCII")
    return key


def _check_arguments(
    model: object, system_prompt: object, timeout: object, max_retries: object, extra_body: object
) -> None:
    if not isinstance(model, str):
        raise ConfigError(f"model must be the model's name on the server, not {model!r}")
    if not isinstance(system_prompt, str | None):
        raise ConfigError(f"system_prompt must be text, not {system_prompt!r}")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ConfigError(f"max_retries must be a whole number, 0 or more, not {max_retries!r}")
    if not isinstance(extra_body, Mapping | None):
        raise ConfigError("extra_body must be a mapping of fields to add to each request")
    if reserved := [name for name in _RESERVED if name in (extra_body or ())]:
        raise ConfigError(f"extra_body cannot set {reserved[0]!r}. Remove it.")
