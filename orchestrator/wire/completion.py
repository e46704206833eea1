"""vLLM-Omni's view of a result, for callers and for input hooks written in its form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.wire.values import Audio


@dataclass
class Completion:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: Any
    _value: Any
    _meta: dict[str, Any]

    @cached_property
    def multimodal_output(self) -> dict[str, Any]:
        """The result's meta, with `audio` (a torch tensor) and `sr` if it is sound."""
        if not isinstance(self._value, Audio):
            return dict(self._meta)
        import torch

        audio = torch.from_numpy(self._value.samples)
        return {**self._meta, "audio": audio, "sr": self._value.sample_rate}


def completions(value: Any, meta: dict[str, Any]) -> list[Completion]:
    whole = {**meta, "text": value if isinstance(value, str) else ""}
    listed = meta.get("outputs")
    several = isinstance(listed, list) and listed and all(isinstance(one, dict) for one in listed)
    return [
        Completion(
            index,
            one.get("text", ""),
            one.get("token_ids", []),
            one.get("finish_reason"),
            one.get("logprobs"),
            value,
            meta,
        )
        for index, one in enumerate(meta["outputs"] if several else [whole])
    ]
