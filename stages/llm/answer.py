"""A request's completions: their tokens and text, and the events that report them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from orchestrator import InvalidRequest, Output, Request, SamplingParams, StepEvent

from ..weights import Weights
from .model import LanguageModel
from .sampler import Sampler
from .text import TextStream

_MOST_COMPLETIONS = 128


def is_guided(params: SamplingParams) -> bool:
    return params.guidance_scale not in (None, 1)


def start_completions(
    model: LanguageModel, request: Request, prompt: list[int], max_tokens: int
) -> list[Completion]:
    """The request's `n` completions. Parameters that can't be honoured raise `InvalidRequest`."""
    params: SamplingParams = request.params
    if params.n > _MOST_COMPLETIONS:
        raise InvalidRequest(f"n must be at most {_MOST_COMPLETIONS}, not {params.n}")
    stop = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
    if "" in stop:
        raise InvalidRequest("stop has an empty string, which would end the text at once")
    if stop and not params.detokenize:
        raise InvalidRequest("stop needs detokenize to be true. Use stop_token_ids instead.")
    answer = Answer(request, params, prompt, model.weights)
    lead = [] if model.encoder_decoder else prompt
    completions = []
    for index in range(params.n):
        sampler = Sampler(
            params,
            vocab_size=model.vocab_size,
            eos_token_ids=model.eos_token_ids,
            prompt_token_ids=lead,
            max_tokens=max_tokens,
            index=index,
        )
        stream = TextStream(model.tokenizer, stop=stop, prompt_token_ids=lead)
        completions.append(Completion(answer, index, sampler, stream))
    return completions


@dataclass
class Answer:
    """What a request's completions share.

    It does not point back at them: a cycle would keep an aborted request's input in shared memory.
    """

    request: Request
    params: SamplingParams
    prompt: list[int]
    weights: Weights
    outputs: dict[int, dict[str, Any]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    def done(self) -> StepEvent:
        first = self.outputs[0]
        meta = {key: value for key, value in first.items() if key != "text"}
        meta.update(self.notes, prompt_tokens=len(self.prompt), prompt_token_ids=self.prompt)
        if len(self.outputs) > 1:
            meta["outputs"] = [self.outputs[index] for index in sorted(self.outputs)]
        # An answer with no text still needs one chunk, to be text.
        return self.request.done(Output(None if first["text"] else "", meta=meta))


class Completion:
    """One text in the making. A request's first is streamed."""

    def __init__(self, answer: Answer, index: int, sampler: Sampler, stream: TextStream) -> None:
        self.answer = answer
        self.token_ids = sampler.token_ids
        self.finish_reason: str | None = None
        self._index = index
        self._sampler = sampler
        self._stream = stream
        self._versions: list[int] = []

    def advance(self, logits: Tensor, unconditional: Tensor | None = None) -> list[StepEvent]:
        """Pick the next token, and return its text as a chunk, if there is any to send."""
        params = self.answer.params
        token = self._sampler.sample(logits, unconditional)
        self._versions.append(self.answer.weights.version)
        self.finish_reason = self._sampler.finish_reason
        text = ""
        if params.detokenize and self.finish_reason != "stop":
            text = self._stream.push(token, may_stop=len(self.token_ids) >= params.min_tokens)
        if self.finish_reason:
            text += self._stream.finish()
        if self._stream.stopped:
            self.finish_reason = "stop"
        return [self.answer.request.chunk(text)] if text and self._index == 0 else []

    def close(self, hidden_states: Tensor | None) -> list[StepEvent]:
        """After the last token. Returns the request's end, if no other completion is open."""
        answer = self.answer
        output: dict[str, Any] = {
            "text": self._stream.text,
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
            "weights_version": self._versions[-1],
        }
        if len(set(self._versions)) > 1:
            output["weights_versions"] = self._versions
        if answer.params.logprobs is not None:
            output["logprobs"] = self._sampler.logprobs
            texts = answer.notes.setdefault("token_texts", {})
            texts.update(self._stream.texts_of(self._sampler.logprobs))
        if hidden_states is not None:
            output["hidden_states"] = hidden_states
        answer.outputs[self._index] = output
        return [answer.done()] if len(answer.outputs) == answer.params.n else []
