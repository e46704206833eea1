"""Makes a stage of a plain or async function."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from orchestrator.worker.request import Request
from orchestrator.worker.stage import Stage

_REQUEST_BY_NAME = r"(Optional\[)?(\w+\.)*Request(\]| \| None)?"


class FunctionStage(Stage):
    """Calls a function with the request's input and the `engine_args`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def process(self, request: Request) -> Any:
        return self._function(request.input)


class _RequestFunctionStage(Stage):
    """The same for a function that takes the request too; or, as its first parameter, alone."""

    def __init__(self, function: Callable[..., Any], parameter: inspect.Parameter) -> None:
        self._function, self._parameter = function, parameter
        self._alone = next(iter(inspect.signature(function).parameters)) == parameter.name

    def process(self, request: Request) -> Any:
        inputs = () if self._alone else (request.input,)
        if self._parameter.kind is inspect.Parameter.POSITIONAL_ONLY:
            return self._function(*inputs, request)
        return self._function(*inputs, **{self._parameter.name: request})


def function_stage(function: Callable[..., Any], engine_args: dict[str, Any]) -> Stage:
    bound = partial(function, **engine_args) if engine_args else function
    parameter = request_parameter(function)
    return FunctionStage(bound) if parameter is None else _RequestFunctionStage(bound, parameter)


def is_async(function: Callable[..., Any]) -> bool:
    """Whether it is an `async def`, or a `partial` or a callable object that leads to one."""
    function = _inner(function)
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def request_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    """The parameter that is annotated `Request` or `Request | None`, if there is one."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A function written in C may not tell.
        return None
    names = getattr(inspect.unwrap(_inner(function)), "__globals__", {})
    found = (each for each in parameters if _is_request(each, names, each is parameters[0]))
    return next(found, None)


def _is_request(parameter: inspect.Parameter, names: dict[str, Any], is_first: bool) -> bool:
    """Annotations are evaluated one by one, since the others may name what is not imported."""
    if isinstance(annotation := parameter.annotation, str):
        text = annotation.strip("'\"")
        try:
            annotation = eval(text, names)
        except Exception:  # As with an import under `TYPE_CHECKING`, or a pickled function.
            may_be_input = is_first and parameter.name != "request"  # Of another class `Request`.
            return not may_be_input and re.fullmatch(_REQUEST_BY_NAME, text) is not None
    return annotation in (Request, Request | None)


def _inner(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__
