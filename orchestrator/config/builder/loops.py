"""`repeat`: reads a loop's keys, finds its stages, and checks that it has one way in and out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from orchestrator.config.graph import Repeat, StageSpec
from orchestrator.config.naming import find_stage, no_such_stage
from orchestrator.config.section import Section
from orchestrator.config.values import Count

_REQUIRED = {
    "until": "Name a hook (value, prompt) that is true of a good output, as file.py:name.",
    "max_rounds": "Say how often a request may go through the loop, such as 3.",
}


def read(stage: Section, stage_id: int, names: Mapping[int, str]) -> Repeat | None:
    if not stage.has("repeat"):
        return None
    section = stage.section("repeat")
    section.allow(("from", *_REQUIRED))
    for key, advice in _REQUIRED.items():
        if not section.has(key):
            raise stage.error("repeat", f"repeat needs {key}. {advice}")
    reference = section.data["from"] if section.has("from") else stage_id
    if (first := find_stage(reference, names)) is None:
        raise section.error("from", no_such_stage(reference, names))
    return Repeat(first=first, max_rounds=section.get("max_rounds", Count))


def find_members(
    stages: Sequence[StageSpec], order: Sequence[StageSpec], sections: Mapping[int, Section]
) -> list[StageSpec]:
    """Fill in the `stages` of each `repeat`. `order` has the same stages, sources first."""
    loop_of: dict[int, StageSpec] = {}
    found = []
    for stage in stages:
        if stage.repeat is not None:
            section = sections[stage.stage_id]
            members = _between(stage.repeat.first, stage.stage_id, order)
            if problem := _problem(stage, stage.repeat.first, members, loop_of, order):
                raise section.error("repeat", problem)
            loop_of |= dict.fromkeys(members, stage)
            stage = replace(stage, repeat=replace(stage.repeat, stages=tuple(sorted(members))))
        found.append(stage)
    return found


def _between(first: int, last: int, order: Sequence[StageSpec]) -> set[int]:
    """The stages on the paths from `first` to `last`, both included; none if there is no path."""
    after, before = {first}, {last}
    for stage in order:
        if after.intersection(stage.engine_input_source):
            after.add(stage.stage_id)
    for stage in reversed(order):
        if stage.stage_id in before:
            before.update(stage.engine_input_source)
    return after & before


def _problem(
    last: StageSpec,
    first: int,
    members: set[int],
    loop_of: Mapping[int, StageSpec],
    order: Sequence[StageSpec],
) -> str | None:
    label = {stage.stage_id: stage.label for stage in order}
    if not members:
        return f"{label[first]} does not lead to {last.label}. Give `from` a stage before this one."
    if shared := sorted(members & loop_of.keys()):
        other = loop_of[shared[0]].label
        return f"{label[shared[0]]} is also in the loop of {other}. Loops can't overlap or nest."
    for stage in order:
        sources = set(stage.engine_input_source)
        if stage.stage_id == first:
            if len(sources) > 1:
                return (
                    f"a loop has one way in, but {stage.label} joins several sources. "
                    "Join them in a stage before the loop."
                )
        elif stage.stage_id in members:
            if outside := sorted(sources - members):
                return (
                    f"a loop has one way in, but {stage.label} reads {label[outside[0]]}, which is "
                    f"outside it. Pass that value in through {label[first]}."
                )
        elif inside := sorted(sources & (members - {last.stage_id})):
            return (
                f"a loop has one way out, but {stage.label} reads {label[inside[0]]}, which is "
                f"inside it. Have it read {last.label}."
            )
    return None
