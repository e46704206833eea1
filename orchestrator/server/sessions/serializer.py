"""A session's outputs as the messages that its client gets. All encoding is off the event loop."""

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
from orchestrator.server.openai.parts import News
from orchestrator.server.payloads.values import to_json_async
from orchestrator.server.sessions.video_stream import VideoStreamEncoder
from orchestrator.wire.values import Audio, Video

Send = Callable[..., Awaitable[None]]
"""Takes a message's type, and its other members as keywords."""

_PIECE = 2**18  # Bytes of media in one message. Many clients take no message over 1 MiB.
# Threads of their own, so that long encodes do not hold up other clients' prompts and sound.
_ENCODERS = ThreadPoolExecutor(4, "omni-video")
_T = TypeVar("_T")


class OutputSerializer:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._movies: dict[int | None, VideoStreamEncoder] = {}  # By stage, as is the next.
        self._frames = Counter[int | None]()
        self._news = News()
        self._step = 0

    def begin(self, step: int) -> None:
        self._step, self._news = step, News()
        self._frames.clear()

    async def show(self, output: OmniRequestOutput) -> None:
        """A failure raises."""
        if (value := self._news.of(output)) is not None:
            await self._value(value, output)
        elif not output.finished and "progress" in output.meta:
            await self._tell("progress", output.stage_id, **output.meta["progress"])
        if output.finished:
            await self._tell("finished", output.stage_id, meta=await to_json_async(output.meta))

    async def end_videos(self) -> None:
        for stage in list(self._movies):
            await self._end_video(stage)

    async def _tell(self, kind: str, stage: int | None, **members: Any) -> None:
        await self._send(kind, step=self._step, stage_id=stage, **members)

    async def _value(self, value: Any, output: OmniRequestOutput) -> None:
        if isinstance(value, str):
            await self._tell("text", output.stage_id, text=value)
        elif isinstance(value, Audio):
            await self._audio(value, output.stage_id)
        elif isinstance(value, Video):
            await self._video(value, output.stage_id, _overlap(output))
        else:
            await self._tell("value", output.stage_id, value=await to_json_async(value))

    async def _audio(self, audio: Audio, stage: int | None) -> None:
        channels = channels_of(audio)
        count = _PIECE // (2 * channels)
        for at in range(0, len(audio.samples), count):
            data = await asyncio.to_thread(pcm, audio.samples[at : at + count])
            rate = audio.sample_rate
            await self._tell("audio", stage, sample_rate=rate, channels=channels, data=data)

    async def _video(self, video: Video, stage: int | None, overlap: int) -> None:
        # The overlap counts from the start of the step, which may come in several chunks.
        overlap = max(overlap - self._frames[stage], 0)
        self._frames[stage] += len(video.frames)
        if not video.frames[overlap:].size:
            return
        if stage in self._movies and not self._movies[stage].fits(video):
            await self._end_video(stage)
        # Out of the dict meanwhile: after a failure its encoders are in no state to go on.
        if (movie := self._movies.pop(stage, None)) is None:
            movie = await _encode(VideoStreamEncoder, video)
            await self._tell("video_start", stage, media_type=movie.media_type)
            await self._fragments(movie.header, movie, stage)
        await self._fragments(await _encode(movie.add, video, overlap), movie, stage)
        self._movies[stage] = movie

    async def _end_video(self, stage: int | None) -> None:
        movie = self._movies.pop(stage)
        await self._fragments(await _encode(movie.finish), movie, stage)
        await self._tell("video_end", stage, seconds=movie.seconds)

    async def _fragments(self, data: bytes, movie: VideoStreamEncoder, stage: int | None) -> None:
        for at in range(0, len(data), _PIECE):
            await self._tell("video", stage, data=data[at : at + _PIECE], seconds=movie.seconds)


async def _encode(work: Callable[..., _T], *arguments: Any) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_ENCODERS, work, *arguments)


def _overlap(output: OmniRequestOutput) -> int:
    count = output.meta.get("overlap_frames", 0)
    if not isinstance(count, int | np.integer) or count < 0:
        message = f"stage {output.stage_id}: overlap_frames must be a count, not {count!r:.40}"
        raise RequestFailed("stage_error", message, output.stage_id)
    return int(count)
