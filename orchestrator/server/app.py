"""The application: the routes behind the gate."""

from __future__ import annotations

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from orchestrator.errors import OmniError
from orchestrator.server import page
from orchestrator.server.errors import ApiError, explain
from orchestrator.server.gate import Gate
from orchestrator.server.live import route as live
from orchestrator.server.responses import error_response
from orchestrator.server.routes import (
    admin,
    audio,
    chat,
    completions,
    images,
    operations,
    pipeline,
    videos,
)
from orchestrator.server.service import Service


def create_app(service: Service) -> ASGIApp:
    # No generated documentation: its page loads scripts from another host.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    routers = [pipeline.router, operations.router]
    routers += [chat.router, completions.router, audio.router, images.router, videos.router]
    routers += [live.make_router(service.settings), page.router]
    if service.settings.admin_key is not None:
        routers.append(admin.router)
    for router in routers:
        app.router.routes += router.routes
    for kind in (ApiError, OmniError, HTTPException):
        app.add_exception_handler(kind, _answer)
    app.add_exception_handler(Exception, _leave_to_the_gate)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI's layers would be a quarter of the cost of a call to cheap stages."""
        if scope["path"] == pipeline.PATH and scope.get("method") == "POST":
            await (await pipeline.generate(Request(scope)))(scope, receive, send)
        else:
            await app(scope, receive, send)

    paths = (each.path for each in app.routes if isinstance(each, Route))
    service.exposition.paths.update(paths)
    return Gate(route, service)


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "invalid_request"
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        error = ApiError(error.status_code, code, message, headers=error.headers)
    return error_response(explain(error))


async def _leave_to_the_gate(request: Request, error: Exception) -> Response:
    raise error
