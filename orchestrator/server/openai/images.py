"""`/v1/images/generations`. Each of `n` pictures is a request of its own, with its own seed."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.media.encoding import IMAGE_FORMATS, encode_image, image_url
from orchestrator.server.errors import invalid
from orchestrator.server.http.body import Fields, fields_of
from orchestrator.server.http.responses import event_stream, json_response
from orchestrator.server.openai.builder import RequestBuilder
from orchestrator.server.openai.parts import Part, cannot_serve, collect

_Copies = Annotated[int, msgspec.Meta(ge=1, le=10)]
_Quality = Annotated[int, msgspec.Meta(ge=0, le=100)]
_NO_TOKENS = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}


@dataclass(frozen=True)
class _Form:
    member: str
    name: str
    quality: int

    def of(self, image: Any) -> dict[str, Any]:
        encode = image_url if self.member == "url" else encode_image
        return {self.member: encode(image, self.name, self.quality)}


async def paint(request: Request) -> Response:
    fields = fields_of(request)
    order = RequestBuilder.of(request, fields, "image")
    given = read_prompt(fields)
    copies, streams = fields.take("n", _Copies, 1), fields.take("stream", bool, False)
    form = _Form(
        fields.choice("response_format", ("b64_json",) if streams else ("b64_json", "url")),
        fields.choice("output_format", IMAGE_FORMATS),
        fields.take("output_compression", _Quality, 100),
    )
    fields.unsupported(background=("auto", "opaque"))
    for name in ("quality", "style", "complexity", "moderation"):
        order.hint(name, None if (word := fields.take(name, str, None)) == "auto" else word)
    order.hint("partial_images", fields.take("partial_images", int, None) or None)
    give_size(order, fields)
    await order.give_rest(fields)
    parts = order.run([await order.prompt(given)], copies)
    if streams:
        return event_stream(_events(parts, form))
    found = await collect(parts)
    images = [each for at in range(copies) for each in found[at, "image"].values]
    if not images:
        raise cannot_serve(order.model.name, "it gave no image for this prompt")
    data = await asyncio.to_thread(list, map(form.of, images))
    about = {"output_format": form.name, "size": "{}x{}".format(*images[0].size)}
    return json_response({"created": int(time.time()), "data": data, **about})


def read_prompt(fields: Fields) -> dict[str, Any]:
    negative = fields.take("negative_prompt", str, None) or None
    return {"prompt": fields.take("prompt", str), "negative_prompt": negative}


def give_size(order: RequestBuilder, fields: Fields) -> None:
    if (size := fields.take("size", str, "auto")) == "auto":
        return
    if not (sides := re.fullmatch(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,4})", size)):
        raise invalid(f"size must be WIDTHxHEIGHT, such as 512x512, not {size[:80]!r}.", "size")
    order.give("width", int(sides[1]), "size")
    order.give("height", int(sides[2]), "size")


async def _events(parts: AsyncGenerator[Part, None], form: _Form) -> AsyncGenerator[Any, None]:
    about = {"output_format": form.name, "background": "auto", "quality": "auto"}
    async with aclosing(parts):
        async for part in parts:
            for image in part.values:
                yield {
                    "type": "image_generation.completed",
                    **await asyncio.to_thread(form.of, image),
                    **about,
                    "created_at": int(time.time()),
                    "size": "{}x{}".format(*image.size),
                    "usage": _NO_TOKENS,
                }
