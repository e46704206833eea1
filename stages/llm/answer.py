"""A request's completions: their tokens and text, and the events that report them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from orchestrator import InvalidRequest, Output, Request, SamplingParams, StepEvent

from ..weights import Weights
from .model import LanguageModel
from .reply import Reply
from .sampler import Sampler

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
        completions.append(Completion(answer, index, Reply(params, sampler, model.tokenizer, lead)))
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
    """One of a request's replies, and the weights that wrote it. The first is streamed."""

    def __init__(self, answer: Answer, index: int, reply: Reply) -> None:
        self.answer = answer
        self.token_ids = reply.token_ids
        self._index = index
        self._reply = reply
        self._versions: list[int] = []

    @property
    def finish_reason(self) -> str | None:
        return self._reply.finish_reason

    def advance(self, logits: Tensor, unconditional: Tensor | None = None) -> list[StepEvent]:
        """Pick the next token, and return its text as a chunk, if there is any to send."""
        text = self._reply.advance(logits, unconditional)
        self._versions.append(self.answer.weights.version)
        return [self.answer.request.chunk(text)] if text and self._index == 0 else []

    def close(self, hidden_states: Tensor | None) -> list[StepEvent]:
        """After the last token. Returns the request's end, if no other completion is open."""
        answer, reply = self.answer, self._reply
        output = {"text": reply.text, **reply.notes(), "weights_version": self._versions[-1]}
        if len(set(self._versions)) > 1:
            output["weights_versions"] = self._versions
        if "token_texts" in output:
            answer.notes.setdefault("token_texts", {}).update(output.pop("token_texts"))
        if hidden_states is not None:
            output["hidden_states"] = hidden_states
        answer.outputs[self._index] = output
        return [answer.done()] if len(answer.outputs) == answer.params.n else []
