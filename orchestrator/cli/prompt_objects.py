"""What a row of a prompt file means: the keys that take effect, and those that come along."""

from __future__ import annotations

import json
import logging
import os
from typing import Any

import msgspec

from orchestrator.config.graph import OUTPUT_TYPES
from orchestrator.errors import suggest

_CONTENT = ("prompt", "messages", "prompt_token_ids", "multi_modal_data")
_SHAPES: dict[str, tuple[Any, str]] = {
    "id": (str | int | float, "text or a number"),
    "prompt": (Any, ""),
    "messages": (list[dict[str, Any]], 'a list such as [{"role": "user", "content": "Hi"}]'),
    "prompt_token_ids": (list[int], "a list of whole numbers"),
    "negative_prompt": (str | dict[str, Any], "text"),
    "modalities": (str | list[str], 'a list such as ["text"]'),
    "sampling_params": (dict[str, Any] | list[dict[str, Any] | None], "an object, or a list"),
    "multi_modal_data": (dict[str, Any], 'an object such as {"audio": "question.wav"}'),
}
_USUAL_COLUMNS = ("text", "question", "instruction", "input", "query", "caption")
_MEDIA = ("audio", "image", "video")
_OPENAI_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "min_tokens", "stop", "seed", "n"),
    *("stop_token_ids", "ignore_eos", "repetition_penalty", "logit_bias", "logprobs"),
)


class BadRow(Exception):
    """One row is wrong. Its reader knows where it is."""


class Prompt(msgspec.Struct, frozen=True):
    value: Any  # For the engine: text or a dict.
    id: str | None = None
    extra: dict[str, Any] = {}

    @property
    def shown(self) -> Any:
        """Its text, or else what stands in for text."""
        if not isinstance(self.value, dict):
            return self.value
        if "prompt" in self.value:
            return self.value["prompt"]
        return {key: self.value[key] for key in _CONTENT if key in self.value}


def check_modalities(names: list[str]) -> str | None:
    """What is wrong with a list of output types, if anything."""
    for name in names:
        if name not in OUTPUT_TYPES:
            return f"{name!r} is not an output type. {suggest(name, OUTPUT_TYPES)}"
    return None


class RowReader:
    """Reads the rows of one file. The first row settles which key holds the prompt."""

    def __init__(self, name: str, folder: str, column: str | None) -> None:
        self._name, self._folder, self._column = name, folder, column
        self._settled = column is not None
        self._mentioned = {"model", "stream", "user", "metadata"}

    def read(self, row: Any) -> Prompt:
        if isinstance(row, str):
            row = {self._column or "prompt": row}
        if not isinstance(row, dict):
            raise BadRow('expected an object such as {"prompt": "Hi"}, one on each line')
        if isinstance(row.get("body"), dict) and ("custom_id" in row or "url" in row):
            row = self._from_openai(row)
        known, extra = self._split(row)
        for key, value in known.items():
            _check_shape(key, value)
        if not any(_filled(known.get(key)) for key in _CONTENT):
            raise BadRow(f"the prompt is empty. Fill in {self._column or 'prompt'!r}")
        self._prepare(known)
        own = {key: value for key, value in extra.items() if key not in _SHAPES}
        return Prompt(own | known, str(known["id"]) if "id" in known else None, extra)

    def _split(self, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keys that take effect, in our spelling and without nulls, and the others."""
        column = self._prompt_key(row)
        known, extra = {}, {}
        for key, value in row.items():
            name = "prompt" if key == column else _plain(key)
            if key != column and (name not in _SHAPES or name == "prompt"):
                extra[key] = value
            elif name in known:
                raise BadRow(f"{name!r} is given twice. Remove one")
            elif value is not None:
                known[name] = value
        return known, extra

    def _prompt_key(self, row: dict[str, Any]) -> str | None:
        keys = {_plain(key): key for key in row}
        has_content = not keys.keys().isdisjoint(_CONTENT)
        if not self._settled:
            usual = [key for key in _USUAL_COLUMNS if key in keys]
            self._column = usual[0] if len(usual) == 1 and not has_content else None
            self._settled = True
        wanted = self._column or "prompt"
        key = wanted if wanted in row else keys.get(_plain(wanted))
        if key is None and (self._column or not has_content):
            found = ", ".join(repr(key) for key in list(row)[:12]) or "none"
            raise BadRow(
                f"there is no {wanted!r} among its keys ({found}). "
                "Add it, or name the right key with --prompt-column"
            )
        return key

    def _prepare(self, known: dict[str, Any]) -> None:
        if isinstance(names := known.get("modalities"), str):
            known["modalities"] = names.replace(",", " ").split()
        if problem := check_modalities(known.get("modalities", [])):
            raise BadRow(f"modalities: {problem}")
        holders = [known.get("multi_modal_data", {})]
        for position, message in enumerate(known.get("messages", ())):
            if (
                "role" not in message
                or (message.get("tool_calls") or message.get("content")) is None
            ):
                raise BadRow(f"messages[{position}] needs a role and content")
            if isinstance(parts := message.get("content"), list):
                holders += [part for part in parts if isinstance(part, dict)]
        for holder in holders:
            for kind in holder.keys() & _MEDIA:
                holder[kind] = self._locate(holder[kind])

    def _locate(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self._locate(each) if isinstance(each, str) else each for each in item]
        if not isinstance(item, str) or item.startswith(("http://", "https://", "data:")):
            return item
        for spelling in (item, item.replace("\\", "/")):
            path = os.path.abspath(os.path.join(self._folder, os.path.expanduser(spelling)))
            if os.path.isfile(path):
                return path
        raise BadRow(f"there is no file {item[:200]!r}. Paths start from {self._folder}")

    def _from_openai(self, line: dict[str, Any]) -> dict[str, Any]:
        """A line of an OpenAI batch file, as a row of our own."""
        body = {key: value for key, value in line["body"].items() if value is not None}
        if "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
        if isinstance(body.get("logprobs"), bool) and body.pop("logprobs"):
            body["logprobs"] = body.pop("top_logprobs", 0)
        if params := {key: body.pop(key) for key in _OPENAI_SAMPLING if key in body}:
            body["sampling_params"] = params
        match body:
            case {"messages": [{"role": "user", "content": str(text)}]}:
                body["prompt"] = text
                del body["messages"]
            case {"input": str()}:
                body["prompt"] = body.pop("input")
        if idle := sorted(body.keys() - _SHAPES.keys() - self._mentioned):
            self._mentioned.update(idle)
            notice = "%s: no built-in stage reads %s; kept under extra."
            logging.getLogger("omni_run").warning(notice, self._name, ", ".join(idle))
        envelope = ("custom_id", "method", "url", "body")
        rest = {key: value for key, value in line.items() if key not in envelope}
        return {"id": line.get("custom_id")} | rest | body


def _plain(key: str) -> str:
    return key.strip().lower().replace(" ", "_")


def _filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def _check_shape(key: str, value: Any) -> None:
    shape, wanted = _SHAPES[key]
    try:
        msgspec.convert(value, shape)
    except msgspec.ValidationError:
        raise BadRow(f"{key} must be {wanted}, not {json.dumps(value):.60}") from None
