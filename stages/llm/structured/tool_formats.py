"""How the common families of models write a tool call.

transformers parses a call, given the `tool_calls` field of a response template. Few tokenizers ship
such a template, and it says nothing of how to constrain a call, so each format here has both.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

NAME = r"[\w.:/-]+"
"""The function names that every format can hold without escaping."""


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """The text around a call's JSON arguments.

    Calls read `trigger lead head ARGUMENTS tail (separator head ARGUMENTS tail)* closing`.
    """

    trigger: str
    lead: str = ""
    head: str
    """`NAME` in it stands for the function's name."""
    tail: str = ""
    separator: str | None
    """None if the model makes one call at a time."""
    closing: str = ""
    bare: bool = False
    """Whether the trigger is optional, so that an answer that starts with `{` is a call."""

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def openings(self, names: list[str]) -> tuple[str, ...]:
        """The texts with which a call of one of these functions can begin."""
        return (self.trigger, *(map(self.head_for, names) if self.bare else ()))

    def write(self, functions: list[dict[str, Any]]) -> str:
        calls = (
            self.head_for(each["name"]) + json.dumps(each["arguments"], ensure_ascii=False)
            for each in functions
        )
        body = (self.separator or "").join(call + self.tail for call in calls)
        return self.trigger + self.lead + body + self.closing


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    field: dict[str, Any]
    """The `tool_calls` field of a transformers response template."""
    signature: str = ""
    """What a chat template of this format writes for a call of `NAME`, without whitespace."""
    syntax: CallSyntax | None = None
    """None if the arguments are not JSON, so that no grammar can be made from their schema."""
    short_ids: bool = False
    """Whether the chat template insists on call ids of nine letters and digits."""


_FROM_JSON = {"type": "function", "function": "{content}"}
_FROM_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

HERMES_SYNTAX = CallSyntax(
    trigger="<tool_call>",
    lead="\n",
    head='{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>\n",
)
HERMES = ToolFormat(
    signature='<tool_call>{"name":"NAME","arguments":',
    syntax=HERMES_SYNTAX,
    field={
        "open_pattern": r"\s*<tool_call>",
        "close": "\n</tool_call>",  # JSON has no line break inside a string, which may hold a tag.
        "content": "json",
        "transform": _FROM_JSON,
    },
)
_LLAMA_3 = ToolFormat(
    signature='{"name":"NAME","parameters":',
    syntax=CallSyntax(
        trigger="<|python_tag|>",
        head='{"name": "NAME", "parameters": ',
        tail="}",
        separator=None,
        bare=True,
    ),
    field={
        "open_pattern": rf'^(?:<\|python_tag\|>)?\{{"name": "(?P<name>{NAME})", "parameters": ',
        "close_pattern": r"\}\Z",
        "content": "json",
        "transform": _FROM_NAME,
    },
)
_MISTRAL_LIST = ToolFormat(
    signature='[TOOL_CALLS][{"name":"NAME","arguments":',
    syntax=CallSyntax(
        trigger="[TOOL_CALLS]",
        lead="[",
        head='{"name": "NAME", "arguments": ',
        tail="}",
        separator=", ",
        closing="]",
    ),
    field={
        "open_pattern": r"\s*\[TOOL_CALLS\]",
        "content": "json",
        "transform_each": True,
        "transform": {
            "type": "function",
            "function": {"name": "{name}", "arguments": "{arguments}"},
        },
    },
    short_ids=True,
)
_MISTRAL_ARGS = ToolFormat(
    signature="[TOOL_CALLS]NAME[ARGS]",
    syntax=CallSyntax(trigger="[TOOL_CALLS]", head="NAME[ARGS]", separator="[TOOL_CALLS]"),
    field={
        "open_pattern": rf"\s*\[TOOL_CALLS\] ?(?P<name>{NAME})\[ARGS\]",
        "close_pattern": r"(?<=\})(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _FROM_NAME,
    },
    short_ids=True,
)
_QWEN_XML = ToolFormat(
    signature="<tool_call><function=NAME>",
    field={
        "open_pattern": rf"\s*<tool_call>\s*<function=(?P<name>{NAME})>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {
            # Only the line breaks next to the tags are markup: a value may be indented code.
            "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": _FROM_NAME,
    },
)

KNOWN_FORMATS = (HERMES, _QWEN_XML, _MISTRAL_LIST, _MISTRAL_ARGS, _LLAMA_3)
