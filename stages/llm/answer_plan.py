"""Decides, from a request's `response_format` and tools, how its answer is constrained and read."""

from __future__ import annotations

import hashlib
import re
from functools import partial
from typing import Any

from llguidance import LLMatcher

from orchestrator import InvalidRequest, SamplingParams

from ..reasoning import TAGS, open_tag_at_end
from .model import LanguageModel
from .reply import Reply
from .structured.chat_template import offered_tools
from .structured.constraint import Constraint
from .structured.grammar import GrammarWriter, Reasoning, arguments_schema
from .structured.schema import parse_valid, read_schema
from .structured.tool_calls import ToolCallParser
from .structured.tool_formats import HERMES, NAME, ToolFormat
from .text import prompt_ending


class AnswerPlan:
    """What the completions of one request share. What can't be honoured raises `InvalidRequest`."""

    def __init__(
        self, model: LanguageModel, params: SamplingParams, prompt: list[int], *, is_chat: bool
    ) -> None:
        self._model = model
        self._params = params
        self._prompt = prompt
        self._is_chat = is_chat
        self._forced = params.tool_choice not in (None, "auto", "none")
        self._schema = None if self._forced else _schema_of(params.response_format)
        functions = _callable_functions(params)
        self._functions = {each["name"]: each for each in functions}
        self._several = params.parallel_tool_calls and not isinstance(params.tool_choice, dict)
        if self._forced and not model.chat_template.knows_tools:
            self._several = False  # A model that never learned to call does not know when to stop.
        self._format = self._pick_format() if functions else None
        self._grammars = self._compile(functions)

    @property
    def is_json(self) -> bool:
        """Whether the answer's text, if it has any, must be JSON."""
        return self._schema is not None

    def constraint(self) -> Constraint | None:
        """A new one for each completion. None if the model writes freely."""
        return self._model.grammars.start(self._grammars) if self._grammars else None

    def call_parser(self) -> ToolCallParser | None:
        if self._format is None:
            return None
        tools = offered_tools(self._params)
        return ToolCallParser(self._model.tokenizer, self._format, tools, in_text=not self.is_json)

    def meta(self, reply: Reply) -> dict[str, Any]:
        """The `tool_calls` or `parsed` of a finished completion, and any new `finish_reason`.

        Raises `ValueError` if they are not valid.
        """
        if reply.calls and (functions := reply.calls.functions):
            for function in functions:
                self._check_call(function["name"], function["arguments"])
            # The ids differ within a conversation, and a seeded request repeats them.
            origin = hashlib.sha256(repr((self._prompt, reply.token_ids)).encode()).hexdigest()
            calls = [
                {"id": f"call_{origin[:22]}{index:02}", "type": "function", "function": function}
                for index, function in enumerate(functions if self._several else functions[:1])
            ]
            reason = "tool_calls" if reply.is_whole else reply.finish_reason
            return {"tool_calls": calls, "finish_reason": reason}
        if self._schema is None or not reply.is_whole or not self._params.detokenize:
            return {}
        return {"parsed": parse_valid(reply.text, self._schema, "response_format")}

    def _check_call(self, name: str, arguments: str) -> None:
        if (function := self._functions.get(name)) is None:
            raise ValueError(f"The model called {name!r:.100}, which is not among the tools")
        if self._grammars and function.get("strict") is not False:
            parse_valid(arguments, function["parameters"], f"the tool {name}")

    def _pick_format(self) -> ToolFormat:
        own = self._model.chat_template.tool_format
        if own and own.syntax:
            return own
        if self._forced:  # A grammar leads any model through this format.
            return HERMES
        if own is None:
            raise InvalidRequest(
                "tool_choice auto needs to recognize this model's tool calls, but their format is "
                "not a known one, and its tokenizer has no response_template for them. Set "
                'tool_choice to "required" or to a function.'
            )
        if self.is_json or any(each.get("strict") for each in self._functions.values()):
            raise InvalidRequest(
                "This model's tool calls are not JSON, so tool_choice auto can't be combined with "
                'response_format or a strict tool. Leave that out, or use tool_choice "required".'
            )
        return own

    def _compile(self, functions: list[dict[str, Any]]) -> list[LLMatcher]:
        """The grammars of which the answer must follow one."""
        syntax = self._format.syntax if self._format else None
        if self._schema is None and syntax is None:
            return []
        compiler = self._model.grammars
        writer = GrammarWriter(compiler.special_tokens, self._reasoning())
        grammars = []
        if self._schema is not None:
            grammars.append(compiler.compile(writer.json(self._schema), "response_format"))
        if syntax:
            in_text = not self._forced and self._schema is None
            write = partial(writer.calls, syntax, several=self._several, in_text=in_text)
            try:
                grammars.append(compiler.compile(write(functions), "tools"))
            except InvalidRequest:
                for function in functions:  # To name the one at fault.
                    compiler.compile(write([function]), f"the tool {function['name']}")
                raise
        return grammars

    def _reasoning(self) -> Reasoning | None:
        if not self._is_chat:
            return None
        ending = prompt_ending(self._model.tokenizer, self._prompt)
        if tag := open_tag_at_end(ending):
            return Reasoning(tag, is_open=True)
        tag = self._model.chat_template.reasoning_tag
        # A template turns reasoning off by writing an empty block.
        if tag is None or ending.rstrip().endswith(TAGS[tag]):
            return None
        return Reasoning(tag, is_open=False)


def _schema_of(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    match response_format:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return read_schema(schema, "response_format")
    return None


def _callable_functions(params: SamplingParams) -> list[dict[str, Any]]:
    """The functions that `tool_choice` lets the model call, each with its arguments' schema."""
    functions = {tool["function"]["name"]: tool["function"] for tool in offered_tools(params)}
    if functions and not params.detokenize:
        raise InvalidRequest("tools need detokenize to be true")
    for name in functions:
        if not re.fullmatch(NAME, name):
            raise InvalidRequest(
                f"tools has the name {name!r}. Use only letters, digits and the marks _ - . : /"
            )
    if isinstance(params.tool_choice, dict):
        if (name := params.tool_choice["function"]["name"]) not in functions:
            raise InvalidRequest(f"tool_choice names {name!r}, which is not among the tools")
        functions = {name: functions[name]}
    if params.tool_choice == "required" and not functions:
        raise InvalidRequest('tool_choice is "required", but there are no tools')
    return [
        {**each, "parameters": read_schema(arguments_schema(each), f"the tool {name}")}
        for name, each in functions.items()
    ]
