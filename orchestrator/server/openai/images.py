"""`/v1/images/generations`. Each of `n` pictures is a request of its own, with its own seed."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.media.encoding import encode_image, image_url
from orchestrator.server.errors import invalid
from orchestrator.server.http.body import parse_request
from orchestrator.server.http.responses import event_stream, json_response
from orchestrator.server.openai.builder import OpenAIRequest, RequestBuilder
from orchestrator.server.openai.parts import Parts, cannot_serve, collect

_NO_TOKENS = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}


class ImageRequest(OpenAIRequest):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"background": ("auto", "opaque")}

    prompt: str
    negative_prompt: str = ""
    size: str = "auto"
    n: Annotated[int, msgspec.Meta(ge=1, le=10)] = 1
    stream: bool = False
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, msgspec.Meta(ge=0, le=100)] = 100
    quality: str = "auto"
    style: str = "auto"
    complexity: str = "auto"
    moderation: str = "auto"
    partial_images: int = 0

    def serialize(self, image: Any) -> dict[str, Any]:
        encode = image_url if self.response_format == "url" else encode_image
        return {self.response_format: encode(image, self.output_format, self.output_compression)}


async def create_images(request: Request) -> Response:
    body = await parse_request(request, ImageRequest)
    builder = RequestBuilder.for_output(request, body, "image")
    if body.stream and body.response_format == "url":
        raise invalid("With stream, response_format must be b64_json.", "response_format")
    for name in ("quality", "style", "complexity", "moderation"):
        builder.hint(name, None if (word := getattr(body, name)) == "auto" else word)
    builder.hint("partial_images", body.partial_images or None)
    set_size(builder, body.size)
    await builder.set_extra_params(body)
    prompt = {"prompt": body.prompt, "negative_prompt": body.negative_prompt or None}
    parts = await builder.run([prompt], body.n)
    if body.stream:
        return event_stream(_events(parts, body))
    found = await collect(parts)
    images = [each for at in range(body.n) for each in found[at, "image"].values]
    if not images:
        raise cannot_serve(builder.model.name, "it gave no image for this prompt")
    data = await asyncio.to_thread(list, map(body.serialize, images))
    about = {"output_format": body.output_format, "size": "{}x{}".format(*images[0].size)}
    return json_response({"created": int(time.time()), "data": data, **about})


def set_size(builder: RequestBuilder, size: str) -> None:
    if sides := re.fullmatch(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,4})", size):
        builder.set_param("width", int(sides[1]), "size")
        builder.set_param("height", int(sides[2]), "size")
    elif size != "auto":
        raise invalid(f"size must be WIDTHxHEIGHT, such as 512x512, not {size[:80]!r}.", "size")


async def _events(parts: Parts, body: ImageRequest) -> AsyncGenerator[Any, None]:
    about = {"output_format": body.output_format, "background": "auto", "quality": "auto"}
    async with aclosing(parts):
        async for part in parts:
            for image in part.values:
                yield {
                    "type": "image_generation.completed",
                    **await asyncio.to_thread(body.serialize, image),
                    **about,
                    "created_at": int(time.time()),
                    "size": "{}x{}".format(*image.size),
                    "usage": _NO_TOKENS,
                }
