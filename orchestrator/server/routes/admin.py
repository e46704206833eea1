"""The admin routes, under vLLM's names. They exist only with `--admin-key`.

Whoever has that key is the operator, and so may name any path.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from orchestrator.api.params import LoRARequest
from orchestrator.server.errors import ApiError, invalid, not_found
from orchestrator.server.http.body import parse_request
from orchestrator.server.http.responses import json_response
from orchestrator.server.models import Model
from orchestrator.server.payloads.prompts import adapter_id
from orchestrator.server.payloads.values import to_json
from orchestrator.server.state import IS_ADMIN, state_of


class AdminRequest(msgspec.Struct, kw_only=True):
    model: str | None = None

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these fields that the client sent, so that the method's defaults apply."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class PauseRequest(AdminRequest):
    mode: str | None = None
    timeout: float | None = None


class SleepRequest(PauseRequest):
    level: int | None = None


class WakeUpRequest(AdminRequest):
    tags: str | list[str] | None = None


class UnloadLoraRequest(AdminRequest):
    lora_name: str


class LoadLoraRequest(UnloadLoraRequest):
    lora_path: str
    lora_int_id: int | None = None
    stage_ids: list[int | str] | None = None
    trigger_words: str | None = None
    trigger_position: str | None = None


class LoraStackRequest(AdminRequest):
    stack: list[tuple[str, float]]


class ReloadRequest(AdminRequest):
    stage_id: int | str
    engine_args: dict[str, Any] = msgspec.field(default_factory=dict)


class ProfileRequest(AdminRequest):
    stages: list[int | str] | None = None


async def sleep(model: Model, body: SleepRequest) -> Any:
    freed = await model.omni.sleep(**body.given("level", "mode", "timeout"))
    return {"is_sleeping": True, "freed": freed}


async def wake_up(model: Model, body: WakeUpRequest) -> Any:
    await model.omni.wake_up(body.tags)
    return await is_sleeping(model, body)


async def is_sleeping(model: Model, body: AdminRequest) -> Any:
    return {"is_sleeping": await model.omni.is_sleeping()}


async def pause(model: Model, body: PauseRequest) -> Any:
    await model.omni.pause_generation(**body.given("mode", "timeout"))
    return {"paused": True}


async def resume(model: Model, body: AdminRequest) -> Any:
    await model.omni.resume_generation()
    return {"paused": False}


async def load_adapter(model: Model, body: LoadLoraRequest) -> Any:
    number = adapter_id(body.lora_name) if body.lora_int_id is None else body.lora_int_id
    triggers = body.given("trigger_words", "trigger_position")
    adapter = LoRARequest(body.lora_name, number, body.lora_path, **triggers)
    await model.omni.add_lora(adapter, body.stage_ids)
    return _adapters(model)


async def unload_adapter(model: Model, body: UnloadLoraRequest) -> Any:
    known = {each["lora_name"]: each["lora_int_id"] for each in _adapters(model)["adapters"]}
    if body.lora_name not in known:
        raise not_found(f"No adapter {body.lora_name[:200]!r} has been loaded.", "lora_name")
    await model.omni.remove_lora(known[body.lora_name])
    return _adapters(model)


async def list_adapters(model: Model, body: AdminRequest) -> Any:
    return _adapters(model)


async def set_stack(model: Model, body: LoraStackRequest) -> Any:
    await model.omni.set_lora_stack(body.stack)
    return {"stack": body.stack}


async def reload(model: Model, body: ReloadRequest) -> Any:
    if body.engine_args.keys() & {"self", "stage_id"}:
        raise invalid("engine_args may not hold self or stage_id.", "engine_args")
    await model.omni.reload(body.stage_id, **body.engine_args)
    return {"reloaded": body.stage_id}


async def start_profile(model: Model, body: ProfileRequest) -> Any:
    await model.omni.start_profile(stages=body.stages)
    return {"profiling": True}


async def stop_profile(model: Model, body: ProfileRequest) -> Any:
    return dict(await model.omni.stop_profile(stages=body.stages))


def _adapters(model: Model) -> dict[str, Any]:
    keys = ("lora_name", "lora_int_id", "lora_path")
    return {"adapters": [{key: vars(each)[key] for key in keys} for each in model.adapters]}


def _route(method: str, path: str, action: Callable[[Model, Any], Awaitable[Any]]) -> Route:
    """The type of the action's `body` declares the fields. As in vLLM, the query may hold them."""
    struct = get_type_hints(action)["body"]

    async def endpoint(request: Request) -> Response:
        if not request.scope[IS_ADMIN]:
            raise ApiError(403, "admin_key_needed", "This route needs the admin key.")
        body = await parse_request(request, struct, with_query=True)
        model = state_of(request).models.find(body.model)
        return json_response(to_json(await action(model, body)))

    return Route(path, endpoint, methods=[method])


ROUTES = [
    _route("POST", "/sleep", sleep),
    _route("POST", "/wake_up", wake_up),
    _route("GET", "/is_sleeping", is_sleeping),
    _route("POST", "/pause", pause),
    _route("POST", "/resume", resume),
    _route("POST", "/v1/load_lora_adapter", load_adapter),
    _route("POST", "/v1/unload_lora_adapter", unload_adapter),
    _route("GET", "/v1/lora_adapters", list_adapters),
    _route("POST", "/v1/set_lora_stack", set_stack),
    _route("POST", "/reload", reload),
    _route("POST", "/start_profile", start_profile),
    _route("POST", "/stop_profile", stop_profile),
]
