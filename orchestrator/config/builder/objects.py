"""Moves the Python objects out of a pipeline that was written in Python, into `Pipeline.objects`.

What remains is plain data, as a file would give, and can be shown and sent like a file's.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from orchestrator.config.catalog import is_builtin
from orchestrator.config.graph import HOOKS, OBJECT_ARGUMENT, Pipeline, StageObjects, StageSpec

_SCALARS = (str, int, float, bool, type(None))


def separate_objects(pipeline: Pipeline) -> Pipeline:
    stages, objects = [], {}
    for stage in pipeline.stages:
        plain, values = _separate(stage)
        stages.append(plain)
        if values:
            objects[stage.stage_id] = StageObjects(values=values)
    # No other host or run has the caller's document, so there is nothing to compare it with.
    document: dict[str, Any] = {"stage_args": [{} for _ in stages]}
    return replace(pipeline, stages=tuple(stages), objects=objects, document=document)


def _separate(stage: StageSpec) -> tuple[StageSpec, dict[str, Any]]:
    refs, values = {}, {}
    for key in ("stage_type", *HOOKS):
        if (ref := getattr(stage, key)) is not None and ref.object_key is not None:
            refs[key], values[key] = replace(ref, text=str(ref.text)), ref.text.target
    engine_args = dict(stage.engine_args)
    if not is_builtin(stage.stage_type):  # The memory plan reads a built-in stage's arguments.
        for name, value in stage.engine_args.items():
            if not _is_plain(value):
                engine_args[name], values[f"engine_args.{name}"] = OBJECT_ARGUMENT, value
    return replace(stage, **refs, engine_args=engine_args), values


def _is_plain(value: Any) -> bool:
    """Whether a pipeline file could hold this value."""
    if type(value) is dict:
        return all(map(_is_plain, [*value, *value.values()]))
    return all(map(_is_plain, value)) if type(value) is list else type(value) in _SCALARS
