"""The `llm` stage: a transformers language model with continuous batching."""

from __future__ import annotations

import logging
from typing import Any

import torch

from orchestrator import ConfigError, Request, SamplingParams, StepEvent, StepStage

from ..hub import HubStage, fetch_model
from .answer import is_guided
from .batcher import Batcher, Prefix
from .fallback import GenerateLoop
from .loop import StepLoop
from .model import LanguageModel, check_count, load_model, parse_size, spare_memory
from .probe import Undrivable, enable_packing
from .prompts import PromptReader, negative_of

logger = logging.getLogger("omni_run")


class LLM(HubStage, StepStage):
    """Streams an answer to text, `messages` or `prompt_token_ids`."""

    params_type = SamplingParams
    output_type = "text"

    def __init__(
        self,
        model: str,
        *,
        revision: str | None = None,
        model_source: str | None = None,
        dtype: str | torch.dtype | None = None,
        quantization_config: Any = None,
        trust_remote_code: bool = False,
        system_prompt: str | None = None,
        chat_template: bool = True,
        max_model_len: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_memory_bytes: int | str | None = None,
    ) -> None:
        check_count("max_num_batched_tokens", max_num_batched_tokens, least=1)
        kv_bytes = parse_size("kv_cache_memory_bytes", kv_cache_memory_bytes)
        self._model = load_model(
            fetch_model(model, revision=revision, source=model_source),
            dtype=dtype,
            quantization_config=quantization_config,
            trust_remote_code=trust_remote_code,
            max_model_len=max_model_len,
        )
        self._reader = PromptReader(
            self._model, system_prompt=system_prompt, chat_template=chat_template
        )
        self._loop = _make_loop(self._model, kv_bytes, max_num_batched_tokens)

    def add(self, request: Request) -> None:
        prompt = self._reader.read_request(request)
        negative = None
        if is_guided(request.params):
            given = negative_of(request.prompt)
            # With no negative prompt, `generate` guides away from the prompt's last token alone.
            negative = Prefix(prompt[-1:] if given is None else self._reader.read(given))
        self._loop.write(request, Prefix(prompt), negative)

    def step(self) -> list[StepEvent]:
        return self._loop.step()

    def abort(self, request: Request) -> None:
        self._loop.drop(request)


def _make_loop(
    model: LanguageModel, kv_bytes: int | None, step_tokens: int | None
) -> StepLoop | GenerateLoop:
    try:
        layout = enable_packing(model)
    except Undrivable as reason:
        given = {"kv_cache_memory_bytes": kv_bytes, "max_num_batched_tokens": step_tokens}
        logger.warning(
            "%s runs through transformers' generate, one request at a time, because %s.%s",
            type(model.network).__name__,
            reason,
            "".join(f" {name} has no effect." for name in given if given[name] is not None),
        )
        return GenerateLoop(model)
    kv_tokens = (spare_memory(model.device) if kv_bytes is None else kv_bytes) // layout.token_bytes
    if kv_tokens < 2:
        raise ConfigError(
            f"kv_cache_memory_bytes is too small for any request: one token takes "
            f"{layout.token_bytes} bytes. Give a size such as 1GiB."
        )
    step_tokens = step_tokens or (256 if model.device.type == "cpu" else 2048)
    return StepLoop(model, Batcher(model, layout, kv_tokens=kv_tokens, step_tokens=step_tokens))
