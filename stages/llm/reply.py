"""One text in the making: a sampler's tokens, their text, and where either says to stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from orchestrator import InvalidRequest, SamplingParams

from .sampler import Sampler
from .text import TextStream


class Reply:
    """Call `advance` until `finish_reason` is set. The text follows on from `lead`."""

    def __init__(
        self, params: SamplingParams, sampler: Sampler, tokenizer: Any, lead: Sequence[int] = ()
    ) -> None:
        stop = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
        if "" in stop:
            raise InvalidRequest("stop has an empty string, which would end the text at once")
        if stop and not params.detokenize:
            raise InvalidRequest("stop needs detokenize to be true. Use stop_token_ids instead.")
        self.token_ids = sampler.token_ids
        self.finish_reason: str | None = None
        self._params = params
        self._sampler = sampler
        self._stream = TextStream(tokenizer, stop=stop, prompt_token_ids=lead)

    @property
    def text(self) -> str:
        return self._stream.text

    def advance(self, logits: Tensor, unconditional: Tensor | None = None) -> str:
        """Pick the next token, and return the text that it makes certain."""
        params, stream = self._params, self._stream
        token = self._sampler.sample(logits, unconditional)
        reason = self._sampler.finish_reason
        text = ""
        if params.detokenize and reason != "stop":
            text = stream.push(token, may_stop=len(self.token_ids) >= params.min_tokens)
        if reason:
            text += stream.finish()
        self.finish_reason = "stop" if stream.stopped else reason
        return text

    def notes(self) -> dict[str, Any]:
        """For an output's `meta`, after the last token."""
        notes: dict[str, Any] = {"token_ids": self.token_ids, "finish_reason": self.finish_reason}
        if self._params.logprobs is not None:
            notes["logprobs"] = self._sampler.logprobs
            notes["token_texts"] = self._stream.texts_of(self._sampler.logprobs)
        return notes
