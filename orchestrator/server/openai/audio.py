"""`/v1/audio`: text to speech, and speech to text."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from math import ceil
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.media.admission import is_for_listening
from orchestrator.media.audio_formats import AUDIO_FORMATS, PCM_RATE, AudioEncoder, encode_audio
from orchestrator.server.errors import invalid
from orchestrator.server.http.body import Fields, Filled, Upload, fields_of
from orchestrator.server.http.responses import Streamed, event_stream, json_response
from orchestrator.server.openai.builder import RequestBuilder, find_model
from orchestrator.server.openai.parts import Part, cannot_serve, collect
from orchestrator.server.pipeline_info import PipelineInfo
from orchestrator.wire.merge import merge
from orchestrator.wire.values import Audio

_Speed = Annotated[float, msgspec.Meta(ge=0.25, le=4)]
_Temperature = Annotated[float, msgspec.Meta(ge=0, le=1)]
# A client has to name a voice. Any of OpenAI's stands for the pipeline's own.
_STOCK_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx"),
    *("sage", "shimmer", "verse", "default"),
)


async def speak(request: Request) -> Response:
    fields = fields_of(request)
    order = RequestBuilder.of(request, fields, "audio")
    text, name = fields.take("input", Filled), fields.choice("response_format", AUDIO_FORMATS)
    framing = fields.choice("stream_format", ("audio", "sse"))
    streams = fields.take("stream", bool, True)
    give_voice(order, fields.take("voice", Any, None))
    _give_speed(order, fields.take("speed", _Speed, None))
    order.hint("instructions", fields.take("instructions", str, None) or None)
    await order.give_rest(fields)
    parts = order.run([await order.prompt({"prompt": text})])
    media_type = AUDIO_FORMATS[name].media_type
    if framing == "sse":
        return event_stream(_speech_events(_encoded(parts, name)))
    if streams:
        return Streamed(_encoded(parts, name), media_type)
    whole = (await collect(parts))[0, "audio"]
    silence = Audio(np.zeros(0, np.float32), PCM_RATE)
    data = await asyncio.to_thread(lambda: encode_audio(whole.joined(silence), name))
    return Response(data, media_type=media_type)


def give_voice(order: RequestBuilder, voice: Any) -> None:
    voice = voice.get("id", voice) if isinstance(voice, dict) else voice
    if not isinstance(voice, str | None):
        raise invalid("voice must be a name.", "voice")
    if not order.declares("speaker"):
        if voice not in _STOCK_VOICES or (
            order.stages_for("voice") and not order.declares("voice")
        ):
            order.give("voice", voice)
    elif voice is not None and voice not in _STOCK_VOICES:
        order.give("speaker", voice)


def _give_speed(order: RequestBuilder, speed: float | None) -> None:
    if speed is not None and order.declares("length_scale"):
        order.give("length_scale", (order.value_of("length_scale") or 1) / speed)
    elif speed != 1 or order.stages_for("speed"):
        order.give("speed", speed)


async def _encoded(parts: AsyncGenerator[Part, None], name: str) -> AsyncGenerator[bytes, None]:
    encoder = AudioEncoder(name)
    async with aclosing(parts):
        async for part in parts:
            if part.last and part.values:  # It came whole, so its file can state its length.
                yield await asyncio.to_thread(encode_audio, merge(part.values), name)
                return
            for audio in part.values:
                if data := await asyncio.to_thread(encoder.add, audio):
                    yield data
    if data := encoder.finish():
        yield data


async def _speech_events(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(pieces):
        async for piece in pieces:
            yield {"type": "speech.audio.delta", "audio": piece}
    yield {"type": "speech.audio.done"}


async def translate(request: Request) -> Response:
    return await transcribe(request, "translate")


async def transcribe(request: Request, task: str | None = None) -> Response:
    fields = fields_of(request)
    model = find_model(request, fields, _transcribes)
    order = RequestBuilder(request, model, ["text"])
    if not _transcribes(model.info):
        raise cannot_serve(model.name, "it takes no speech to write down")
    if heard := [stage for stage in model.info.finals_giving("text") if stage.listens]:
        order.targets["text"] = heard[:1]  # What was said, and not a later stage's answer to it.
    upload, streams = fields.take("file", Upload), fields.take("stream", bool, False)
    form = fields.choice("response_format", ("json", "text", "verbose_json"))
    fields.unsupported(timestamp_granularities=([],), include=([],))
    order.give("task", task, "translation")
    _give_guidance(order, fields)
    await order.give_rest(fields)
    mono = is_for_listening(model.info.input_media)
    audio = await asyncio.to_thread(order.reader.media, "audio", upload.data, "file", mono=mono)
    parts, seconds = order.run([{"prompt": audio}]), len(audio.samples) / audio.sample_rate
    if streams:
        return event_stream(_transcript_events(parts))
    text = (await collect(parts))[0, "text"].joined("")
    if form == "text":
        return Response(f"{text}\n", media_type="text/plain")
    found = {"text": text, "usage": {"type": "duration", "seconds": ceil(seconds)}}
    if form == "verbose_json":
        language = "english" if task else order.value_of("language") or "unknown"
        found |= {"task": task or "transcribe", "language": language, "duration": seconds}
    return json_response(found)


def _give_guidance(order: RequestBuilder, fields: Fields) -> None:
    """The fields that help a recogniser along. A transcript is valid without them."""
    temperature = fields.take("temperature", _Temperature, None)
    if order.declares("decoding_temperature"):
        order.give("decoding_temperature", temperature, "temperature")
    elif temperature or order.stages_for("temperature"):
        order.hint("temperature", temperature)

    language = fields.take("language", str, None) or None
    languages = fields.take("languages", list[str], None) or None
    if languages and len(languages) == 1 and not order.declares("languages"):
        language, languages = language or languages[0], None
    order.hint("language", language)
    order.hint("languages", languages)

    prompt = fields.take("prompt", str, None) or None
    keywords = fields.take("keywords", list[str], None) or None
    if keywords and order.declares("prompt") and not order.declares("keywords"):
        # Whisper spells a word as its prompt does.
        prompt, keywords = " ".join(filter(None, [f"{', '.join(keywords)}.", prompt])), None
    order.hint("prompt", prompt)
    order.hint("keywords", keywords)

    strategy = fields.take("chunking_strategy", Any, None)
    order.hint("chunking_strategy", None if strategy == "auto" else strategy)
    for name in ("known_speaker_names", "known_speaker_references"):
        order.hint(name, fields.take(name, list[str], None) or None)


def _transcribes(info: PipelineInfo) -> bool:
    """A language model would answer what was said, where it could hear at all."""
    first = [stage for stage in info.upstream(info.finals_giving("text")) if not stage.sources]
    return any(not stage.is_language_model for stage in first)


async def _transcript_events(parts: AsyncGenerator[Part, None]) -> AsyncGenerator[Any, None]:
    said = []
    async with aclosing(parts):
        async for part in parts:
            for text in filter(None, part.values):
                said.append(text)
                yield {"type": "transcript.text.delta", "delta": text}
    yield {"type": "transcript.text.done", "text": "".join(said)}
