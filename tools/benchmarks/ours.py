"""The toy stages in a row, through the public `Omni` with its default settings."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from orchestrator import Omni

from .line import PIPELINE, Line


class Ours(Line):
    def __init__(self, stages: Sequence[str], folder: str, stack: ExitStack) -> None:
        if "hold" in stages:  # That stage is killed on purpose, so hide the warnings.
            logging.getLogger("omni_run").setLevel(logging.ERROR)
        self._omni = stack.enter_context(Omni(os.path.join(folder, PIPELINE)))

    def one(self, prompt: Any) -> Any:
        (output,) = self._omni.generate([prompt], use_tqdm=False)
        return output.value

    def many(self, prompts: Sequence[Any]) -> list[Any]:
        return [output.value for output in self._omni.generate(prompts, use_tqdm=False)]

    def lazily(self, prompts: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for output in self._omni.generate(prompts, py_generator=True, use_tqdm=False):
            yield output.index, output.value

    def stream(self, prompt: Any) -> Iterator[Any]:
        return (output.delta for output in self._omni.stream(prompt) if not output.finished)
