"""Which function answers a request. Most paths are fixed, and cost one look in a dict."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Scope

from orchestrator.server.errors import ApiError, not_found

Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass
class Route:
    pattern: str
    endpoints: dict[str, Endpoint] = field(default_factory=dict)  # By method.

    def endpoint(self, scope: Scope) -> Endpoint:
        if (found := self.endpoints.get(scope["method"])) is not None:
            return found
        if not self.endpoints:
            raise no_such_path(scope)
        message = f"Method Not Allowed: {_line(scope)}"
        allowed = {"allow": ", ".join(self.endpoints)}
        raise ApiError(405, "invalid_request", message, headers=allowed)


class Routes:
    def __init__(self, table: Mapping[str, Endpoint]) -> None:
        """A key is methods and a pattern, such as `GET HEAD /page/{name}`."""
        routes: dict[str, Route] = {}
        for words, endpoint in table.items():
            *methods, path = words.split()
            routes.setdefault(path, Route(path)).endpoints |= dict.fromkeys(methods, endpoint)
        self._fixed = {path: each for path, each in routes.items() if "{" not in path}
        self._open = [(compile_path(path)[0], each) for path, each in routes.items() if "{" in path]

    def find(self, scope: Scope) -> Route:
        """It adds the path's parameters to the scope. All unknown paths share one route."""
        if (route := self._fixed.get(scope["path"])) is not None:
            return route
        for expression, route in self._open:
            if found := expression.match(scope["path"]):
                scope["path_params"] = found.groupdict()
                return route
        return Route("other")


def no_such_path(scope: Scope) -> ApiError:
    return not_found(f"Not Found: {_line(scope)}")


def _line(scope: Scope) -> str:
    return f"{scope['method']} {scope['path'][:200]}"
