"""`run.json`: what was run, and whether a folder's results belong to this call."""

from __future__ import annotations

import hashlib
import json
import math
import re
from typing import Any

import msgspec

from orchestrator.cli.prompts import Prompts
from orchestrator.config.graph import CodeRef, Pipeline, StageSpec

FORMAT_VERSION = 1
_SECRET = re.compile(r"(^|_)(api_key|secret|password)$|^(hf_|auth_|access_)?token$", re.IGNORECASE)
# These change where and how fast a stage runs, and not what it answers.
_PLACEMENT = ("runtime", "connector", "path")


class _Identity(msgspec.Struct, frozen=True):
    pipeline: str
    prompts: str
    prompt_count: int


class _Stored(msgspec.Struct, frozen=True):
    format_version: int
    identity: _Identity


class Manifest:
    def __init__(self, pipeline: Pipeline, modalities: list[str] | None, prompts: Prompts) -> None:
        self._prompts = prompts
        settings = pipeline.keywords | ({"modalities": sorted(modalities)} if modalities else {})
        meaning = _public([[_meaning(stage) for stage in pipeline.stages], settings])
        self._identity = _Identity(
            hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest(),
            prompts.digest(prompts.count),
            prompts.count,
        )
        self._head = {
            "format_version": FORMAT_VERSION,
            "name": pipeline.name,
            "pipeline": _public(pipeline.document),
            "settings": _public(settings),
            "identity": msgspec.structs.asdict(self._identity),
        }

    def encode(self, summary: dict[str, Any] | None = None) -> bytes:
        return json.dumps(self._head | {"summary": summary}, indent=2).encode() + b"\n"

    def difference(self, stored: bytes) -> str | None:
        """How a folder's `run.json` differs from this run. Prompts added at the end don't count."""
        if (earlier := read_identity(stored)) is None:
            return "a run.json that this version of omni-run did not write"
        if earlier.pipeline != self._identity.pipeline:
            return "the results of another pipeline, or of other settings"
        if earlier.prompts != self._prompts.digest(max(earlier.prompt_count, 0)):
            return "the results of other prompts"
        return None


def read_identity(stored: bytes) -> _Identity | None:
    try:
        found = msgspec.convert(json.loads(stored), _Stored)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    return found.identity if found.format_version == FORMAT_VERSION else None


def _meaning(stage: StageSpec) -> dict[str, Any]:
    """Code counts by its name, so that a run can be resumed once a stage's bug is mended."""
    return {
        name: value.text if isinstance(value, CodeRef) else value
        for name, value in msgspec.structs.asdict(stage).items()
        if name not in _PLACEMENT
    }


def _public(value: Any) -> Any:
    """The value as JSON can hold it, and without its secrets, as people share these folders."""
    if isinstance(value, dict):
        return {
            str(key): "<hidden>" if _is_secret(key, item) else _public(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    plain = value is None or isinstance(value, str | int)
    return value if plain or (isinstance(value, float) and math.isfinite(value)) else str(value)


def _is_secret(key: object, value: object) -> bool:
    return isinstance(value, str) and not value.startswith("${") and bool(_SECRET.search(str(key)))
