"""Stage ids and names, and finding a stage by either."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from orchestrator.config import limits
from orchestrator.config.section import Section
from orchestrator.config.values import Text, Whole, as_whole
from orchestrator.errors import suggest

DEFAULT_TYPE = "llm"


def name_stages(stages: Sequence[Section]) -> dict[int, str]:
    """From id to name, in the file's order. Default names that clash get their id appended."""
    if len(stages) > limits.STAGES:
        most = f"a pipeline may have {limits.STAGES} stages, and this one has {len(stages):,}"
        raise stages[limits.STAGES].error(None, f"{most}. For copies, use num_replicas.")
    by_id: dict[int, Section] = {}
    given: dict[str, Section] = {}
    for position, stage in enumerate(stages):
        stage_id = stage.get("stage_id", Whole, position)
        if (first := by_id.setdefault(stage_id, stage)) is not stage:
            taken = f"stage_id {stage_id} is taken by the stage at {first.where()}"
            raise stage.error("stage_id", f"{taken}. Give each stage its own.")
        if (name := _given_name(stage)) and (first := given.setdefault(name, stage)) is not stage:
            taken = f"the name {name!r} is taken by the stage at {first.where()}"
            raise stage.error("name", f"{taken}. Give each stage its own.")

    wanted = {key: _given_name(stage) or _default_name(stage) for key, stage in by_id.items()}
    uses = Counter(wanted.values())
    names: dict[int, str] = {}
    for stage_id, name in wanted.items():
        if uses[name] > 1 and not by_id[stage_id].has("name"):
            while name in uses or name in names.values():
                name = f"{name}_{stage_id}"
        names[stage_id] = name
    return names


def find_stage(reference: object, names: Mapping[int, str]) -> int | None:
    """The id of the stage with this id or name."""
    stage_id = as_whole(reference)
    if stage_id in names:
        return stage_id
    return next((stage_id for stage_id, name in names.items() if name == reference), None)


def no_such_stage(reference: object, names: Mapping[int, str]) -> str:
    if isinstance(reference, str) and as_whole(reference) is None:
        return f"no stage is named {reference!r}. {suggest(reference, names.values())}"
    listed = ", ".join(f"{stage_id} ({name})" for stage_id, name in names.items())
    return f"no stage has the id {reference!r}. The stages are {listed}."


def _given_name(stage: Section) -> str | None:
    name: str | None = stage.get("name", Text)
    if name is not None and not _is_usable(name):
        raise stage.wrong("name", "printable text that is not a number, `*` or `runtime`")
    return name


def _default_name(stage: Section) -> str:
    engine_args = stage.data.get("engine_args")
    model_stage = engine_args.get("model_stage") if isinstance(engine_args, dict) else None
    if isinstance(model_stage, str) and _is_usable(model_stage):
        return model_stage
    return str(stage.get("stage_type", Text, DEFAULT_TYPE)).rpartition(":")[2].strip()


def _is_usable(name: str) -> bool:
    """An override must be able to tell the name from an id and from the top-level `runtime`."""
    return name.isprintable() and as_whole(name) is None and name not in ("", "*", "runtime")


def template_name(column: str) -> str:
    """What an `input_template` may also call a column: "Price (USD)" is `price_usd`."""
    return "_".join(re.findall(r"\w+", column.lower()))
