"""JSON answers and tool calls: how they are asked for, and how they are read from a stream.

Some servers ignore `response_format` or `tool_choice` without a word, so the finished answer is
checked against what was asked.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from orchestrator import InvalidRequest


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class UnusableAnswer(Exception):
    """The answer lacks the form that was asked for. The message follows the server's address."""


def with_portable_tools(body: dict[str, Any]) -> dict[str, Any]:
    """The request, with its tools in the form that the most servers act on."""
    tools, choice = body.get("tools") or [], body.get("tool_choice")
    if isinstance(choice, dict):
        # llama.cpp reads a named function as "auto". This says the same to every server.
        name = choice["function"]["name"]
        if not (named := [tool for tool in tools if tool["function"]["name"] == name]):
            raise InvalidRequest(f"tool_choice names {name!r}, which is not among the tools")
        return body | {"tools": named, "tool_choice": "required", "parallel_tool_calls": False}
    if tools:
        return body
    if choice == "required":
        raise InvalidRequest('tool_choice is "required", but there are no tools')
    # OpenAI refuses these fields unless there are tools.
    return body | dict.fromkeys(("tools", "tool_choice", "parallel_tool_calls"))


@dataclass
class _PartialCall:
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class StreamedToolCalls:
    """Puts together the tool calls of one choice from their deltas."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._latest: dict[int | None, _PartialCall] = {}  # By index.

    def add(self, delta: ToolCallDelta) -> None:
        call = self._latest.get(delta.index)
        # Some servers give every call the same index, or none, so a new id also begins a call.
        if call is None or (delta.id and call.id and delta.id != call.id):
            self._calls.append(call := _PartialCall(delta.id))
            self._latest[delta.index] = call
        if delta.function is not None:
            call.name = delta.function.name or call.name
            call.arguments.append(delta.function.arguments or "")

    def finish(self, *, is_cut: bool) -> list[dict[str, Any]]:
        """The calls in OpenAI's form. If the answer was cut short, only the complete ones."""
        calls = []
        for call in self._calls:
            arguments = "".join(call.arguments)
            if not arguments and not (is_cut and call is self._calls[-1]):
                arguments = "{}"
            if call.name and isinstance(_parse(arguments).get("parsed"), dict):
                function = {"name": call.name, "arguments": arguments}
                call_id = call.id or f"call_{secrets.token_hex(12)}"
                calls.append({"id": call_id, "type": "function", "function": function})
            elif not is_cut:
                shown = f"{call.name!r:.80} with {arguments!r:.200}"
                raise UnusableAnswer(f"sent a tool call that can't be read: {shown}")
        return calls


def structured_meta(
    body: Mapping[str, Any], text: str, calls: StreamedToolCalls, finish_reason: str | None
) -> dict[str, Any]:
    """A finished choice's `tool_calls` or `parsed`, and any new `finish_reason`."""
    is_cut = finish_reason in ("length", "content_filter")
    if complete := calls.finish(is_cut=is_cut):
        if body.get("parallel_tool_calls") is False:
            del complete[1:]
        return {"tool_calls": complete, "finish_reason": finish_reason if is_cut else "tool_calls"}
    if is_cut:
        return {}
    may_be_stopped = body.get("stop") or body.get("stop_token_ids")
    if body.get("tool_choice") == "required" and not may_be_stopped:
        raise UnusableAnswer(
            "answered without the tool call that tool_choice demands. Check that the server and "
            "its model's chat template support tools."
        )
    if body.get("response_format", {}).get("type") not in ("json_object", "json_schema"):
        return {}
    if not (found := _parse(text)) and not may_be_stopped:
        raise UnusableAnswer(
            f"did not act on response_format: its answer is not JSON, but {text!r:.100}"
        )
    return found


def _parse(text: str) -> dict[str, Any]:
    """`{"parsed": value}`, or nothing if the text is not JSON. The value itself may be None."""
    try:
        return {"parsed": json.loads(text, parse_constant=int)}  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return {}
