"""Runs the command line's prompts: many at a time, with each prompt's outputs kept together."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.api.call import GenerateCall, RequestSource
from orchestrator.api.omni import OUTPUT_ORDER, EventQueue, submit_more
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.engine.client import EngineClient
from orchestrator.errors import RequestFailed
from orchestrator.scheduler.interface import RequestEvent
from orchestrator.wire.chat import normalize_chat

FinishedPrompts = Iterator[list[OmniRequestOutput]]
"""For each of the prompts that finished together, its outputs by turn and then by stage.

It decodes one prompt's values at a time, and must be read to its end.
"""


@dataclass
class Conversation:
    """A prompt with follow-up turns. Each is sent with the pipeline's own answers before it."""

    prompt: dict[str, Any]  # Of the turn that is running.
    follow_ups: list[str]
    outputs: list[OmniRequestOutput] = field(default_factory=list)  # Of the turns that have ended.

    def advance(self, outputs: list[OmniRequestOutput]) -> bool:
        """Take in the outputs of a turn. True if `prompt` is then the next turn, to be run."""
        self.outputs += outputs
        if (
            not self.follow_ups
            or not outputs
            or any(each.error or each.dropped for each in outputs)
        ):
            return False
        finals = [each for each in outputs if not each.kept]
        if not (answers := [each.value for each in finals if isinstance(each.value, str)]):
            reason = "A row with several turns needs a pipeline that answers each in text."
            outputs[-1].error = RequestFailed("invalid_request", reason)
            return False
        said = self.prompt.get("messages") or [{"role": "user", "content": self.prompt["prompt"]}]
        messages = [*said, {"role": "assistant", "content": answers[-1]}]
        text, *self.follow_ups = self.follow_ups
        self.prompt = normalize_chat({**self.prompt, "messages": messages, "prompt": text})
        return True


class PromptRunner:
    def __init__(
        self, engine: EngineClient, timeout: float | None, modalities: list[str] | None
    ) -> None:
        self._events = EventQueue()
        source = RequestSource(engine)
        self._call = GenerateCall(source, self._events.put, None, modalities, timeout)
        self._conversations: dict[int, Conversation] = {}  # By the prompt's index.
        self._outputs: dict[int, list[OmniRequestOutput]] = {}  # Of requests still in flight.

    def run(self, prompts: Iterable[Any]) -> Generator[FinishedPrompts, None, None]:
        """Run prompts and `Conversation`s. Reading the next one must never block."""
        call, unread, more = self._call, self._first_turns(prompts), True
        try:
            while (
                more := more and submit_more(call, self._events, unread, False)
            ) or call.in_flight:
                yield self._finished(self._events.get())
        finally:
            call.abort()

    def _first_turns(self, prompts: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for index, prompt in enumerate(prompts):
            if type(prompt) is Conversation:
                self._conversations[index], prompt = prompt, prompt.prompt
            yield index, prompt

    def _finished(self, events: list[RequestEvent]) -> FinishedPrompts:
        for event in events:
            index = event.request.index
            if (output := self._call.read_event(event)) is not None:
                self._outputs.setdefault(index, []).append(output)
            if not event.last:
                continue
            if len(outputs := self._outputs.pop(index, [])) > 1:
                outputs.sort(key=OUTPUT_ORDER)
            if conversation := self._conversations.get(index):
                if conversation.advance(outputs):
                    if (request := self._call.make_request(index, conversation.prompt)) is not None:
                        self._call.engine.submit([request])
                    continue
                outputs = self._conversations.pop(index).outputs
            if outputs:
                yield outputs
