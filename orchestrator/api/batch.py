"""The front of the command line: an `Omni` with the little more that a batch needs."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator.api.call import Call
from orchestrator.api.omni import Omni
from orchestrator.api.options import Options
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.api.pacing import IN_ORDER, Inbox, top_up
from orchestrator.errors import RequestFailed
from orchestrator.metrics.record import run_record
from orchestrator.scheduler.interface import (
    RequestEvent,
)
from orchestrator.wire.chat import normalize_chat

if TYPE_CHECKING:
    from typing_extensions import Self

Burst = Iterator[list[OmniRequestOutput]]
"""The requests that ended together: for each, its outputs by turn and then by stage."""


@dataclass
class Dialogue:
    """A prompt with follow-up turns. Each is sent with the pipeline's own answers before it."""

    prompt: dict[str, Any]  # Of the turn that is running.
    follow_ups: list[str]
    outputs: list[OmniRequestOutput] = field(default_factory=list)  # Of the turns that have ended.

    def advance(self, outputs: list[OmniRequestOutput]) -> bool:
        """Take in the outputs of a turn. True if `prompt` is then the next turn, to be run."""
        self.outputs += outputs
        if not self.follow_ups or not outputs or any(each.error for each in outputs):
            return False
        if not (answers := [each.value for each in outputs if isinstance(each.value, str)]):
            reason = "A row with several turns needs a pipeline that answers each in text."
            outputs[-1].error = RequestFailed("invalid_request", reason)
            return False
        said = self.prompt.get("messages") or [{"role": "user", "content": self.prompt["prompt"]}]
        messages = [*said, {"role": "assistant", "content": answers[-1]}]
        text, *self.follow_ups = self.follow_ups
        self.prompt = normalize_chat({**self.prompt, "messages": messages, "prompt": text})
        return True


class BatchOmni(Omni):
    @classmethod
    def start(cls, options: Options) -> Self:
        return cls._from_options(options)

    def bursts(
        self, prompts: Iterable[Any], *, timeout: float | None, modalities: list[str] | None
    ) -> Generator[Burst, None, None]:
        """Runs prompts that never block when read, and so can be submitted many at a time.

        A burst must be read to its end. It copies one request's values at a time.
        """
        inbox = Inbox()
        return _bursts(Call(self, inbox, None, modalities, timeout, 0), inbox, prompts)

    @property
    def converses(self) -> bool:
        """Whether a stage that reads the prompt is a language model."""
        return self._first_converses

    def parameter_names(self) -> list[set[str] | None]:
        """What each stage takes; None for one of the user's that declares nothing."""
        traits = [self._engine.startup.loader.traits[spec.stage_id] for spec in self._stages]
        return [set(each.param_names) if each.params_type else None for each in traits]

    def parameters_by_stage(self, given: Any) -> list[dict[str, Any]]:
        """Raises `InvalidRequest` for what `generate` would refuse."""
        return self._sorter.sort(given)

    def record(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The stages' part of a run's summary, and what ran where."""
        return run_record(self._monitor.snapshot(hurry=True), self._placement)


def _bursts(call: Call, inbox: Inbox, prompts: Iterable[Any]) -> Generator[Burst, None, None]:
    dialogues: dict[int, Dialogue] = {}
    unread, more = _first_turns(prompts, dialogues), True
    partial: dict[int, list[OmniRequestOutput]] = {}
    try:
        while (more := more and top_up(call, inbox, unread, at_hand=True)) or call.live:
            yield _ended(call, inbox.get(), partial, dialogues)
    finally:
        call.abort()


def _first_turns(
    prompts: Iterable[Any], dialogues: dict[int, Dialogue]
) -> Iterator[tuple[int, Any]]:
    for index, prompt in enumerate(prompts):
        if type(prompt) is Dialogue:
            dialogues[index] = prompt
            prompt = prompt.prompt
        yield index, prompt


def _ended(
    call: Call,
    events: list[RequestEvent],
    partial: dict[int, list[OmniRequestOutput]],
    dialogues: dict[int, Dialogue],
) -> Burst:
    for event in events:
        index = event.request.index
        if (output := call.output(event)) is not None:
            partial.setdefault(index, []).append(output)
        if not event.last:
            continue
        if len(outputs := partial.pop(index, [])) > 1:
            outputs.sort(key=IN_ORDER)
        if dialogues and (dialogue := dialogues.get(index)):
            if dialogue.advance(outputs):
                if (request := call.request(dialogue.prompt, index)) is not None:
                    call.engine.submit([request])
                continue
            outputs = dialogues.pop(index).outputs
        if outputs:
            yield outputs
