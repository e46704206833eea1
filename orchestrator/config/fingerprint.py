"""What a master and a headless worker must agree on, as digests that are safe to send.

Values are taken as written, so a secret or a host's path that an interpolation gives is not in
them, and a pipeline has the same fingerprint before and after `arguments.bind`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from orchestrator.config.graph import HOOKS, Pipeline, StageSpec
from orchestrator.config.naming import DEFAULT_TYPE

_STAGES = "stage_args"
_MOST_NAMED = 5


def fingerprint(pipeline: Pipeline) -> dict[str, str]:
    """From a key such as "writer.engine_args.model" to a short digest of its value."""
    facts: dict[str, Any] = {_STAGES: [(stage.stage_id, stage.name) for stage in pipeline.stages]}
    if streams := pipeline.document.get("async_chunk"):
        facts["async_chunk"] = streams
    for stage in pipeline.stages:
        own = _facts(stage, _written(pipeline.document, stage.path))
        facts |= {f"{stage.name}.{key}": value for key, value in own.items()}
    return {
        key: hashlib.sha256(ascii(_ordered(value)).encode()).hexdigest()[:16]
        for key, value in facts.items()
    }


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """A sentence that names what differs, and reads the same on both sides; or None."""
    keys = sorted(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key))
    if not keys:
        return None
    cure = "Give both sides the same file and the same --set."
    if _STAGES in keys:
        return f"The pipelines have different stages: their number, ids or names differ. {cure}"
    named = ", ".join(key if key.isprintable() else ascii(key) for key in keys[:_MOST_NAMED])
    more = f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
    return f"The pipelines differ in {named}{more}. {cure}"


def _facts(stage: StageSpec, written: Mapping[str, Any]) -> dict[str, Any]:
    facts = {
        "stage_type": written.get("stage_type") or DEFAULT_TYPE,
        "engine_input_source": stage.engine_input_source,
        "final_output": stage.final_output,
        "for_each": stage.for_each,
        **{key: written.get(key) for key in ("final_output_type", "async_chunk", *HOOKS)},
    }
    if stage.connector.code:  # Its readers must be able to read what it writes.
        facts["output_connectors"] = stage.connector.code.name
    facts = {key: value for key, value in facts.items() if value is not None}
    arguments = written.get("engine_args") or {}
    if not isinstance(arguments, dict):  # One interpolation gives them all.
        return facts | {"engine_args": arguments}
    return facts | {f"engine_args.{name}": value for name, value in arguments.items()}


def _written(document: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    stages = document[_STAGES]
    entry = stages[int(path.rpartition(".")[2])] if isinstance(stages, list) else stages
    return entry if isinstance(entry, dict) else {"stage_type": entry}


def _ordered(value: Any) -> Any:
    """The order of a mapping's keys means nothing."""
    if isinstance(value, dict):
        return {key: _ordered(value[key]) for key in sorted(value, key=repr)}
    return [_ordered(item) for item in value] if isinstance(value, list | tuple) else value
