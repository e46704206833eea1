"""The mix of requests, and what each must give, worked out without the stages' code."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random
from typing import Any, Literal

import numpy

from orchestrator import OmniRequestOutput

SPEAK, SHOUT, JOIN = 0, 1, 4  # Stage ids.


@dataclass
class Case:
    number: int
    kind: Literal["small", "streamed", "tensor"] = "small"
    chunks: int = 1
    repeat: int = 1  # Of each chunk's text.
    words: int = 0  # Of the tensor.
    laps: int = 1  # Rounds of the loop.
    listens: bool = False  # The caller asks for the chunks too.
    abort: Literal["by id", "by leaving"] | None = None
    kills: int = 0  # Of random workers, while this request runs.
    delay: float = 0.0  # Before the abort or the kills, in times that a request takes.

    @property
    def prompt(self) -> list[int]:
        return [self.number, self.chunks, self.repeat, self.words, self.laps]

    def expected_chunks(self) -> list[bytes]:
        return [
            f"{n + 1}>{f'REQUEST {self.number}, CHUNK {n};' * self.repeat}".encode()
            for n in range(self.chunks)
        ]

    def is_tensor(self, value: Any) -> bool:
        if not self.words:
            return value is None
        first = self.number + self.number % 2
        return numpy.array_equal(value, numpy.arange(first, first + self.words))


def draw(number: int, random: Random, kills: int) -> Case:
    if kills:  # Short streams are over too soon for a kill to land in the middle of one.
        listens, delay = random.random() < 0.5, 2 * random.random()
        return Case(number, "streamed", 2000, laps=3, listens=listens, kills=kills, delay=delay)
    case = Case(number, laps=random.randint(2, 3) if random.random() < 0.1 else 1)
    aborted = random.random() < 0.03
    if aborted:
        case.abort = random.choice(("by id", "by leaving"))
        case.delay = random.random()
    # Requests that hold the most are the likeliest to leak, so more of the aborted ones are such.
    shape = random.random() * (0.1 if aborted else 1)
    if shape < 0.05:
        case.kind, case.listens = "streamed", random.random() < 0.5
        case.chunks = 300 if random.random() < 0.01 else random.randint(2, 12)  # Past the window.
        if case.chunks <= 12 and random.random() < 0.05:
            case.repeat = 4000  # Enough to travel in shared memory.
    elif shape < 0.065:
        case.kind, case.words = "tensor", int(2 ** random.uniform(14, 19))  # 128 KiB to 4 MiB.
    return case


def judge(case: Case, outputs: list[OmniRequestOutput], left: bool = False) -> str | None:
    """What is wrong with all that a request gave. `left` says that the caller did not stay."""
    due = _due(case)
    for place, output in enumerate(outputs):
        if output.request_id != str(case.number):
            return f"wrong: it got an output of request {output.request_id}"
        if output.error is not None:
            if place + 1 < len(outputs):
                return f"doubled: {outputs[place + 1]!r} came after {output.error!r}"
            if place == len(due):
                return f"doubled: {output.error!r} came after its last output"
            return None if _may_fail(case, output, place) else f"failed: {output.error!r}"
        if place == len(due):
            return f"doubled: {output!r} came after its last output"
        if not _matches(case, output, *due[place]):
            return f"wrong: output {place} of {len(due)} is {output!r}"
    if len(outputs) < len(due) and not left:
        return f"lost: it ended after {len(outputs)} of {len(due)} outputs, with no error"
    return None


def _due(case: Case) -> list[tuple[int, bool, bytes]]:
    """The stage, `finished` and text of each output, in the only order that the graph allows."""
    chunks = case.expected_chunks()
    whole = b"".join(chunks)
    if not case.listens:
        return [(JOIN, True, whole)]
    return [*((SHOUT, False, chunk) for chunk in chunks), (SHOUT, True, whole), (JOIN, True, whole)]


def _matches(
    case: Case, output: OmniRequestOutput, stage: int, finished: bool, text: bytes
) -> bool:
    if (output.stage_id, output.finished) != (stage, finished):
        return False
    value = output.value if finished else output.delta
    if stage == SHOUT:
        return bool(value == text)
    lapped = value[3:] == tuple(range(case.laps))
    return value[:2] == (text, case.number) and lapped and case.is_tensor(value[2])


def _may_fail(case: Case, output: OmniRequestOutput, outputs_before: int) -> bool:
    assert output.error is not None
    if output.error.code == "aborted":
        return case.abort == "by id"
    # A stream that the caller has heard a part of can't be run again.
    half_heard = case.listens and 0 < outputs_before <= case.chunks
    return output.error.code == "worker_died" and half_heard and output.stage_id in (SPEAK, SHOUT)
