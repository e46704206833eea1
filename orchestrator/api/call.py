"""One call of `generate` or `stream`: its prompts become requests, and their events outputs.

All of it runs on the caller's thread, so encoding and copying never hold up the engine's loop.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from numbers import Real
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, cast

from orchestrator.api.feeders import Feeder
from orchestrator.api.front import Front
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.connectors.reader import NO_LEASES, read, unpack
from orchestrator.connectors.writers import INLINE
from orchestrator.errors import InvalidRequest, RequestFailed
from orchestrator.media.admission import media_in
from orchestrator.media.prompts import MEDIA_KEYS, top_level_media, with_media, with_paths_as_text
from orchestrator.scheduler.interface import (
    EncodedValue,
    RequestEvent,
    SessionHandle,
    StreamSubmission,
    Submission,
)
from orchestrator.wire.chat import MEDIA, is_chat, last_user_text, normalize_chat
from orchestrator.wire.codec import CodecError, decode
from orchestrator.wire.merge import check_joinable, type_of
from orchestrator.wire.messages import ACK_STEP, Chunks, Payload, chunk_units
from orchestrator.wire.values import Output

if TYPE_CHECKING:
    import asyncio

_LAST = 2**31  # An error's place among its request's outputs.
_FOREVER_S = 1e12
_STREAMS = (Iterator, AsyncIterator)


class Sink(Protocol):
    def push(self, events: list[RequestEvent]) -> None:
        """Called on the engine's thread. It must not block."""


class Call:
    def __init__(
        self,
        front: Front,
        sink: Sink,
        params: Any,
        modalities: Any,
        timeout: float | None,
        priority: float,
        wants_chunks: bool = False,
        session: SessionHandle | None = None,
    ) -> None:
        self.live: dict[
            Submission, int
        ] = {}  # Submitted and not seen to end, with its prompt's size.
        self.live_bytes = 0
        self.front = front
        self.engine = front._engine
        front._check_awake()
        check_timeout(timeout)
        if type(priority) is not int and not is_number(priority):
            raise InvalidRequest(f"priority must be a number, not {priority!r}")
        self._sink = sink
        self._pack = front._connector.pack
        self._name = next(front._call_names)
        self._packed: tuple[Payload | None, ...] = (None,) * len(front._stages)
        if params is not None:
            self._packed = self._with_params(params)
        self._modalities = modalities
        self._plan = front._finals_for(modalities)
        self._timeout = None if timeout is None or timeout > _FOREVER_S else float(timeout)
        self._priority = priority
        self.wants_chunks = wants_chunks
        self.keeps_chunks = True  # For the `value` of its outputs.
        self.chunk_bytes = 0
        self._session = session
        self._streams: dict[int, tuple[list[Any], dict[str, Any]]] = {}  # By position.
        self._unacknowledged = 0

    # Prompts in.

    def request(
        self,
        prompt: Any,
        index: int,
        request_id: str | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Submission | None:
        """The request to submit for a prompt; or None for a bad one, which has had its error."""
        request = (StreamSubmission if self.wants_chunks else Submission)(
            request_id or f"{index}_{self._name}",
            index,
            None,
            self._plan,
            self._packed,
            self._sink,
            monotonic(),
            self._priority,
            self._timeout,
            self.wants_chunks,
            loop is not None,
            self._session,
            prompt if type(prompt) is str else None,
        )
        self.live[request] = 0
        try:
            if request.text is None:
                prompt = self._tailor(request, prompt, loop)
                if kinds := media_in(prompt):
                    self.front._check_media(kinds, request.finals)
            payload, leases = self._pack(prompt, "prompt")
        except Exception as error:  # Reading a user's object may run its code.
            request.sink, failure = None, RequestFailed("invalid_request", _refusal(error))
            self._sink.push(
                [RequestEvent(request, "error", request.born, last=True, error=failure)]
            )
            self.engine.post(lambda now: self.engine.recorder.count_invalid())
            return None
        size = self.live[request] = payload.size if payload.buffers else len(payload.header)
        self.live_bytes += size
        request.prompt = EncodedValue(payload, size, leases)
        return request

    def _tailor(
        self, request: Submission, prompt: Any, loop: asyncio.AbstractEventLoop | None
    ) -> Any:
        """Apply what the prompt says of itself, and return what is to be sent of it."""
        if not isinstance(prompt, dict):
            if not isinstance(prompt, _STREAMS):
                return prompt
            prompt = {"prompt": prompt}
        if not MEDIA_KEYS.isdisjoint(prompt):
            prompt = with_media(prompt, top_level_media(prompt))
        if "messages" in prompt and is_chat(prompt["messages"]):
            prompt = self._chat_prompt(prompt)
        if MEDIA in prompt:
            prompt = with_paths_as_text(prompt)
        if isinstance(given := prompt.get("prompt"), str):
            request.text = given
        if (own := prompt.get("sampling_params")) is not None:
            request.params = self._with_params(own)
        modalities = prompt.get("modalities")
        streamed = request.text is None and isinstance(given, _STREAMS)
        if streamed or modalities is not None:
            modalities = self._modalities if modalities is None else modalities
            request.finals, request.streamed = self.front._finals_for(modalities), streamed
        if streamed:
            Feeder(self.engine, self.front._connector, request, cast(Any, given), loop)
            return {key: value for key, value in prompt.items() if key != "prompt"}
        return prompt

    def _chat_prompt(self, given: dict[str, Any]) -> dict[str, Any]:
        """The normalized chat. Its `prompt` quotes the user, for stages that read only text."""
        chat = normalize_chat(given)
        if "prompt" in chat:  # It is not text, but the next turn as sound, for example.
            return chat
        if self.front._only_listens and "audio" not in media_in(chat):
            raise InvalidRequest("This model listens, so its prompt must hold audio.")
        if self.front._first_listens:  # Such a stage may take text for the path of a sound file.
            return {"prompt": "", **chat}
        if self.front._first_converses and chat["messages"][-1]["role"] != "user":
            return chat  # A language model would take the user's earlier words for a new turn.
        return {"prompt": last_user_text(chat["messages"]), **chat}

    def _with_params(self, given: Any) -> tuple[Payload | None, ...]:
        """The call's parameters for each stage, with these laid over them."""
        pairs = zip(self._packed, self.front._sorter.sort(given), strict=True)
        merged = [{**unpack(packed), **own} if packed else own for packed, own in pairs]
        try:
            return tuple(INLINE.pack(each, "params")[0] if each else None for each in merged)
        except CodecError as error:
            raise InvalidRequest(str(error)) from None

    def abort(self) -> None:
        """Abort whatever has not ended."""
        if self.live:
            requests, self.live, scheduler = list(self.live), {}, self.engine.scheduler
            self.engine.post(lambda now: [*map(scheduler.abort, requests)])

    # Outputs out.

    def output(self, event: RequestEvent) -> OmniRequestOutput | None:
        request = event.request
        if request not in self.live:
            return None
        if event.kind == "refused":
            del self.live[request]
            raise InvalidRequest(f"the request id {request.id!r} is in use. Choose another.")
        if request.aborted and event.last and event.error is None:  # Its stages had finished.
            event.kind, event.error = "error", RequestFailed("aborted", "the request was aborted")
        try:
            output = self._output(event)
        except (CodecError, ValueError) as error:
            spec = self.front._stages[event.position]
            message = f"{spec.label}: its output can't be read: {error}"
            output = self._failure(event, RequestFailed("stage_error", message, spec.stage_id))
            self.engine.post(lambda now: self.engine.scheduler.abort(request))
            event.last = True
        event.result = None  # Its slots go back now.
        if event.last:
            self.live_bytes -= self.live.pop(request)
        return output

    def _output(self, event: RequestEvent) -> OmniRequestOutput | None:
        kind, result = event.kind, event.result
        if kind == "output":
            if result is None:
                return self._new(event, None, None)
            payload = result.value
            if type(payload) is not Payload or payload.buffers or self._streams:
                return self._from_parts(event, result)
            value = decode(payload.header, ())
            if type(value) is Output:
                return self._new(event, value.value, _public(value.meta))
            return self._new(event, value, None)
        if kind in ("chunk", "progress"):
            return None if event.request.aborted else self._partial(event)
        return None if event.error is None else self._failure(event, event.error)

    def _from_parts(self, event: RequestEvent, result: EncodedValue) -> OmniRequestOutput | None:
        """An output that has buffers or items, or that may end a stream."""
        if event.request.aborted and isinstance(result.value, Chunks) and self.wants_chunks:
            return None  # Some of its chunks may have been dropped.
        if self._streams.get(event.position, ((),))[0]:
            return self._end_of_stream(event, result)
        whole = read_result(result)
        return self._new(event, whole.value, _public(whole.meta))

    def _partial(self, event: RequestEvent) -> OmniRequestOutput:
        chunks, meta = self._streams.setdefault(event.position, ([], {}))
        if event.result is None:
            done, total = event.done, event.total
            output = self._new(event, None, {**meta, "progress": {"done": done, "total": total}})
            output.final_output_type = self.front._types[event.position]
            self._unacknowledged += 1
        else:
            chunk = read_result(event.result)
            if chunks:
                check_joinable(chunks[0], chunk.value)
            if self.keeps_chunks or not chunks:  # The first shows what the others must be like.
                chunks.append(chunk.value)
            self.chunk_bytes += event.result.size
            meta.update(_public(chunk.meta))
            output = self._new(event, chunk.value, dict(meta))
            output.delta = chunk.value
            self._unacknowledged += chunk_units(event.result.size)
        output.finished = False
        if chunks:
            output._chunks, output._count = chunks, len(chunks)
        if self._unacknowledged >= ACK_STEP:
            units, self._unacknowledged = self._unacknowledged, 0
            self.engine.post(lambda now: self.engine.scheduler.on_chunks_read(event.request, units))
        return output

    def _end_of_stream(self, event: RequestEvent, result: EncodedValue) -> OmniRequestOutput:
        chunks, meta = self._streams.pop(event.position)
        if isinstance(result.value, Chunks) and result.value.notes is not None:
            meta.update(
                _public(read_result(EncodedValue(result.value.notes, 0, result.leases)).meta)
            )
        output = self._new(event, chunks[0], meta)
        output._chunks, output._count = chunks, len(chunks)
        return output

    def _new(
        self, event: RequestEvent, value: Any, meta: dict[str, Any] | None
    ) -> OmniRequestOutput:
        position = event.position
        return OmniRequestOutput(
            event,
            self.front._stages,
            position,
            self.front._types[position] or ("text" if type(value) is str else type_of(value)),
            value,
            meta,
        )

    def _failure(self, event: RequestEvent, error: RequestFailed) -> OmniRequestOutput:
        output = OmniRequestOutput(event, self.front._stages, -1, None, None, {})
        output.stage_id, output._position, output.error = error.stage_id, _LAST, error
        return output


def _refusal(error: Exception) -> str:
    if isinstance(error, InvalidRequest | CodecError):
        return str(error)
    return f"reading the prompt raised {type(error).__name__}: {error}"


def check_timeout(timeout: Any) -> None:
    if timeout is not None and not (is_number(timeout) and timeout >= 0):
        raise InvalidRequest(f"timeout must be a number of seconds, not {timeout!r}")


def read_result(result: EncodedValue) -> Output:
    leases = {lease.offset: lease for lease in result.leases} if result.leases else NO_LEASES
    return read(result.value, leases, copy=True)


def _public(meta: dict[str, Any]) -> dict[str, Any]:
    """Keys that start with an underscore are for the next stages alone."""
    return {k: v for k, v in meta.items() if not (isinstance(k, str) and k.startswith("_"))}


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and value == value
