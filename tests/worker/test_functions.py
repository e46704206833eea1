"""Which parameter of a function stage gets the request. Annotations here are strings."""

from __future__ import annotations

from functools import partial, wraps
from typing import TYPE_CHECKING

import pytest

import orchestrator
from orchestrator import Request
from orchestrator import Request as Alias
from orchestrator.testing import run_stage
from orchestrator.worker.loader import describe

if TYPE_CHECKING:
    from decimal import Decimal


def second(text, request: Request):
    return text + request.prompt["own"]


def keyword(text: Decimal, mark="", *, asked: Alias | None = None):
    return second(text, asked) + mark


def positional(text, request: orchestrator.Request, /):
    return second(text, request)


def alone(request: Request):
    return second(request.input, request)


def evaluated(text, request):
    return second(text, request)


evaluated.__annotations__["request"] = Request


class Callable:
    async def __call__(self, text, request: Request):
        return second(text, request)


def defined_with(names, source):
    exec(source, names)
    return names["function"]


@pytest.mark.parametrize(
    "function",
    [
        *(second, keyword, positional, alone, evaluated, Callable(), partial(keyword, mark="")),
        wraps(second)(lambda *args, **kwargs: second(*args, **kwargs)),
        defined_with({"f": second}, "def function(text, r: 'omni.Request'): return f(text, r)"),
    ],
)
def test_a_parameter_annotated_request_gets_it(function):
    assert run_stage(function, [{"prompt": "a", "own": "b"}])[0].value == "ab"


def test_it_is_not_among_the_engine_args():
    assert (describe(keyword, "").arguments, describe(second, "").required) == (("mark",), ())


@pytest.mark.parametrize("names", [{"Request": dict}, {}])
def test_an_input_of_another_class_of_that_name_is_not_ours(names):
    function = defined_with(names, "def function(value: 'Request'): return value")
    assert run_stage(function, ["a"])[0].value == "a"
