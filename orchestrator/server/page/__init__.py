"""The page at `/`. Its files hold no secret and no data, so they need no key."""

from __future__ import annotations

from importlib import resources

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_FILES = {
    each.name: (each.read_bytes(), media_type)
    for each in resources.files(__name__).iterdir()
    if (media_type := _MEDIA_TYPES.get(each.name.rpartition(".")[2]))
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src blob: data:; media-src blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


async def file(request: Request) -> Response:
    if (found := _FILES.get(request.path_params.get("name", "index.html"))) is None:
        raise HTTPException(404)
    return Response(found[0], headers=_HEADERS, media_type=found[1])
