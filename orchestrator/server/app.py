"""The application: the routes behind the gate."""

from __future__ import annotations

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from orchestrator.server import page
from orchestrator.server.http.middleware import Gate
from orchestrator.server.http.routing import Endpoint, Routes
from orchestrator.server.openai import audio, chat, completions, images, videos
from orchestrator.server.routes import admin, operations, pipeline
from orchestrator.server.sessions.endpoint import Lobby
from orchestrator.server.state import ServerState

_ROUTES: dict[str, Endpoint] = {
    "POST /v1/pipeline/generate": pipeline.generate,
    "POST /v1/chat/completions": chat.chat,
    "POST /v1/completions": completions.complete,
    "POST /v1/audio/speech": audio.speak,
    "POST /v1/audio/transcriptions": audio.transcribe,
    "POST /v1/audio/translations": audio.translate,
    "POST /v1/images/generations": images.paint,
    "POST /v1/videos": videos.create,
    "POST /v1/videos/sync": videos.create_and_wait,
    "GET /v1/videos": videos.list_videos,
    "GET /v1/videos/{job_id}": videos.retrieve,
    "DELETE /v1/videos/{job_id}": videos.delete,
    "GET /v1/videos/{job_id}/content": videos.download,
    "GET /v1/models": operations.list_models,
    "GET /v1/models/{name:path}": operations.get_model,
    "GET HEAD /health": operations.health,
    "GET /status": operations.status,
    "GET /metrics": operations.metrics,
    "GET HEAD /": page.file,
    "GET HEAD /page/{name}": page.file,
}


def create_app(server: ServerState) -> ASGIApp:
    table = _ROUTES if server.settings.admin_key is None else _ROUTES | admin.ROUTES
    sockets = {"/v1/sessions": Lobby(server.settings).receive}
    gate = Gate(server, Routes(table), sockets).enter
    if not (origins := server.settings.allowed_origins):
        return gate
    # Outside the check of the key, which a browser's preflight does not carry.
    return CORSMiddleware(
        gate, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )
