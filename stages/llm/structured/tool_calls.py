"""Separates a model's tool calls from its answer while the text streams."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from .tool_formats import ToolFormat


class ToolCallParser:
    """`push` each piece of text and then `finish`. Together they return the text outside calls.

    The schemas of `tools` give types to arguments that the format writes as plain text. Without
    `in_text`, an answer that does not begin with a call has none, whatever markup it quotes.
    """

    def __init__(
        self, tokenizer: Any, form: ToolFormat, tools: Sequence[dict[str, Any]], *, in_text: bool
    ) -> None:
        fields = {"content": {}, "tool_calls": form.field}
        self._parser = tokenizer.get_response_parser(
            {"start_anchor_pattern": "^", "fields": fields},
            prefix="",
            tools=None if form.syntax else list(tools),
        )
        markup = str(form.field).replace("\\", "")
        self.tags = [token for token in tokenizer.get_added_vocab() if token in markup]
        """The tokens of the format's markup, which the parser must see even if they are special."""
        self.functions: list[dict[str, str]] = []
        """The `name` and JSON `arguments` of each complete call."""
        names = [tool["function"]["name"] for tool in tools]
        # How a call would begin. Emptied once the answer's start has decided whether it is one.
        self._openings = () if in_text or not form.syntax else form.syntax.openings(names)
        self._start = ""
        self._has_no_calls = False

    def push(self, text: str) -> str:
        if self._openings:
            self._start += text
            self._has_no_calls = not self._start.startswith(self._openings)
            if self._has_no_calls and any(each.startswith(self._start) for each in self._openings):
                return ""
            text, self._start, self._openings = self._start, "", ()
        if self._has_no_calls:
            return text
        return self._read(lambda: self._parser.feed(text))

    def finish(self) -> str:
        """What was held back. Don't call it on text that was cut short, perhaps inside a call."""
        if self._has_no_calls:
            return self._start
        return self._read(lambda: self._parser.finalize()[1])

    def _read(self, parse: Callable[[], list[dict[str, Any]]]) -> str:
        text = ""
        try:
            for event in parse():
                if event["field"] == "content":
                    text += event.get("text", "")
                elif event["type"] == "region_close":
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    self.functions += [_function_of(call) for call in calls]
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"The model wrote a tool call that can't be read: {error!s:.300}"
            ) from None
        return "" if self.functions and text.isspace() else text


def _function_of(call: dict[str, Any]) -> dict[str, str]:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False, allow_nan=False)
    return {"name": function["name"], "arguments": arguments}
