"""`/v1/pipeline/generate`: any pipeline, with any values, as `AsyncOmni.generate` sees it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.server.fields import json_body
from orchestrator.server.prompts import check_sound
from orchestrator.server.responses import event_stream, json_response
from orchestrator.server.service import reader_of, service_of
from orchestrator.server.values import PLAIN, to_json

router = APIRouter()
PATH = "/v1/pipeline/generate"


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    prompt: Any
    model: str | None = None
    sampling_params_list: Any = None
    modalities: list[str] | None = None
    stream: bool = False
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    metrics: bool = False


_BODY = msgspec.json.Decoder(_Body)


@router.post(PATH)
async def generate(request: Request) -> Response:
    service, body = service_of(request), json_body(request, _BODY)
    model, prompt, params = service.models.find(body.model), body.prompt, body.sampling_params_list
    if type(prompt) in PLAIN:
        check_sound(prompt, model.shape)
    else:
        prompt = await asyncio.to_thread(reader_of(request).prompt, prompt, model.shape)
    if params is not None:
        params = await asyncio.to_thread(reader_of(request).params, params)
    timeout = min(filter(None, (body.timeout, service.settings.timeout)), default=None)
    outputs = model.engine().generate(
        prompt, None, params, output_modalities=body.modalities, timeout=timeout
    )
    if body.stream:
        return event_stream(_events(outputs, body.metrics))
    async with aclosing(outputs):
        results = [await describe(out, body.metrics) async for out in outputs if out.finished]
    if len(results) > 1:
        results.sort(key=lambda result: result["stage_id"])
    return json_response({"model": model.name, "outputs": results})


async def describe(output: OmniRequestOutput, metrics: bool = False) -> dict[str, Any]:
    """An output's JSON form, with `value` if it is finished and else `delta`. A failure raises."""
    key, value = ("value", output.value) if output.finished else ("delta", output.delta)
    meta = output.meta
    if meta or type(value) not in PLAIN:
        value, meta = await asyncio.to_thread(to_json, (value, meta))
    found = {
        "stage_id": output.stage_id,
        "type": output.final_output_type,
        key: value,
        "meta": meta,
    }
    if metrics and output.finished:
        found["metrics"] = output.metrics
    return found


async def _events(outputs: Any, metrics: bool) -> AsyncGenerator[dict[str, Any], None]:
    """What came in chunks is not sent again at its end."""
    streamed = set()
    async with aclosing(outputs):
        async for output in outputs:
            if output.delta is not None:
                streamed.add(output.stage_id)
            if output.finished and output.error is None and output.stage_id in streamed:
                meta = await asyncio.to_thread(to_json, output.meta)
                event = {
                    "stage_id": output.stage_id,
                    "type": output.final_output_type,
                    "meta": meta,
                }
                event |= {"metrics": output.metrics} if metrics else {}
            else:
                event = await describe(output, metrics)
            yield {**event, "finished": output.finished}
