"""Writes the grammars of JSON answers and of tool calls, in llguidance's dialect of Lark.

Markup such as `<tool_call>` is one special token in some vocabularies and ordinary text in others.
A Lark string matches only ordinary tokens, so markup goes through `GrammarWriter._literal`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator import InvalidRequest

from ...reasoning import TAGS
from .tool_formats import CallSyntax

# JSON is written on one line. Given free whitespace, a small model fills its tokens with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = r"/(?s:.*)/"
# Keywords that can admit or demand members which `properties` does not list.
_OPENING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class Reasoning:
    """A block of reasoning that may come before the answer."""

    tag: str
    is_open: bool
    """Whether the prompt ends inside the block, so that the model must close it."""


class GrammarWriter:
    """Each public method returns a whole grammar."""

    def __init__(self, special_tokens: Mapping[str, int], reasoning: Reasoning | None) -> None:
        self._special_tokens = special_tokens
        self._reasoning = reasoning

    def json(self, schema: dict[str, Any]) -> str:
        return self._grammar([f"answer: {_json(schema)}"])

    def calls(
        self, syntax: CallSyntax, functions: list[dict[str, Any]], *, several: bool, in_text: bool
    ) -> str:
        """One call, or `several`. With `in_text`, free text comes first, and may be all.

        Each function's `parameters` are what `arguments_schema` gives.
        """
        literal = self._literal
        more = f"({literal(syntax.separator)} call)*" if several and syntax.separator else ""
        # SentencePiece models write a space after the trigger.
        space = "" if syntax.bare or syntax.lead.isspace() else '" "?'
        rules = [f"calls: {space} {literal(syntax.lead)} call {more} {literal(syntax.closing)}"]
        if syntax.bare:
            text = r"| /\s*([^{\s](?s:.*))?/" if in_text else ""
            rules.append(f"answer: ({literal(syntax.trigger)})? calls {text}")
        elif in_text:
            rules += self._text_through("triggered", syntax.trigger)
            rules.append(f"answer: triggered calls | {_ANY_TEXT}")
        else:
            rules.append(f"answer: {literal(syntax.trigger)} calls")
        choices = []
        for index, function in enumerate(functions):
            head = literal(syntax.head_for(function["name"]))
            choices.append(f"{head} arguments_{index} {literal(syntax.tail)}")
            schema = _json(function["parameters"], lenient=function.get("strict") is False)
            rules.append(f"arguments_{index}: {schema}")
        return self._grammar([*rules, f"call: {' | '.join(choices)}"])

    def _grammar(self, rules: list[str]) -> str:
        if self._reasoning is None:
            return "\n".join(["start: answer", *rules])
        tag = self._reasoning.tag
        rules = [*rules, *self._text_through("reasoned", TAGS[tag]), r"GAP: /[ \n]{1,2}/"]
        if self._reasoning.is_open:
            return "\n".join(["start: reasoned GAP? answer", *rules])
        # A lazy rule wins over free text, which would match the tag too.
        opening = f"opening{'' if tag in self._special_tokens else '[lazy]'}: {self._literal(tag)}"
        return "\n".join(["start: (opening reasoned GAP?)? answer", opening, *rules])

    def _text_through(self, name: str, marker: str) -> list[str]:
        """Rules for any text up to and including the first `marker`, however it is tokenized."""
        token = self._special_tokens.get(marker)
        return [
            f"{name}: {name}_spelled" + ("" if token is None else f" | {_ANY_TEXT} <[{token}]>"),
            f"{name}_spelled[lazy]: {_ANY_TEXT} {json.dumps(marker)}",
        ]

    def _literal(self, text: str) -> str:
        special = [re.escape(token) for token in self._special_tokens if token in text]
        pieces = re.split(f"({'|'.join(special)})", text) if special else [text]
        return " ".join(
            f"<[{self._special_tokens[piece]}]>"
            if piece in self._special_tokens
            else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )


def _json(schema: dict[str, Any], *, lenient: bool = False) -> str:
    options = {"x-guidance": {**_LAYOUT, "lenient": lenient}}
    return "%json " + json.dumps(schema | options)


def arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters that it lists, unless its schema says otherwise."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema["type"] != "object":
        raise InvalidRequest(f"The parameters of {function['name']} must have the type object")
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return schema
    is_closed = listed.keys() >= set(map(str, required)) and _OPENING_KEYWORDS.isdisjoint(schema)
    return {"additionalProperties": False, **schema} if is_closed else schema
