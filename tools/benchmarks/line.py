"""The interface that each measured system implements: a linear pipeline of toy stages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

PIPELINE = "pipeline.yaml"


class Line:
    """A subclass is built from the stages' names, a folder with `PIPELINE`, and an `ExitStack`."""

    def one(self, prompt: Any) -> Any:
        raise NotImplementedError

    def lazily(self, prompts: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Each prompt's position and result, as they come, with many in flight."""
        raise NotImplementedError

    def many(self, prompts: Sequence[Any]) -> list[Any]:
        values = [None] * len(prompts)
        for index, value in self.lazily(prompts):
            values[index] = value
        return values

    def stream(self, prompt: Any) -> Iterator[Any]:
        raise NotImplementedError
