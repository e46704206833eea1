"""`/v1/chat/completions`: a conversation in; text, speech or pictures out."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.media.audio_formats import AUDIO_FORMATS, AudioEncoder, encode_audio
from orchestrator.media.encoding import image_url
from orchestrator.server.errors import invalid
from orchestrator.server.http.body import Count, Fields, fields_of
from orchestrator.server.http.responses import event_stream, json_response
from orchestrator.server.models import Model
from orchestrator.server.openai import texts
from orchestrator.server.openai.audio import give_voice
from orchestrator.server.openai.builder import RequestBuilder, find_model
from orchestrator.server.openai.parts import Part, Whole, collect
from orchestrator.server.pipeline_info import PipelineInfo
from orchestrator.server.transcripts import LIFETIME_S, Transcripts

_KINDS = ("text", "audio", "image")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_Messages = Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
_Modalities = Annotated[list[Literal["text", "audio", "image"]], msgspec.Meta(min_length=1)]


class _Speech(msgspec.Struct, forbid_unknown_fields=True):
    format: str | None = None
    voice: Any = None


async def chat(request: Request) -> Response:
    fields = fields_of(request)
    model = find_model(request, fields, lambda info: info.finals_giving("text"))
    asked = fields.take("modalities", _Modalities, None) or _usual_kind(model.info)
    kinds = {*asked, "text"} if _has_transcript(asked, model.info) else {*asked}
    order = RequestBuilder(request, model, [kind for kind in _KINDS if kind in kinds])
    copies, (streams, with_usage) = fields.take("n", Count, 1), texts.read_streaming(fields)
    form = "chat.completion.chunk" if streams else "chat.completion"
    answer = _Answer(
        texts.envelope("chatcmpl", form, order),
        copies,
        _read_logprobs(order, fields),
        _read_speech(order, fields, "pcm" if streams else "wav"),
        model.transcripts if "audio" in kinds else None,
    )
    _refuse_what_we_lack(fields)
    order.hint("store", fields.take("store", bool, None) or None)
    given = {"messages": _read_messages(fields, model)}
    given["negative_prompt"] = fields.take("negative_prompt", str, None)
    texts.give_sampling(order, fields)
    await order.give_rest(fields)
    parts = order.run([await order.prompt(given)], copies)
    if streams:
        return event_stream(answer.events(parts, with_usage))
    return json_response(await answer.whole(parts))


def _usual_kind(info: PipelineInfo) -> list[str]:
    return [next((kind for kind in _KINDS if info.finals_giving(kind)), "text")]


def _has_transcript(asked: list[str], info: PipelineInfo) -> bool:
    return "audio" in asked and any(stage.kind == "text" for stage in info.finals)


def _read_logprobs(order: RequestBuilder, fields: Fields) -> int | None:
    wanted, top = fields.take("logprobs", bool, False), fields.take("top_logprobs", int, 0)
    if top and not wanted:
        raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
    order.give("logprobs", top if wanted else None)
    return top if wanted else None


def _read_speech(order: RequestBuilder, fields: Fields, usual: str) -> str:
    speech = fields.take("audio", _Speech, None)
    if speech is None:
        return usual
    if "audio" not in order.targets:
        raise invalid('audio needs modalities to be ["text", "audio"].', "audio")
    name = "pcm" if speech.format == "pcm16" else speech.format or usual
    if name not in AUDIO_FORMATS:
        raise invalid(f"audio.format must be pcm16, {', '.join(AUDIO_FORMATS)}.", "audio.format")
    give_voice(order, speech.voice)
    return name


def _refuse_what_we_lack(fields: Fields) -> None:
    fields.unsupported(
        tools=([],),
        functions=([],),
        tool_choice=("none", "auto"),
        function_call=("none", "auto"),
        parallel_tool_calls=(True, False),
        response_format=({"type": "text"},),
        moderation=(),
        web_search_options=(),
    )


def _read_messages(fields: Fields, model: Model) -> list[dict[str, Any]]:
    """The messages, checked against OpenAI's schema. The engine normalizes them."""
    messages: list[dict[str, Any]] = fields.take("messages", _Messages)
    for at, message in enumerate(messages):
        _check_message(message, f"messages[{at}]", model.transcripts)
    is_language_model = any(
        stage.is_language_model for stage in model.info.stages if not stage.sources
    )
    if not is_language_model and all(message["role"] != "user" for message in messages):
        raise invalid("This model needs a message whose role is user.", "messages")
    return messages


def _check_message(message: dict[str, Any], where: str, transcripts: Transcripts) -> None:
    """A spoken answer that is quoted only by its id gets its transcript as its content."""
    if message.get("role") not in _ROLES:
        raise invalid(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    spoken, content = message.pop("audio", None), message.get("content")
    if isinstance(spoken, dict) and not content:
        content = spoken.get("transcript") or transcripts.get(str(spoken.get("id")))
        if content is None and "transcript" not in spoken:
            raise invalid(
                f"{where}.audio.id names no answer that this model has given in the last hour. "
                "Send the answer's transcript as the message's content.",
                f"{where}.audio.id",
            )
        content = message["content"] = content or ""
    if content is None and message["role"] == "assistant":
        content = "" if message.get("tool_calls") else message.get("refusal")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if not (isinstance(content, str) or is_parts):
        raise invalid(f"{where}.content must be text or a list of parts.", f"{where}.content")


@dataclass
class _Answer:
    envelope: dict[str, Any]
    copies: int
    top: int | None
    audio_format: str
    transcripts: Transcripts | None  # Where a spoken answer's text is kept. None if not spoken.

    async def whole(self, parts: AsyncGenerator[Part, None]) -> dict[str, Any]:
        found = await collect(parts)
        choices = []
        for index in range(self.copies):
            text, sound, images = (found[index, kind] for kind in _KINDS)
            message = {"role": "assistant", "content": text.joined(""), "refusal": None}
            if reasoning := _reasoning(text.meta):
                message["reasoning"] = reasoning
            self._remember(index, text.joined(""))
            if sound.values or images.values:
                message |= await asyncio.to_thread(self._media, index, text, sound, images)
            choices.append({"index": index, "message": message, **self._end(text.meta)})
        metas = [found[index, "text"].meta for index in range(self.copies)]
        return {**self.envelope, "choices": choices, "usage": texts.usage(metas, self.copies)}

    async def events(
        self, parts: AsyncGenerator[Part, None], with_usage: bool
    ) -> AsyncGenerator[dict[str, Any], None]:
        metas: list[texts.Meta] = [{} for _ in range(self.copies)]
        encoders = defaultdict[int, AudioEncoder](lambda: AudioEncoder(self.audio_format))
        envelope, begun = self.envelope | ({"usage": None} if with_usage else {}), set[int]()

        def chunk(index: int, delta: dict[str, Any], end: texts.Meta | None = None) -> Any:
            role = {} if index in begun else {"role": "assistant"}
            begun.add(index)
            ending = {"logprobs": None, "finish_reason": None} if end is None else self._end(end)
            return {**envelope, "choices": [{"index": index, "delta": role | delta, **ending}]}

        said = defaultdict[int, list[str]](list)
        try:
            async with aclosing(parts):
                async for part in parts:
                    for index in range(len(begun), part.index):  # Clients must meet them in order.
                        yield chunk(index, {})
                    if part.kind == "text":
                        sent, metas[part.index] = len(_reasoning(metas[part.index])), part.meta
                        if reasoning := _reasoning(part.meta)[sent:]:
                            yield chunk(part.index, {"reasoning": reasoning})
                        said[part.index] += part.values if self.transcripts else ()
                    for value in part.values:
                        yield chunk(part.index, await self._delta(part, value, encoders))
        finally:  # A client that interrupts an answer may still quote it.
            for index in begun:
                self._remember(index, "".join(said[index]))
        for index, meta in enumerate(metas):
            if index in encoders:
                rest = self._audio(index, encoders[index].finish(), expires=True)
                yield chunk(index, {"audio": rest})
            yield chunk(index, {}, meta)
        if with_usage:
            yield {**envelope, "choices": [], "usage": texts.usage(metas, self.copies)}

    async def _delta(
        self, part: Part, value: Any, encoders: dict[int, AudioEncoder]
    ) -> dict[str, Any]:
        if part.kind == "audio":
            data = await asyncio.to_thread(encoders[part.index].add, value)
            return {"audio": self._audio(part.index, data)}
        if part.kind == "image":
            return {"images": [await asyncio.to_thread(_image_part, value)]}
        spoken = {"audio": {"id": self._audio_id(part.index), "transcript": value}}
        return {"content": value, **(spoken if self.transcripts else {})}

    def _media(self, index: int, text: Whole, sound: Whole, images: Whole) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if sound.values:
            data = encode_audio(sound.joined(None), self.audio_format)
            found["audio"] = {**self._audio(index, data, True), "transcript": text.joined("")}
        if images.values:  # As parts of the content, which is where vLLM-Omni puts them.
            words = [{"type": "text", "text": text.joined("")}] if text.values else []
            found["content"] = [*map(_image_part, images.values), *words]
        return found

    def _audio(self, index: int, data: bytes, expires: bool = False) -> dict[str, Any]:
        expiry = {"expires_at": self.envelope["created"] + LIFETIME_S} if expires else {}
        return {"id": self._audio_id(index), "data": data, **expiry}

    def _remember(self, index: int, transcript: str) -> None:
        if self.transcripts is not None:
            self.transcripts.add(self._audio_id(index), transcript)

    def _audio_id(self, index: int) -> str:
        return f"audio_{self.envelope['id'].partition('-')[2]}_{index}"

    def _end(self, meta: texts.Meta) -> dict[str, Any]:
        logprobs = None if self.top is None else {"content": [*texts.logprobs(meta, self.top)]}
        return {"logprobs": logprobs, "finish_reason": texts.finish_reason(meta)}


def _reasoning(meta: texts.Meta) -> str:
    """All of the model's reasoning so far."""
    reasoning = meta.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def _image_part(image: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": image_url(image)}}
