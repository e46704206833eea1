"""A request's completions: their tokens and text, and the events that report them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from orchestrator import InvalidRequest, Output, Request, SamplingParams, StepEvent

from .model import LanguageModel
from .sampler import Sampler
from .text import TextStream

_MOST_COMPLETIONS = 128


def is_guided(params: SamplingParams) -> bool:
    return params.guidance_scale not in (None, 1)


class Answer:
    """All that one request asked for. The first completion is streamed."""

    def __init__(
        self, model: LanguageModel, request: Request, prompt: list[int], max_tokens: int
    ) -> None:
        params: SamplingParams = request.params
        if params.n > _MOST_COMPLETIONS:
            raise InvalidRequest(f"n must be at most {_MOST_COMPLETIONS}, not {params.n}")
        stop = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
        if "" in stop:
            raise InvalidRequest("stop has an empty string, which would end the text at once")
        if stop and not params.detokenize:
            raise InvalidRequest("stop needs detokenize to be true. Use stop_token_ids instead.")
        self.request = request
        self.params = params
        self.prompt = prompt
        lead = [] if model.encoder_decoder else prompt
        self.completions = [
            Completion(
                self,
                Sampler(
                    params,
                    vocab_size=model.vocab_size,
                    eos_token_ids=model.eos_token_ids,
                    prompt_token_ids=lead,
                    max_tokens=max_tokens,
                    index=index,
                ),
                TextStream(model.tokenizer, stop=stop, prompt_token_ids=lead),
            )
            for index in range(params.n)
        ]

    def done(self) -> StepEvent:
        outputs = [completion.summary() for completion in self.completions]
        meta = {key: value for key, value in outputs[0].items() if key != "text"}
        meta["prompt_tokens"] = len(self.prompt)
        if len(outputs) > 1:
            meta["outputs"] = outputs
        self.completions.clear()  # They point back here, and may hold large tensors.
        # An answer with no text still needs one chunk, to be text.
        return self.request.done(Output(None if outputs[0]["text"] else "", meta=meta))


class Completion:
    def __init__(self, answer: Answer, sampler: Sampler, stream: TextStream) -> None:
        self.answer = answer
        self.token_ids = sampler.token_ids
        self.finish_reason: str | None = None
        self.hidden_states: Tensor | None = None
        self._sampler = sampler
        self._stream = stream

    def advance(self, logits: Tensor, unconditional: Tensor | None = None) -> list[StepEvent]:
        """Pick the next token, and return its text as a chunk, if there is any to send."""
        params = self.answer.params
        token = self._sampler.sample(logits, unconditional)
        self.finish_reason = self._sampler.finish_reason
        text = ""
        if params.detokenize and self.finish_reason != "stop":
            text = self._stream.push(token, may_stop=len(self.token_ids) >= params.min_tokens)
        if self.finish_reason:
            text += self._stream.finish()
        if self._stream.stopped:
            self.finish_reason = "stop"
        is_streamed = self is self.answer.completions[0]
        return [self.answer.request.chunk(text)] if text and is_streamed else []

    def close(self, hidden_states: Tensor | None) -> list[StepEvent]:
        """After the last token. Returns the request's end, if no other completion is open."""
        self.hidden_states = hidden_states
        is_last = all(completion.finish_reason for completion in self.answer.completions)
        return [self.answer.done()] if is_last else []

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "text": self._stream.text,
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
        }
        if self.answer.params.logprobs is not None:
            summary["logprobs"] = self._sampler.logprobs
        if self.hidden_states is not None:
            summary["hidden_states"] = self.hidden_states
        return summary
