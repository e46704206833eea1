"""The checks on either side of a grammar: of a schema before it is compiled, and of the answer.

llguidance compiles on the thread that runs the batch, so a schema that would stall or crash it is
refused first. Its grammars also admit a few invalid answers, such as 0 for `exclusiveMinimum: 0`
with `maximum: 0.5`, or a listed key spelled with escapes, so each answer is validated as well.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.validators import create
from referencing import Registry

from orchestrator import InvalidRequest

_MOST_CHARACTERS = 500_000
# The time to compile grows with the square of their number.
_MOST_OPTIONAL_PROPERTIES = 2000
# The compiler recurses through them, and a stack overflow would end the worker.
_MOST_OBJECTS_AROUND_REFS = 1000
_MOST_VALIDATION_CPU_S = 1.0
_DATES = FormatChecker(["date"])  # The grammar has a 29 February in every year.


def read_schema(schema: dict[str, Any], owner: str) -> dict[str, Any]:
    """A copy that is safe to compile. It has no `$schema`, so that one dialect applies to all."""
    around_refs: set[int] = set()
    optional = 0

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        nonlocal optional
        if isinstance(node.get("$schema"), str):
            del node["$schema"]
        children = (each for v in node.values() for each in (v if isinstance(v, list) else [v]))
        if "$ref" in node or any(id(each) in around_refs for each in children):
            around_refs.add(id(node))
        if isinstance(listed := node.get("properties"), dict):
            required = node.get("required")
            optional += len(listed.keys() - map(str, required if type(required) is list else ()))
        return node

    def limit(count: int, most: int, what: str) -> None:
        if count > most:
            raise InvalidRequest(
                f"The schema of {owner} has {count} {what}, and may have {most}. Make it smaller."
            )

    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        limit(len(text), _MOST_CHARACTERS, "characters")
        copy: dict[str, Any] = json.loads(text, object_hook=visit)
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The schema of {owner} can't be written as JSON: {error}") from None
    limit(optional, _MOST_OPTIONAL_PROPERTIES, "properties that are not required")
    limit(len(around_refs), _MOST_OBJECTS_AROUND_REFS, "objects that are or hold a $ref")
    return copy


def parse_valid(text: str, schema: dict[str, Any], owner: str) -> Any:
    """The value of JSON that the schema's grammar produced. If invalid, raises `ValueError`."""
    deadline = time.thread_time() + _MOST_VALIDATION_CPU_S

    def in_time(check: Callable[..., Any], *arguments: Any) -> Any:
        if time.thread_time() > deadline:  # Nested references can take exponential time.
            raise TimeoutError("it takes too long")
        return check(*arguments)

    keywords = {name: partial(in_time, check) for name, check in _KEYWORDS.items()}
    validator_type = create(Draft202012Validator.META_SCHEMA, keywords)
    # Without a registry of its own, jsonschema would fetch a `$ref` that is a URL.
    validator = validator_type(schema, registry=Registry(), format_checker=_DATES)
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity.
        fault = next(validator.iter_errors(value), None)
    except Exception as error:  # It must fail this request, and not the whole step.
        raise ValueError(f"The model's JSON for {owner} can't be checked: {error!s:.300}") from None
    if fault is not None:
        raise ValueError(
            f"The model's JSON breaks {fault.validator} in the schema of {owner}, at "
            f"{fault.json_path:.100}: {fault.message:.300}"
        )
    return value


_STANDARD = Draft202012Validator.VALIDATORS


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
    if "patternProperties" not in schema:
        yield from _STANDARD["additionalProperties"](validator, rule, value, schema)


def _items(validator: Any, rule: Any, value: Any, schema: Any) -> Any:
    """Older drafts write `prefixItems` as a list under `items`."""
    name = "prefixItems" if isinstance(rule, list) else "items"
    return _STANDARD[name](validator, rule, value, schema)


def _exclusive(name: str, validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
    """In draft 4 and OpenAPI 3.0 it is a flag, which makes `minimum` or `maximum` exclusive."""
    if isinstance(rule, bool):
        rule = schema.get(name.removeprefix("exclusive").lower()) if rule else None
    if rule is not None:
        yield from _STANDARD[name](validator, rule, value, schema)


# Patterns are left to the grammar, because Python's `re` can take exponential time on one. So is
# `multipleOf`: in floating point, 0.3 is no multiple of 0.1.
_LEFT_TO_THE_GRAMMAR = ("pattern", "patternProperties", "multipleOf")
_KEYWORDS = {name: each for name, each in _STANDARD.items() if name not in _LEFT_TO_THE_GRAMMAR} | {
    "additionalProperties": _additional_properties,
    "items": _items,
    "oneOf": _STANDARD["anyOf"],  # The grammar compiles only if its branches exclude each other.
    **{name: partial(_exclusive, name) for name in ("exclusiveMinimum", "exclusiveMaximum")},
}
