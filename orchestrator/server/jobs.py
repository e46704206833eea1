"""Video jobs: work that outlives its request. They are bounded in number and bytes, and expire.

A job's file has no name, so it goes with the process, however that ends.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import IO

from orchestrator.server.capacity import Capacity, Reservation
from orchestrator.server.errors import ApiError, not_found, to_api_error
from orchestrator.server.settings import Settings

_LONGEST_PROMPT = 4000  # Of the copy that a job keeps, to show.


@dataclass(eq=False)
class Job:
    model: str
    prompt: str
    size: str = ""
    seconds: str = ""
    id: str = field(default_factory=lambda: f"video_{secrets.token_hex(16)}")
    created_at: int = field(default_factory=lambda: int(time.time()))
    status: str = "queued"
    progress: int = 0
    completed_at: int | None = None
    expires_at: int | None = None
    error: ApiError | None = None
    file: IO[bytes] | None = None
    file_size: int = 0
    reservation: Reservation | None = None
    pending: asyncio.Task[None] | asyncio.TimerHandle | None = None  # Its work, then its expiry.

    def release(self) -> None:
        """Give up its place among the requests, which a drain waits for."""
        if self.reservation is not None:
            self.reservation.release()
            self.reservation = None


class JobStore:
    def __init__(self, settings: Settings, capacity: Capacity) -> None:
        self.bytes = 0
        self._settings = settings
        self._capacity = capacity
        self._jobs: dict[str, Job] = {}

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    def __len__(self) -> int:
        return len(self._jobs)

    def find(self, job_id: str) -> Job:
        if (job := self._jobs.get(job_id)) is None:
            message = f"There is no video {job_id[:80]!r}. It may have expired or been deleted."
            raise not_found(message)
        return job

    def start(
        self, job: Job, work: Callable[[], Awaitable[bytes]], reservation: Reservation
    ) -> None:
        if len(self._jobs) >= self._settings.max_jobs:
            raise self._full(f"{len(self._jobs)} videos (--max-jobs)")
        if self.bytes >= self._settings.max_job_bytes:
            raise self._full(f"{self.bytes:,} bytes of video (--max-job-bytes)")
        self._jobs[job.id] = job
        job.prompt, job.reservation = job.prompt[:_LONGEST_PROMPT], reservation.share()
        job.pending = asyncio.create_task(self._run(job, work))

    def delete(self, job: Job) -> None:
        """Stop it if it is running. A download that has begun has a descriptor of its own."""
        del self._jobs[job.id]
        if job.pending is not None:
            job.pending.cancel()
        if job.file is not None:
            job.file.close()
        self.bytes -= job.file_size
        job.release()

    def close(self) -> None:
        for job in list(self):
            self.delete(job)

    async def _run(self, job: Job, work: Callable[[], Awaitable[bytes]]) -> None:
        try:
            await self._keep(job, await work())
            job.status, job.progress = "completed", 100
        except Exception as error:
            told = to_api_error(error)
            job.status, job.error = "failed", ApiError(told.status, told.code, told.message)
        ttl = self._settings.job_ttl
        job.completed_at, job.expires_at = int(time.time()), ceil(time.time() + ttl)
        job.pending = asyncio.get_running_loop().call_later(ttl, self.delete, job)
        # In a drain its file is about to vanish, so the server stays for the download.
        if job.error is not None or not self._capacity.draining.is_set():
            job.release()

    async def _keep(self, job: Job, data: bytes) -> None:
        if self.bytes + len(data) > self._settings.max_job_bytes:
            raise self._full(f"{self.bytes:,} bytes, and this has {len(data):,} (--max-job-bytes)")
        job.file_size = len(data)
        self.bytes += len(data)
        try:
            job.file = await asyncio.to_thread(_written, data)
        except OSError as error:
            self.bytes -= job.file_size
            job.file_size = 0
            raise ApiError(500, "no_space", f"The video can't be kept: {error.strerror}.") from None

    def _full(self, held: str) -> ApiError:
        soonest = min((job.expires_at for job in self if job.expires_at), default=0)
        wait = min(max(ceil(soonest - time.time()), 1), 60)
        message = f"The server holds {held}. Delete some, or wait until they expire."
        return ApiError(429, "overloaded", message, headers={"retry-after": str(wait)})


def _written(data: bytes) -> IO[bytes]:
    with tempfile.TemporaryFile(prefix="omni-run-") as file:
        file.write(data)
        return open(os.dup(file.fileno()), "rb", buffering=0)
