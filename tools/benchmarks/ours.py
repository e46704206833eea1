"""The toy stages in a row, through the public `Omni` with its default settings."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from orchestrator import Omni

from . import toys


class Ours:
    def __init__(self, stages: Sequence[str], folder: str, stack: ExitStack) -> None:
        path = os.path.join(folder, "pipeline.yaml")
        entries = [{"stage_type": f"{toys.__file__}:{stage}"} for stage in stages]
        with open(path, "w") as file:
            json.dump({"stage_args": entries}, file)
        self.omni = stack.enter_context(Omni(path))

    def one(self, prompt: Any) -> Any:
        (output,) = self.omni.generate([prompt], use_tqdm=False)
        return output.value

    def many(self, prompts: Sequence[Any]) -> list[Any]:
        return [output.value for output in self.omni.generate(prompts, use_tqdm=False)]

    def lazily(self, prompts: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for output in self.omni.generate(prompts, py_generator=True, use_tqdm=False):
            yield output.index, output.value
