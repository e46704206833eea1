"""The admin routes, under vLLM's names. They exist only with `--admin-key`.

Whoever has that key is the operator, and so may name any path.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, get_args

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

ROUTES: list[Route] = []
_Action = Callable[..., Awaitable[Any]]
_Stages = list[int | str] | None


def _route(method: str, path: str, **fields: Any) -> Callable[[_Action], None]:
    """Adds a route with these fields, which are optional if their type allows None.

    As in vLLM, they may come in the query. The decorated function gets the model, and the fields
    that the client sent as keyword arguments.
    """
    specs = [
        (name, kind, None if type(None) in get_args(kind) else msgspec.NODEFAULT)
        for name, kind in {**fields, "model": str | None}.items()
    ]
    struct = msgspec.defstruct("AdminRequest", specs, kw_only=True)

    def add(action: _Action) -> None:
        async def endpoint(request: Request) -> Response:
            if not request.scope[IS_ADMIN]:
                raise ApiError(403, "admin_key_needed", "This route needs the admin key.")
            body = msgspec.structs.asdict(await parse_request(request, struct, with_query=True))
            model = state_of(request).models.find(body.pop("model"))
            given = {name: value for name, value in body.items() if value is not None}
            return json_response(to_json(await action(model, **given)))

        ROUTES.append(Route(path, endpoint, methods=[method]))

    return add


@_route("POST", "/sleep", level=int | None, mode=str | None, timeout=float | None)
async def sleep(model: Model, **options: Any) -> Any:
    return {"is_sleeping": True, "freed": await model.omni.sleep(**options)}


@_route("POST", "/wake_up", tags=str | list[str] | None)
async def wake_up(model: Model, **options: Any) -> Any:
    await model.omni.wake_up(**options)
    return {"is_sleeping": await model.omni.is_sleeping()}


@_route("GET", "/is_sleeping")
async def is_sleeping(model: Model) -> Any:
    return {"is_sleeping": await model.omni.is_sleeping()}


@_route("POST", "/pause", mode=str | None, timeout=float | None)
async def pause(model: Model, **options: Any) -> Any:
    await model.omni.pause_generation(**options)
    return {"paused": True}


@_route("POST", "/resume")
async def resume(model: Model) -> Any:
    await model.omni.resume_generation()
    return {"paused": False}


@_route(
    "POST",
    "/v1/load_lora_adapter",
    lora_name=str,
    lora_path=str,
    lora_int_id=int | None,
    trigger_words=str | None,
    trigger_position=str | None,
    stage_ids=_Stages,
)
async def load_adapter(model: Model, stage_ids: _Stages = None, **adapter: Any) -> Any:
    adapter.setdefault("lora_int_id", adapter_id(adapter["lora_name"]))
    await model.omni.add_lora(LoRARequest(**adapter), stage_ids)
    return _adapters(model)


@_route("POST", "/v1/unload_lora_adapter", lora_name=str)
async def unload_adapter(model: Model, lora_name: str) -> Any:
    known = {each.lora_name: each.lora_int_id for each in model.adapters}
    if lora_name not in known:
        raise not_found(f"No adapter {lora_name[:200]!r} has been loaded.", "lora_name")
    await model.omni.remove_lora(known[lora_name])
    return _adapters(model)


@_route("GET", "/v1/lora_adapters")
async def list_adapters(model: Model) -> Any:
    return _adapters(model)


@_route("POST", "/v1/set_lora_stack", stack=list[tuple[str, float]])
async def set_stack(model: Model, stack: list[tuple[str, float]]) -> Any:
    await model.omni.set_lora_stack(stack)
    return {"stack": stack}


@_route("POST", "/reload", stage_id=int | str, engine_args=dict[str, Any] | None)
async def reload(model: Model, stage_id: int | str, engine_args: Any = None) -> Any:
    if {"self", "stage_id"}.intersection(arguments := engine_args or {}):
        raise invalid("engine_args may not hold self or stage_id.", "engine_args")
    await model.omni.reload(stage_id, **arguments)
    return {"reloaded": stage_id}


@_route("POST", "/start_profile", stages=_Stages)
async def start_profile(model: Model, **options: Any) -> Any:
    await model.omni.start_profile(**options)
    return {"profiling": True}


@_route("POST", "/stop_profile", stages=_Stages)
async def stop_profile(model: Model, **options: Any) -> Any:
    return dict(await model.omni.stop_profile(**options))


def _adapters(model: Model) -> dict[str, Any]:
    keys = ("lora_name", "lora_int_id", "lora_path")
    return {"adapters": [{key: vars(each)[key] for key in keys} for each in model.adapters]}
