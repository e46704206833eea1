"""Adapts each prompt to the loaded pipeline, which the readers of prompt files know nothing of.

Columns such as `seed` go to the stages that take them. If the first stage is a language model, a
data set's chat loses the reference answer at its end.
"""

from __future__ import annotations

import logging
import zlib
from typing import Any

import msgspec

from orchestrator.api.params import LoRARequest
from orchestrator.api.stage_params import params_by_stage
from orchestrator.batch.prompts import Prompt
from orchestrator.batch.prompts.datasets import split_reference
from orchestrator.engine.status import StartedPipeline
from orchestrator.errors import InvalidRequest
from orchestrator.wire.chat import is_chat, last_user_text


class PromptAdapter:
    def __init__(self, info: StartedPipeline) -> None:
        self._info = info
        self._reported: set[str] = set()

    def adapt(self, prompt: Prompt) -> Prompt:
        if self._info.takes_chats and isinstance(prompt.value, dict):
            prompt = _as_question(prompt)
        return self._with_params(prompt) if prompt.params else prompt

    def _with_params(self, prompt: Prompt) -> Prompt:
        """A column that no stage takes is data like any other, such as a photograph's width."""
        params = dict(prompt.params)
        if isinstance(adapter := params.get("lora_request"), dict):
            # Far above the ids that people choose, and the same in every run.
            number = 2**32 + zlib.crc32(adapter["path"].encode(errors="replace"))
            params["lora_request"] = LoRARequest(adapter["path"], number, adapter["path"])
        by_stage = [
            {key: value for key, value in params.items() if stage.takes(key)}
            for stage in self._info.stages
        ]
        unused = {key: prompt.params[key] for key in params if all(key not in s for s in by_stage)}
        if unreported := sorted(unused.keys() - self._reported):
            self._reported.update(unreported)
            notice = "No stage takes the sampling parameter %s; it is kept under extra."
            logging.getLogger("omni_run").warning(notice, ", ".join(unreported))
        value = unused | prompt.value | {"sampling_params": self._merged(by_stage, prompt.value)}
        return msgspec.structs.replace(prompt, value=value, extra=prompt.extra | unused)

    def _merged(self, by_stage: list[dict[str, Any]], value: dict[str, Any]) -> Any:
        """Each stage's parameters. The row's `sampling_params` override its columns."""
        if (stated := value.get("sampling_params")) is None:
            return by_stage
        try:
            own = params_by_stage(self._info, stated)
            return [a | b for a, b in zip(by_stage, own, strict=True)]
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
