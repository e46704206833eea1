"""The operator's routes, under vLLM's names. They exist only with `--admin-key`.

Its holder is the operator, and so may name any path.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from orchestrator.api.async_omni import AsyncOmni
from orchestrator.api.params import LoRARequest
from orchestrator.server.errors import ApiError, invalid, not_found
from orchestrator.server.http.body import Fields, fields_of, query_of
from orchestrator.server.http.responses import json_response
from orchestrator.server.payloads.prompts import adapter_id
from orchestrator.server.payloads.values import to_json
from orchestrator.server.state import IS_ADMIN, state_of

_Action = Callable[[AsyncOmni, Fields], Awaitable[dict[str, Any]]]


async def _perform(action: _Action, request: Request) -> Response:
    """An action's fields come from the query, as vLLM's do, or else from the body."""
    if not request.scope[IS_ADMIN]:
        raise ApiError(403, "admin_key_needed", "This route needs the admin key.")
    fields = query_of(request)
    if request.method == "POST":
        fields = fields_of(request).over(fields)
    model = state_of(request).models.find(fields.take("model", str, None))
    return json_response(to_json(await action(model.omni, fields)))


def _take(fields: Fields, **kinds: Any) -> dict[str, Any]:
    """Those that were given. Nothing is done unless every field is understood."""
    found = {name: fields.take(name, kind, None) for name, kind in kinds.items()}
    fields.finish()
    return {name: value for name, value in found.items() if value is not None}


async def sleep(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    freed = await omni.sleep(**_take(fields, level=int, mode=str, timeout=float))
    return {"is_sleeping": True, "freed": freed}


async def wake_up(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    await omni.wake_up(**_take(fields, tags=str | list[str]))
    return {"is_sleeping": await omni.is_sleeping()}


async def is_sleeping(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    fields.finish()
    return {"is_sleeping": await omni.is_sleeping()}


async def pause(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    await omni.pause_generation(**_take(fields, mode=str, timeout=float))
    return {"paused": True}


async def resume(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    fields.finish()
    await omni.resume_generation()
    return {"paused": False}


async def load_adapter(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    name, path = fields.take("lora_name", str), fields.take("lora_path", str)
    number = fields.take("lora_int_id", int, adapter_id(name))
    stages = fields.take("stage_ids", list[int | str], None)
    triggers = _take(fields, trigger_words=str, trigger_position=str)
    await omni.add_lora(LoRARequest(name, number, path, **triggers), stages)
    return _adapters(omni)


async def unload_adapter(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    name = fields.take("lora_name", str)
    fields.finish()
    known = {each["lora_name"]: each["lora_int_id"] for each in _adapters(omni)["adapters"]}
    if name not in known:
        raise not_found(f"No adapter {name[:200]!r} has been loaded.", "lora_name")
    await omni.remove_lora(known[name])
    return _adapters(omni)


async def list_adapters(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    fields.finish()
    return _adapters(omni)


async def set_stack(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    stack = fields.take("stack", list[tuple[str, float]])
    fields.finish()
    await omni.set_lora_stack(stack)
    return {"stack": stack}


async def reload(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    stage = fields.take("stage_id", Any)
    arguments = _take(fields, engine_args=dict[str, Any]).get("engine_args", {})
    if arguments.keys() & {"self", "stage_id"}:
        raise invalid("engine_args may not hold self or stage_id.", "engine_args")
    await omni.reload(stage, **arguments)
    return {"reloaded": stage}


async def start_profile(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    await omni.start_profile(**_take(fields, stages=list[int | str]))
    return {"profiling": True}


async def stop_profile(omni: AsyncOmni, fields: Fields) -> dict[str, Any]:
    return dict(await omni.stop_profile(**_take(fields, stages=list[int | str])))


def _adapters(omni: AsyncOmni) -> dict[str, Any]:
    added = list(omni._engine.controller.lora.added.values())
    keys = ("lora_name", "lora_int_id", "lora_path")
    return {"adapters": [{key: vars(each)[key] for key in keys} for each in added]}


_ACTIONS: dict[str, _Action] = {
    "POST /sleep": sleep,
    "POST /wake_up": wake_up,
    "GET /is_sleeping": is_sleeping,
    "POST /pause": pause,
    "POST /resume": resume,
    "POST /v1/load_lora_adapter": load_adapter,
    "POST /v1/unload_lora_adapter": unload_adapter,
    "GET /v1/lora_adapters": list_adapters,
    "POST /v1/set_lora_stack": set_stack,
    "POST /reload": reload,
    "POST /start_profile": start_profile,
    "POST /stop_profile": stop_profile,
}
ROUTES = {words: partial(_perform, action) for words, action in _ACTIONS.items()}
