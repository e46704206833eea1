"""Renders a stage's `input_template` for a request. It is imported only by a stage that has one."""

from __future__ import annotations

import traceback
from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any

from jinja2 import StrictUndefined, Undefined, UndefinedError

from orchestrator.config.naming import template_name
from orchestrator.config.template import FUNCTIONS, compile_template
from orchestrator.errors import InvalidRequest, nearest
from orchestrator.media.decoding import KINDS
from orchestrator.media.prompts import with_media
from orchestrator.wire.chat import MEDIA, is_chat, last_user_text, with_last_user_text
from orchestrator.wire.merge import type_of
from orchestrator.worker.errors import MissingName
from orchestrator.worker.request import Request

_MAX_NAMES_LISTED = 20
_MODEL_INPUTS = ("messages", "prompt_token_ids", MEDIA)  # Of a prompt, for its first stages.
_NOT_TEXT = {
    "tensor": "Use .tolist() for its numbers",
    **dict.fromkeys(KINDS, "Leave it out: media reach the model beside the text"),
}


class InputTemplate:
    def __init__(self, source: str, reads_prompt: bool) -> None:
        self._template, self._names = compile_template(source, _printable)
        self._reads_prompt = reads_prompt

    def apply(self, request: Request) -> None:
        """Replace the request's input with the rendered text."""
        given, variables = request.input, _variables(request)
        try:
            request.input = text = self._template.render({**FUNCTIONS, **variables})
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {each.lineno}" for each in frames if each.filename == "<template>"]
            reason = self._explain(error, variables)
            kind = MissingName if isinstance(error, UndefinedError) else InvalidRequest
            raise kind(f"input_template{''.join(lines[-1:])}: {reason}") from None
        media = _as_media(given)
        if self._reads_prompt:
            # An input hook may have turned a prompt that is an image, say, into something else.
            media = media or _as_media(request.prompt.get("prompt"))
            request.rendered_prompt = with_media(_with_text(request.prompt, text), media)
        elif media:
            columns = {k: v for k, v in request.prompt.items() if k not in _MODEL_INPUTS}
            request.rendered_prompt = with_media({**columns, "prompt": text}, media)

    def _explain(self, error: Exception, variables: dict[str, Any]) -> str:
        for name in self._names - variables.keys():
            if isinstance(error, UndefinedError) and error.message == f"{name!r} is undefined":
                known = [each for each in variables if each.isidentifier()]
                if (meant := nearest(name, known)) is not None:
                    return f"the prompt has no {name!r}. Did you mean {meant!r}?"
                names = ", ".join(each[:40] for each in known[:_MAX_NAMES_LISTED])
                return f"the prompt has no {name!r}. The template can use: {names}."
        return str(error) or type(error).__name__


def _variables(request: Request) -> dict[str, Any]:
    prompt = request.prompt
    columns = {key: value for key, value in prompt.items() if isinstance(key, str)}
    found = {"meta": request.meta, "round": request.round, "row": prompt}
    keys_by_name: dict[str, list[str]] = {}
    for key in columns:
        keys_by_name.setdefault(template_name(key), []).append(key)
    for name, (key, *others) in keys_by_name.items():
        if others:
            hint = f"{name!r} could be {key!r} or {others[0]!r}. Write row[{key!r}]."
            found[name] = StrictUndefined(hint)
        else:
            found[name] = columns[key]
    found |= columns
    if request.input is not prompt:
        found["input"] = request.input
    # Otherwise the prompt has no `prompt` key, and the stage would have got the whole dict.
    elif is_chat(prompt.get("messages")):
        found["input"] = last_user_text(prompt["messages"])
    elif prompt.keys().isdisjoint((MEDIA, "prompt_token_ids")):
        found.setdefault("input", prompt)
    return found


def _with_text(prompt: dict[str, Any], text: str) -> dict[str, Any]:
    """The prompt with `text` as what the user says. Its media and earlier turns stay."""
    given = prompt.get("prompt")
    result = {**prompt, "prompt": text}
    result.pop("prompt_token_ids", None)
    if is_chat(prompt.get("messages")) and isinstance(given, str | None):
        result["messages"] = with_last_user_text(prompt["messages"], text)
        if result["messages"][-1]["role"] != "user":
            del result["prompt"]  # After a tool's result, for example, it would be a new turn.
    return result


def _as_media(value: Any) -> dict[str, Any]:
    """The value as `multi_modal_data`, which is empty unless it is sound, images or video."""
    return {kind: value} if (kind := type_of(value)) in KINDS else {}


def _printable(value: Any) -> Any:
    """Refuse what Python would print as an abridged array or an address, and not as its content."""
    if isinstance(value, str):
        return value
    unseen: list[Any] = [value]
    while unseen:
        if isinstance(each := unseen.pop(), dict | list | tuple | ValuesView | ItemsView):
            unseen.extend(each.values() if isinstance(each, dict) else each)
        elif isinstance(each, Undefined):
            str(each)  # Raises, with the name.
        elif advice := _advice_if_not_text(each):
            raise TypeError(f"a value of type {type(each).__name__} is not text. {advice}.")
    return "" if value is None else value


def _advice_if_not_text(value: Any) -> str | None:
    if isinstance(value, bytes):
        return "Use .decode()"
    if isinstance(value, Iterator):
        return "Add `| join` or `| list`"
    return "Call it, or check its name" if callable(value) else _NOT_TEXT.get(type_of(value))
