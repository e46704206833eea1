"""`/v1/videos`: as a job to poll and download, or in one call at `/v1/videos/sync`."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.media.encoding import mp4
from orchestrator.server.errors import ApiError, invalid
from orchestrator.server.http.body import Fields, Upload, fields_of, query_of
from orchestrator.server.http.responses import Streamed, json_response
from orchestrator.server.jobs import Job
from orchestrator.server.openai.builder import RequestBuilder
from orchestrator.server.openai.images import give_size, read_prompt
from orchestrator.server.openai.parts import Part, Whole, cannot_serve
from orchestrator.server.state import RESERVATION, state_of

_USUAL_FPS = 16
_BLOCK = 2**18
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=3600)]
_Page = Annotated[int, msgspec.Meta(ge=1, le=100)]


async def create(request: Request) -> Response:
    job, parts = await _begin(request)
    state_of(request).jobs.start(job, partial(_make, job, parts), request.scope[RESERVATION])
    return json_response(_describe(job))


async def create_and_wait(request: Request) -> Response:
    return Response(await _make(*await _begin(request)), media_type="video/mp4")


async def list_videos(request: Request) -> Response:
    query, store = query_of(request), state_of(request).jobs
    jobs = list(store)[:: -1 if query.choice("order", ("desc", "asc")) == "desc" else 1]
    if (after := query.take("after", str, None)) is not None:
        jobs = jobs[jobs.index(store.find(after)) + 1 :]
    page = [_describe(job) for job in jobs[: query.take("limit", _Page, 20)]]
    query.finish()
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
    return json_response(
        {"object": "list", "data": page, "has_more": len(jobs) > len(page), **ends}
    )


async def retrieve(request: Request) -> Response:
    return json_response(_describe(_job(request)))


async def delete(request: Request) -> Response:
    state_of(request).jobs.delete(job := _job(request))
    return json_response({"id": job.id, "object": "video.deleted", "deleted": True})


async def download(request: Request) -> Response:
    job = _job(request)
    query_of(request).choice("variant", ("video",))
    if job.status != "completed":
        cause = f": {job.error.message}" if job.error else ". Poll until it is completed."
        headers = {"x-should-retry": "false"}
        raise ApiError(409, "not_ready", f"The video is {job.status}{cause}", headers=headers)
    size, wanted = job.file_size, _range(request.headers.get("range", ""), job.file_size)
    start, end = wanted or (0, size)
    headers = {"content-length": str(end - start), "accept-ranges": "bytes"}
    headers |= {"content-range": f"bytes {start}-{end - 1}/{size}"} if wanted else {}
    return Streamed(_blocks(job, start, end), "video/mp4", headers, 206 if wanted else 200)


def _job(request: Request) -> Job:
    return state_of(request).jobs.find(request.path_params["job_id"])


async def _begin(request: Request) -> tuple[Job, AsyncGenerator[Part, None]]:
    fields = fields_of(request)
    order = RequestBuilder.of(request, fields, "video")
    order.model.awake()
    given = read_prompt(fields)
    if (reference := _reference(fields)) is not None:
        given["multi_modal_data"] = {"image": reference}
    seconds = _seconds(fields)
    give_size(order, fields)
    await order.give_rest(fields)
    if seconds is not None:
        _give_length(order, seconds)
    parts = order.run([await order.prompt(given)])
    sides = [order.value_of(name) for name in ("width", "height")]
    size = "{}x{}".format(*sides) if all(sides) else "auto"
    return Job(order.model.name, given["prompt"], size, f"{seconds or 0:g}"), parts


def _reference(fields: Fields) -> str | bytes | None:
    """The first frame, as an upload or an address."""
    found = [fields.take(name, Any, None) for name in ("input_reference", "image_reference")]
    reference = found[0] or found[1]
    if isinstance(reference, Upload) and not all(found):
        return reference.data
    address = reference.get("image_url") if isinstance(reference, dict) else reference
    if all(found) or not (reference is None or isinstance(address, str)):
        raise invalid("Give one input_reference: a file, or an image_url.", "input_reference")
    return address


def _seconds(fields: Fields) -> float | None:
    if (seconds := fields.take("seconds", Any, None)) is None:
        return None
    if fields.has("num_frames"):
        raise invalid("Give seconds or num_frames, not both.", "seconds")
    length: float = Fields({"seconds": seconds}, is_form=True).take("seconds", _Seconds)
    return length


def _give_length(order: RequestBuilder, seconds: float) -> None:
    """A frame at each end: video models want one more than a multiple of 4 or 8."""
    fps = order.value_of("fps") or _USUAL_FPS
    if type(fps) not in (int, float) or not 0 < fps <= 1000:
        raise invalid("fps must be a number above 0, and at most 1000.", "fps")
    order.give("fps", fps, "seconds")
    order.give("num_frames", round(seconds * fps) + 1, "seconds")


async def _make(job: Job, parts: AsyncGenerator[Part, None]) -> bytes:
    whole = Whole()
    async with aclosing(parts):
        async for part in parts:
            job.status = "in_progress"
            if part.kind is None and (progress := part.meta["progress"])["total"]:
                share = int(100 * progress["done"] / progress["total"])
                job.progress = max(job.progress, min(share, 99))
            if len(part.values) > 1:
                raise invalid("A request gives one video. Leave out num_outputs_per_prompt.")
            whole.add(part)
    if not whole.values:
        raise cannot_serve(job.model, "it gave no video for this prompt")
    video = await asyncio.to_thread(whole.joined, None)
    count, height, width, _ = video.frames.shape
    job.size, job.seconds = f"{width}x{height}", f"{count / video.fps:g}"
    return await asyncio.to_thread(mp4, video)


def _describe(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "object": "video",
        "model": job.model,
        "prompt": job.prompt,
        "status": job.status,
        "progress": job.progress,
        "size": job.size,
        "seconds": job.seconds,
        "created_at": job.created_at,
        "completed_at": job.completed_at,
        "expires_at": job.expires_at,
        "error": job.error and {"code": job.error.code, "message": job.error.message},
    }


def _range(header: str, size: int) -> tuple[int, int] | None:
    """One range of bytes, which players need. Any other form may be ignored."""
    found = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", header)
    if not found or not any(found.groups()):
        return None
    first, last = found.groups()
    start = int(first) if first else max(size - int(last), 0)
    end = min(int(last) + 1, size) if first and last else size
    if start >= end:
        whole = {"content-range": f"bytes */{size}"}
        raise ApiError(416, "invalid_request", f"The video has {size} bytes.", headers=whole)
    return start, end


async def _blocks(job: Job, start: int, end: int) -> AsyncGenerator[bytes, None]:
    assert job.file is not None
    with open(os.dup(job.file.fileno()), "rb", buffering=0) as file:
        for at in range(start, end, _BLOCK):
            yield await asyncio.to_thread(os.pread, file.fileno(), min(_BLOCK, end - at), at)
    if end == job.file_size:
        job.release()
