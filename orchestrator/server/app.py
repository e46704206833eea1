"""The application: the routes behind the gate."""

from __future__ import annotations

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from orchestrator.errors import OmniError
from orchestrator.server.errors import ApiError, explain
from orchestrator.server.gate import Gate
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
    if service.settings.admin_key is not None:
        routers.append(admin.router)
    for router in routers:
        app.router.routes += router.routes
    for kind in (ApiError, OmniError, HTTPException):
        app.add_exception_handler(kind, _answer)
    app.add_exception_handler(Exception, _leave_to_the_gate)
    return Gate(app, service)


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "invalid_request"
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        error = ApiError(error.status_code, code, message, headers=error.headers)
    return error_response(explain(error))


async def _leave_to_the_gate(request: Request, error: Exception) -> Response:
    raise error
