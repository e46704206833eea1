"""The `llm` stage beside three ways to generate in transformers, on prompts of mixed lengths."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from orchestrator import Omni

from .llm import answers_of, check_same, timed
from .plain_transformers import Transformers
from .questions import MODEL, QUESTIONS, WARM_UP
from .report import Row

BACKGROUND = (
    "I teach a class of ten-year-olds in a small town by the coast.",
    "Last week one of them asked me something that I could not answer well.",
    "We have few books at the school, and the library closed two years ago.",
    "Most of the children like stories better than lists of facts.",
    "Their parents are coming to hear them speak on Friday afternoon.",
    "I would like to be accurate without losing anybody along the way.",
    "Please leave out formulas, and explain any word that they may not know.",
)


def run(quick: bool = False) -> Iterator[Row]:
    count, max_tokens = (8, 4) if quick else (32, 48)
    prompts = _prompts(count)
    with Omni(MODEL) as omni:
        ours = partial(answers_of, omni, max_tokens)
        ours([WARM_UP])
        expected, our_rate = timed(ours, prompts)
    peer = Transformers(MODEL, max_tokens)
    for name, write, asked, bound in (
        # A loop's rate is the same for any number of prompts; the first 8 have every length.
        ("a generate loop", peer.loop, 8, 4.0),
        ("a padded batch", peer.padded, count, 1.0),
        ("generate_batch", peer.continuous, count, 1.0),
    ):
        write([WARM_UP])
        answers, rate = timed(write, prompts[:asked])
        check_same(name, answers, expected[:asked])
        title = f"llm, {count} prompts of mixed length"
        yield Row(title, "tokens/s", our_rate, rate, name, at_least=bound)


def _prompts(count: int) -> list[str]:
    """Questions after 0 to 7 sentences, in varied orders so that few share a prefix."""
    prompts = []
    for index in range(count):
        sentences = [BACKGROUND[(index + n * (1 + index // 8)) % 7] for n in range(index % 8)]
        prompts.append(" ".join([*sentences, QUESTIONS[index % len(QUESTIONS)]]))
    return prompts
