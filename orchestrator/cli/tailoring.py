"""Fits a row to the pipeline: its sampling columns, such as `seed`, and a data set's chat."""

from __future__ import annotations

import logging
import zlib
from typing import Any

import msgspec

from orchestrator.api.batch import BatchOmni
from orchestrator.api.params import LoRARequest
from orchestrator.batch.prompts import Prompt
from orchestrator.batch.prompts.datasets import split_reference
from orchestrator.errors import InvalidRequest
from orchestrator.wire.chat import is_chat, last_user_text


class Tailor:
    def __init__(self, omni: BatchOmni) -> None:
        self._sort = omni.parameters_by_stage
        self._taken = omni.parameter_names()  # A stage that declares none is given all.
        self._converses = omni.converses
        self._mentioned: set[str] = set()

    def fit(self, prompt: Prompt) -> Prompt:
        if self._converses and isinstance(prompt.value, dict):
            prompt = _as_question(prompt)
        return self._with_params(prompt) if prompt.params else prompt

    def _with_params(self, prompt: Prompt) -> Prompt:
        """A column that no stage takes is data like any other, such as a photograph's width."""
        params = dict(prompt.params)
        if isinstance(adapter := params.get("lora_request"), dict):
            # Far above the ids that people choose, and the same in every run.
            number = 2**32 + zlib.crc32(adapter["path"].encode(errors="replace"))
            params["lora_request"] = LoRARequest(adapter["path"], number, adapter["path"])
        dealt = [
            {key: value for key, value in params.items() if names is None or key in names}
            for names in self._taken
        ]
        idle = {key: prompt.params[key] for key in params if not any(key in own for own in dealt)}
        if news := sorted(idle.keys() - self._mentioned):
            self._mentioned.update(news)
            notice = "No stage takes the sampling parameter %s; it is kept under extra."
            logging.getLogger("omni_run").warning(notice, ", ".join(news))
        value = idle | prompt.value | {"sampling_params": self._merged(dealt, prompt.value)}
        return msgspec.structs.replace(prompt, value=value, extra=prompt.extra | idle)

    def _merged(self, dealt: list[dict[str, Any]], value: dict[str, Any]) -> Any:
        """What the row's `sampling_params` says goes over its columns."""
        if (stated := value.get("sampling_params")) is None:
            return dealt
        try:
            return [a | b for a, b in zip(dealt, self._sort(stated), strict=True)]
        except InvalidRequest:
            return stated  # The engine fails this prompt for the same reason.


def _as_question(prompt: Prompt) -> Prompt:
    """A data set's chat for a language model to answer, without the reference answer at its end.

    A row that names a `model` is a request, as in OpenAI's batch files, and stays as it is.
    """
    value = dict(prompt.value)
    if "messages" not in value and is_chat(value.get("prompt")):  # As TRL and verl write a chat.
        value["messages"] = value.pop("prompt")
    if not is_chat(value.get("messages")) or "model" in prompt.extra:
        return prompt
    messages, reference = split_reference(value["messages"])
    # UltraChat repeats its first question as `prompt`. Any other text there is the next turn.
    first = [message for message in messages if message["role"] == "user"][:1]
    if "prompt" not in value or (reference and value["prompt"] == last_user_text(first)):
        value.pop("prompt", None)
        value |= {"messages": messages, **reference}
        return msgspec.structs.replace(prompt, value=value, extra=prompt.extra | reference)
    return prompt
