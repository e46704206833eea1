"""Renders a chat with its tools, tool calls and tool results, whatever the model's template knows.

What a template knows is found by rendering a sample chat. A template that leaves out tools or calls
would lose them silently, so for such a model they are written into the messages' text, in the
Hermes format.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from orchestrator import InvalidRequest, SamplingParams

from ...chats import Messages
from ...reasoning import TAGS
from .tool_formats import HERMES, HERMES_SYNTAX, KNOWN_FORMATS, ToolFormat

logger = logging.getLogger("omni_run")

Tools = Sequence[dict[str, Any]]

_LISTED, _CALLED = "sample_listed", "sample_called"
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _LISTED,
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A sample."}},
            "required": ["key"],
        },
    },
}
_SAMPLE_CALL = {
    "id": "sample123",
    "type": "function",
    "function": {"name": _CALLED, "arguments": {"key": "value"}},
}
_SAMPLE_CHAT: Messages = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
    {"role": "tool", "content": "Done", "tool_call_id": _SAMPLE_CALL["id"]},
]


def offered_tools(params: SamplingParams) -> Tools:
    """The tools that the model is told about."""
    return () if params.tool_choice == "none" else params.tools or ()


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)  # There may be several templates, by name.

    def render(self, messages: Messages, params: SamplingParams) -> str:
        """The text of the chat, up to where the model's answer begins."""
        tools, variables = offered_tools(params), params.chat_template_kwargs or {}
        self._check_variables(variables)
        if tools or any(message.get("tool_calls") for message in messages):
            messages = [_read_calls(message, index) for index, message in enumerate(messages)]
            if not (self.knows_tools if tools else _CALLED in self._sample_without_tools):
                messages, tools = _with_tools_as_text(messages, tools), ()
            elif self.tool_format and self.tool_format.short_ids:
                messages = [_with_short_ids(message) for message in messages]
        try:
            return self._apply(messages, tools, variables)
        except (TemplateError, TypeError) as error:
            raise InvalidRequest(f"The chat template refuses these messages: {error}") from None

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """How the model writes a call after `render` has offered it tools. None if unknown."""
        if not self.knows_tools:
            return HERMES
        sample = "".join(self._sample_with_tools.split())
        for known in KNOWN_FORMATS:
            if known.signature.replace("NAME", _CALLED) in sample:
                return known
        field = (self._tokenizer.response_template or {}).get("fields", {}).get("tool_calls")
        return ToolFormat(field=field) if field else None

    @cached_property
    def reasoning_tag(self) -> str | None:
        """The tag that opens this model's reasoning, if its template or vocabulary has one."""
        added = self._tokenizer.get_added_vocab()
        return next((tag for tag, end in TAGS.items() if end in self._source or end in added), None)

    @property
    def knows_tools(self) -> bool:
        """Whether the template itself writes both the tools and the calls."""
        return _LISTED in self._sample_with_tools and _CALLED in self._sample_with_tools

    @cached_property
    def _sample_with_tools(self) -> str:
        return self._sample([_SAMPLE_TOOL])

    @cached_property
    def _sample_without_tools(self) -> str:
        return self._sample(())

    def _sample(self, tools: Tools) -> str:
        try:
            return self._apply(_SAMPLE_CHAT, tools, {})
        except (TemplateError, TypeError):
            return ""

    def _apply(self, messages: Messages, tools: Tools, variables: Mapping[str, Any]) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
        return text

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        for name in variables:
            if not isinstance(name, str) or name in self._reserved:
                raise InvalidRequest(
                    f"chat_template_kwargs can't set {name!r}. It holds only the template's own "
                    "variables, such as enable_thinking."
                )
            if name not in self._source:
                _mention_unused(name[:80])

    @cached_property
    def _reserved(self) -> set[str]:
        """Names that transformers would take for its own options, such as another template."""
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*options, "messages", "conversations"} - {"documents"}


@lru_cache(64)
def _mention_unused(name: str) -> None:
    logger.warning("chat_template_kwargs has %r, which this model's template does not use.", name)


def _read_calls(message: dict[str, Any], index: int) -> dict[str, Any]:
    """The message with its calls' arguments as dicts. OpenAI's form has them as JSON text."""
    if not (calls := message.get("tool_calls")):
        return message
    try:
        return {**message, "tool_calls": [_read_call(call) for call in calls]}
    except (KeyError, TypeError, ValueError):
        raise InvalidRequest(
            f"messages[{index}].tool_calls must be a list of calls such as "
            '{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}, '
            "whose arguments are a JSON object"
        ) from None


def _read_call(call: Any) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    return {**call, "function": {"name": name, "arguments": arguments}}


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    def shorten(call_id: Any) -> str:
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": shorten(message.get("tool_call_id"))}
    calls = [{**call, "id": shorten(call.get("id"))} for call in message.get("tool_calls") or ()]
    return {**message, "tool_calls": calls} if calls else message


def _with_tools_as_text(messages: Messages, tools: Tools) -> Messages:
    """The chat with no `tool` role or `tool_calls`, and the tools in the first user message."""
    plain: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # As one message, since some templates insist that the roles alternate.
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if tools:
        # Not in a system message, which some templates drop or refuse.
        at = next((index for index, each in enumerate(plain) if each["role"] == "user"), 0)
        plain[at] = {**plain[at], "content": f"{_instructions(tools)}\n\n{plain[at]['content']}"}
    return plain


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    plain = dict(message)
    if calls := plain.pop("tool_calls", None):
        written = HERMES_SYNTAX.write([call["function"] for call in calls])
        plain["content"] = f"{plain['content']}\n{written}".lstrip()
    return plain


def _instructions(tools: Tools) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = HERMES_SYNTAX.write([{"name": "function_name", "arguments": {"parameter": "value"}}])
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
