"""`/v1/videos`: as a job to poll and download, or in one call at `/v1/videos/sync`."""

from __future__ import annotations

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.types import Message, Receive, Scope, Send

from orchestrator.media.encoding import mp4
from orchestrator.server.errors import ApiError, invalid
from orchestrator.server.http.body import parse_request
from orchestrator.server.http.connection import DISCONNECTED
from orchestrator.server.http.responses import json_response
from orchestrator.server.jobs import VideoInfo, VideoJob
from orchestrator.server.openai.builder import OpenAIRequest, RequestBuilder
from orchestrator.server.openai.images import set_size
from orchestrator.server.openai.parts import CollectedOutput, Parts, cannot_serve
from orchestrator.server.state import RESERVATION, state_of

_DEFAULT_FPS = 16
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=3600)]


class VideoRequest(OpenAIRequest):
    prompt: str
    negative_prompt: str = ""
    size: str = "auto"
    seconds: float | str | None = None  # OpenAI's clients send it as text.
    input_reference: Any = None
    image_reference: Any = None


class VideoListQuery(msgspec.Struct):
    order: Literal["desc", "asc"] = "desc"
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20


async def create(request: Request) -> Response:
    info, parts = await _prepare(request)
    state_of(request).jobs.start(info, partial(_generate, info, parts), request.scope[RESERVATION])
    return json_response(info)


async def create_and_wait(request: Request) -> Response:
    return Response(await _generate(*await _prepare(request)), media_type="video/mp4")


async def list_videos(request: Request) -> Response:
    query = await parse_request(request, VideoListQuery, with_query=True)
    store = state_of(request).jobs
    jobs = list(store)[:: -1 if query.order == "desc" else 1]
    if query.after is not None:
        jobs = jobs[jobs.index(store.find(query.after)) + 1 :]
    page = [job.info for job in jobs[: query.limit]]
    ends = {"first_id": page[0].id, "last_id": page[-1].id} if page else {}
    return json_response(
        {"object": "list", "data": page, "has_more": len(jobs) > len(page), **ends}
    )


async def retrieve(request: Request) -> Response:
    return json_response(_job(request).info)


async def delete(request: Request) -> Response:
    state_of(request).jobs.delete(job := _job(request))
    return json_response({"id": job.info.id, "object": "video.deleted", "deleted": True})


async def download(request: Request) -> Response:
    job = _job(request)
    if request.query_params.get("variant", "video") != "video":
        raise invalid("variant must be video.", "variant")
    if (info := job.info).status != "completed":
        cause = f": {info.error['message']}" if info.error else ". Poll until it is completed."
        headers = {"x-should-retry": "false"}
        raise ApiError(409, "not_ready", f"The video is {info.status}{cause}", headers=headers)
    return _VideoDownload(job)


@dataclass
class _VideoDownload(Response):
    """A `FileResponse` whose errors have OpenAI's format, and which releases a finished job."""

    job: VideoJob

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size, reaches_end = self.job.file_size, False

        async def send_checked(message: Message) -> None:
            nonlocal reaches_end
            if status := message.get("status"):
                if status >= 400:
                    text = f"That Range can't be sent. The video has {size} bytes."
                    whole = {"content-range": f"bytes */{size}"}
                    raise ApiError(status, "invalid_request", text, headers=whole)
                sent = Headers(raw=message["headers"]).get("content-range", "")
                reaches_end = status == 200 or sent.endswith(f"-{size - 1}/{size}")
            await send(message)

        with self.job.path() as path:
            await FileResponse(path, media_type="video/mp4")(scope, receive, send_checked)
        if reaches_end and scope["method"] == "GET" and DISCONNECTED not in scope:
            self.job.release()


def _job(request: Request) -> VideoJob:
    return state_of(request).jobs.find(request.path_params["job_id"])


async def _prepare(request: Request) -> tuple[VideoInfo, Parts]:
    """Validates the request. The pipeline runs once the parts are iterated."""
    body = await parse_request(request, VideoRequest)
    builder = RequestBuilder.for_output(request, body, "video")
    builder.model.awake()
    prompt = {"prompt": body.prompt, "negative_prompt": body.negative_prompt or None}
    media = {"multi_modal_data": {"image": image}} if (image := _first_frame(body)) else {}
    set_size(builder, body.size)
    await builder.set_extra_params(body)
    seconds = 0 if body.seconds is None else _set_length(builder, body)
    parts = await builder.run([{**prompt, **media}])
    sides = [builder.value_of(name) for name in ("width", "height")]
    size = "{}x{}".format(*sides) if all(sides) else "auto"
    return VideoInfo(builder.model.name, body.prompt, size, f"{seconds:g}"), parts


def _first_frame(body: VideoRequest) -> str | bytes | None:
    """The reference image, as an upload or a URL."""
    given = [each for each in (body.input_reference, body.image_reference) if each is not None]
    images = [each.get("image_url") if isinstance(each, dict) else each for each in given]
    if len(images) > 1 or not all(each and isinstance(each, str | bytes) for each in images):
        raise invalid("Give one input_reference: a file, or an image_url.", "input_reference")
    return images[0] if images else None


def _set_length(builder: RequestBuilder, body: VideoRequest) -> float:
    """Sets `seconds * fps + 1` frames, since video models want a multiple of 4 or 8, plus one."""
    if "num_frames" in body.extra:
        raise invalid("Give seconds or num_frames, not both.", "seconds")
    try:
        seconds: float = msgspec.convert(body.seconds, _Seconds, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(f"seconds: {error}", "seconds") from None
    fps = builder.value_of("fps") or _DEFAULT_FPS
    if type(fps) not in (int, float) or not 0 < fps <= 1000:
        raise invalid("fps must be a number above 0, and at most 1000.", "fps")
    builder.set_param("fps", fps, "seconds")
    builder.set_param("num_frames", round(seconds * fps) + 1, "seconds")
    return seconds


async def _generate(info: VideoInfo, parts: Parts) -> bytes:
    """Runs the pipeline, keeps `info` up to date, and returns the MP4."""
    output = CollectedOutput()
    async with aclosing(parts):
        async for part in parts:
            info.status = "in_progress"
            if part.kind is None and (progress := part.meta["progress"])["total"]:
                percent = int(100 * progress["done"] / progress["total"])
                info.progress = max(info.progress, min(percent, 99))
            if len(part.values) > 1:
                raise invalid("A request gives one video. Leave out num_outputs_per_prompt.")
            output.add(part)
    if not output.values:
        raise cannot_serve(info.model, "it gave no video for this prompt")
    video = await asyncio.to_thread(output.joined, None)
    count, height, width, _ = video.frames.shape
    info.size, info.seconds = f"{width}x{height}", f"{count / video.fps:g}"
    return await asyncio.to_thread(mp4, video)
