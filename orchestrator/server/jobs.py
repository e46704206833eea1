"""Video jobs, which outlive their request. Their number and size are bounded, and they expire.

On Linux a job's file has no name, so it disappears with the process, however that ends.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import IO

import msgspec

from orchestrator.connectors.pool import portable
from orchestrator.server.capacity import Capacity, Reservation
from orchestrator.server.errors import ApiError, not_found, to_api_error
from orchestrator.server.settings import Settings

_MAX_PROMPT_LENGTH = 4000  # Of the copy that a job keeps for display.


class VideoInfo(msgspec.Struct, tag="video", tag_field="object"):
    """OpenAI's video object: what a client sees of a job."""

    model: str
    prompt: str
    size: str
    seconds: str
    id: str = msgspec.field(default_factory=lambda: f"video_{secrets.token_hex(16)}")
    created_at: int = msgspec.field(default_factory=lambda: int(time.time()))
    status: str = "queued"
    progress: int = 0
    completed_at: int | None = None
    expires_at: int | None = None
    error: dict[str, str] | None = None


@dataclass(eq=False)
class VideoJob:
    info: VideoInfo
    reservation: Reservation | None
    pending: asyncio.Task[None] | asyncio.TimerHandle | None = None  # Its work, then its expiry.
    file: IO[bytes] | None = None
    file_size: int = 0

    def release(self) -> None:
        """Gives up the job's request slot, which a drain waits for."""
        if self.reservation is not None:
            self.reservation.release()
            self.reservation = None

    @contextmanager
    def path(self) -> Iterator[str]:
        """A path to the finished video. On Linux it stays valid if the job is deleted."""
        assert self.file is not None
        with open(os.dup(self.file.fileno()), "rb", buffering=0) as own:
            yield self.file.name if portable() else f"/proc/self/fd/{own.fileno()}"


class JobStore:
    def __init__(self, settings: Settings, capacity: Capacity) -> None:
        self.bytes = 0
        self._settings = settings
        self._capacity = capacity
        self._jobs: dict[str, VideoJob] = {}

    def __iter__(self) -> Iterator[VideoJob]:
        return iter(self._jobs.values())

    def __len__(self) -> int:
        return len(self._jobs)

    def find(self, job_id: str) -> VideoJob:
        if (job := self._jobs.get(job_id)) is None:
            message = f"There is no video {job_id[:80]!r}. It may have expired or been deleted."
            raise not_found(message)
        return job

    def start(
        self, info: VideoInfo, work: Callable[[], Awaitable[bytes]], reservation: Reservation
    ) -> None:
        if len(self._jobs) >= self._settings.max_jobs:
            raise self._full(f"{len(self._jobs)} videos (--max-jobs)")
        if self.bytes >= self._settings.max_job_bytes:
            raise self._full(f"{self.bytes:,} bytes of video (--max-job-bytes)")
        info.prompt = info.prompt[:_MAX_PROMPT_LENGTH]
        job = self._jobs[info.id] = VideoJob(info, reservation.retain())
        job.pending = asyncio.create_task(self._run(job, work))

    def delete(self, job: VideoJob) -> None:
        """Cancels the job if it is running. A download that has begun continues."""
        del self._jobs[job.info.id]
        if job.pending is not None:
            job.pending.cancel()
        if job.file is not None:
            job.file.close()
        self.bytes -= job.file_size
        job.release()

    def close(self) -> None:
        for job in list(self):
            self.delete(job)

    async def _run(self, job: VideoJob, work: Callable[[], Awaitable[bytes]]) -> None:
        info, ttl = job.info, self._settings.job_ttl
        try:
            await self._save(job, await work())
            info.status, info.progress = "completed", 100
        except Exception as error:
            failure = to_api_error(error)
            info.status, info.error = "failed", {"code": failure.code, "message": failure.message}
        info.completed_at, info.expires_at = int(time.time()), ceil(time.time() + ttl)
        job.pending = asyncio.get_running_loop().call_later(ttl, self.delete, job)
        # During a drain the file is about to vanish, so keep the server up until it is downloaded.
        if info.error is not None or not self._capacity.draining.is_set():
            job.release()

    async def _save(self, job: VideoJob, data: bytes) -> None:
        if self.bytes + len(data) > self._settings.max_job_bytes:
            raise self._full(f"{self.bytes:,} bytes, and this has {len(data):,} (--max-job-bytes)")
        job.file_size = len(data)
        self.bytes += len(data)
        try:
            job.file = await asyncio.to_thread(_write_temporary_file, data)
        except OSError as error:
            self.bytes -= job.file_size
            job.file_size = 0
            raise ApiError(500, "no_space", f"The video can't be kept: {error.strerror}.") from None

    def _full(self, held: str) -> ApiError:
        soonest = min(filter(None, (job.info.expires_at for job in self)), default=0)
        wait = min(max(ceil(soonest - time.time()), 1), 60)
        message = f"The server holds {held}. Delete some, or wait until they expire."
        return ApiError(429, "overloaded", message, headers={"retry-after": str(wait)})


def _write_temporary_file(data: bytes) -> IO[bytes]:
    create = tempfile.NamedTemporaryFile if portable() else tempfile.TemporaryFile
    file: IO[bytes] = create(prefix="omni-run-video-")
    file.write(data)
    file.flush()
    return file
