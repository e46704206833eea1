"""Turns a session's outputs into messages to its client. Encoding runs off the event loop."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.errors import RequestFailed
from orchestrator.media.encoding import channels_of, pcm
from orchestrator.server.payloads.values import DeltaTracker, to_json_async
from orchestrator.server.sessions.video_stream import VideoStreamEncoder
from orchestrator.wire.values import Audio, Video

Send = Callable[..., Awaitable[None]]
"""Takes a message's type, and its other members as keywords."""

_MAX_MEDIA_BYTES = 2**18  # In one message. Many clients refuse a message over 1 MiB.
# Threads of their own, so that long encodes do not hold up other clients' prompts and sound.
_VIDEO_THREADS = ThreadPoolExecutor(4, "omni-video")
_T = TypeVar("_T")


class OutputSerializer:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._encoders: dict[int | None, VideoStreamEncoder] = {}  # By stage id.
        self._frames = Counter[int | None]()  # In this step, by stage id.
        self._deltas = DeltaTracker()
        self._step = 0

    def begin(self, step: int) -> None:
        self._step, self._deltas = step, DeltaTracker()
        self._frames.clear()

    async def send_output(self, output: OmniRequestOutput) -> None:
        """Raises if the output is a failure."""
        if output.dropped is not None:
            await self._emit("dropped", output.stage_id, reason=output.dropped)
            return
        if output.kept:  # A type of its own, so that no client joins it to the answer.
            value, meta = await to_json_async((output.value, output.meta))
            await self._emit("kept", output.stage_id, value=value, meta=meta)
            return
        if (value := self._deltas.new_value(output)) is not None:
            await self._value(value, output)
        elif not output.finished and "progress" in output.meta:
            await self._emit("progress", output.stage_id, **output.meta["progress"])
        if output.finished:
            await self._emit("finished", output.stage_id, meta=await to_json_async(output.meta))

    async def end_videos(self) -> None:
        for stage in list(self._encoders):
            await self._end_video(stage)

    async def _emit(self, kind: str, stage: int | None, **members: Any) -> None:
        await self._send(kind, step=self._step, stage_id=stage, **members)

    async def _value(self, value: Any, output: OmniRequestOutput) -> None:
        if isinstance(value, str):
            await self._emit("text", output.stage_id, text=value)
        elif isinstance(value, Audio):
            await self._audio(value, output.stage_id)
        elif isinstance(value, Video):
            await self._video(value, output.stage_id, _overlap(output))
        else:
            await self._emit("value", output.stage_id, value=await to_json_async(value))

    async def _audio(self, audio: Audio, stage: int | None) -> None:
        channels = channels_of(audio)
        count = _MAX_MEDIA_BYTES // (2 * channels)
        for at in range(0, len(audio.samples), count):
            data = await asyncio.to_thread(pcm, audio.samples[at : at + count])
            rate = audio.sample_rate
            await self._emit("audio", stage, sample_rate=rate, channels=channels, data=data)

    async def _video(self, video: Video, stage: int | None, overlap: int) -> None:
        # The overlap counts from the start of the step, which may come in several chunks.
        overlap = max(overlap - self._frames[stage], 0)
        self._frames[stage] += len(video.frames)
        if not video.frames[overlap:].size:
            return
        if stage in self._encoders and not self._encoders[stage].fits(video):
            await self._end_video(stage)
        # The encoder leaves the dict while it works, so that one which fails is never reused.
        if (encoder := self._encoders.pop(stage, None)) is None:
            encoder = await _encode(VideoStreamEncoder, video)
            await self._emit("video_start", stage, media_type=encoder.media_type)
            await self._fragments(encoder.header, encoder, stage)
        await self._fragments(await _encode(encoder.add, video, overlap), encoder, stage)
        self._encoders[stage] = encoder

    async def _end_video(self, stage: int | None) -> None:
        encoder = self._encoders.pop(stage)
        await self._fragments(await _encode(encoder.finish), encoder, stage)
        await self._emit("video_end", stage, seconds=encoder.seconds)

    async def _fragments(self, data: bytes, encoder: VideoStreamEncoder, stage: int | None) -> None:
        for at in range(0, len(data), _MAX_MEDIA_BYTES):
            await self._emit(
                "video", stage, data=data[at : at + _MAX_MEDIA_BYTES], seconds=encoder.seconds
            )


async def _encode(work: Callable[..., _T], *arguments: Any) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_VIDEO_THREADS, work, *arguments)


def _overlap(output: OmniRequestOutput) -> int:
    count = output.meta.get("overlap_frames", 0)
    if not isinstance(count, int | np.integer) or count < 0:
        message = f"stage {output.stage_id}: overlap_frames must be a count, not {count!r:.40}"
        raise RequestFailed("stage_error", message, output.stage_id)
    return int(count)
