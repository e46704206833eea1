"""Separates a model's reasoning from its answer while the text streams.

Reasoning is a block between two tags at the start of an answer. The same tags further on are text,
as when a model explains them. This module imports no model library.
"""

from __future__ import annotations

from orchestrator import Output

TAGS = {"<think>": "</think>", "<seed:think>": "</seed:think>", "[THINK]": "[/THINK]"}
"""The closing tag for each opening tag that models are trained to write."""
ALL_TAGS = (*TAGS, *TAGS.values())


def open_tag_at_end(prompt_text: str) -> str | None:
    """The tag with which a chat template has already begun the model's reasoning, if any."""
    return next((tag for tag in TAGS if prompt_text.rstrip().endswith(tag)), None)


def still_reasoning() -> Output:
    """A chunk that sends nothing, but restarts the clock of the stage's `timeout_s`."""
    return Output(None)


def first_chunk(text: str, reasoning: str) -> str | Output:
    """The start of an answer. It brings the reasoning, so that a reader can show that first."""
    return Output(text, meta={"reasoning": reasoning}) if reasoning else text


class ReasoningParser:
    """`push` each piece of text and then `finish`. Together they return the answer, once.

    `opened` is the tag that the prompt ends with, so that the text starts inside the reasoning.
    """

    def __init__(self, opened: str | None = None) -> None:
        self.found = opened is not None
        """Whether the text has a reasoning block, even an empty one."""
        self._closing_tag = TAGS[opened] if opened else None
        self._in_answer = False
        self._undecided = ""  # Text that may yet turn out to be a tag.
        self._reasoning: list[str] = []

    @property
    def reasoning(self) -> str:
        text = "".join(self._reasoning).strip()
        # Some models write the opening tag again after their template has.
        repeated = next((tag for tag in TAGS if text.startswith(tag)), "")
        return text.removeprefix(repeated).lstrip()

    def push(self, text: str) -> str:
        """The part of the answer that this piece makes certain."""
        if self._in_answer:
            return text
        self._undecided += text
        while self._closing_tag is None or self._read_reasoning(self._closing_tag):
            start = self._undecided.lstrip()
            if opening := next((tag for tag in TAGS if start.startswith(tag)), None):
                self.found, self._closing_tag = True, TAGS[opening]
                self._undecided = start.removeprefix(opening)
            elif any(tag.startswith(start) for tag in TAGS):
                break
            else:
                return self._begin_answer()
        return ""

    def finish(self) -> str:
        """What was held back. Reasoning that was cut short stays reasoning."""
        if self._closing_tag is not None:
            self._reasoning.append(self._undecided)
            self._undecided = ""
        return self._begin_answer()

    def _read_reasoning(self, closing_tag: str) -> bool:
        """Move what is certainly reasoning out of the undecided text. True if the block ended."""
        reasoning, closed, rest = self._undecided.partition(closing_tag)
        if closed:
            self._closing_tag = None
        else:
            reasoning, rest = reasoning[: -len(closing_tag)], reasoning[-len(closing_tag) :]
        self._reasoning.append(reasoning)
        self._undecided = rest
        return bool(closed)

    def _begin_answer(self) -> str:
        text, self._undecided, self._in_answer = self._undecided, "", True
        return text.lstrip() if self.found else text
