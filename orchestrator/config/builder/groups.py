"""The size of a stage's group: `runtime.group_size`, or what its parallel arguments multiply to.

Workers are placed before any stage is imported. So the size is decided here, from the catalog, and
`arguments.bind` checks afterwards that each constructor takes what was asked of it.
"""

from __future__ import annotations

import dataclasses
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from orchestrator.config import limits
from orchestrator.config.catalog import read_catalog
from orchestrator.config.graph import StageSpec
from orchestrator.config.section import Section
from orchestrator.config.values import Count
from orchestrator.config.vllm_omni import PARALLEL_DEFAULTS

_CONFIG = "parallel_config"
_PLAIN = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_SEQUENCE = ("ulysses_degree", "ring_degree")
_DEGREES = (*_PLAIN, *_SEQUENCE, "cfg_parallel_size", "sequence_parallel_size")
ARGUMENTS = (*_PLAIN, _CONFIG)


def normalise(arguments: Section) -> dict[str, Any]:
    """The arguments, with degrees as checked integers and `parallel_config` as a plain dict."""
    checked = dict(arguments.data) | _read_degrees(arguments, _PLAIN)
    if arguments.has(_CONFIG):
        checked[_CONFIG] = _as_dict(arguments)
        config = Section(checked, arguments.path, arguments.origins).section(_CONFIG)
        config.allow(PARALLEL_DEFAULTS)
        config.data.update(_read_degrees(config, _DEGREES))
        _check_agreement(checked, config)
    return checked


def size(arguments: Mapping[str, Any]) -> int:
    """The number of processes that normalised arguments ask for."""
    degrees = dict(arguments.get(_CONFIG) or {})
    degrees |= {name: arguments[name] for name in _PLAIN if (arguments.get(name) or 1) > 1}
    sequence = degrees.get("sequence_parallel_size") or _product(degrees, _SEQUENCE)
    return sequence * _product(degrees, (*_PLAIN, "cfg_parallel_size"))


def asking_for_group(arguments: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that ask for more than one process."""
    return [name for name in ARGUMENTS if size({name: arguments.get(name)}) > 1]


def set_group_sizes(
    stages: Sequence[StageSpec], sections: Mapping[int, Section], keywords: Mapping[str, Any]
) -> list[StageSpec]:
    """Set each stage's `group_size`. `Omni`'s keywords count for the stages that can be split."""
    splittable = [stage for stage in stages if _is_splittable(stage)]
    own = [stage for stage in stages if _is_splittable(stage) is None]
    if not splittable and len(own) == 1:  # With several, each says so with its own `group_size`.
        splittable = own
    return [
        _with_group_size(stage, sections[stage.stage_id], keywords if stage in splittable else {})
        for stage in stages
    ]


def _with_group_size(stage: StageSpec, section: Section, keywords: Mapping[str, Any]) -> StageSpec:
    arguments = {**keywords, **stage.engine_args}
    runtime, wanted = section.section("runtime"), size(arguments)
    holder, key = runtime, "group_size"
    if wanted > 1:
        holder, key = section.section("engine_args"), asking_for_group(arguments)[0]
        if runtime.has("group_size") and stage.runtime.group_size != wanted:
            raise runtime.error(
                "group_size",
                f"group_size is {stage.runtime.group_size}, but the {key} of {stage.label} asks "
                f"for {wanted} processes. Remove group_size, or make them agree.",
            )
    ranks = max(wanted, stage.runtime.group_size)
    if ranks > 1 and (obstacle := _why_no_group(stage, ranks)):
        asked = f"{key} asks for a group of {ranks} processes"
        raise holder.error(key, f"{asked}, but {stage.label} {obstacle}")
    return replace(stage, runtime=replace(stage.runtime, group_size=ranks))


def _why_no_group(stage: StageSpec, ranks: int) -> str | None:
    if _is_splittable(stage) is False:
        return (
            f"cannot be split: {stage.stage_type.text!r} runs in one. Set it to 1. "
            "For independent copies, use runtime.num_replicas."
        )
    if not stage.runtime.process:
        return "runs inline. Give it a process, or set it to 1."
    return f"may have {limits.RANKS} at most." if ranks > limits.RANKS else None


def _is_splittable(stage: StageSpec) -> bool | None:
    """Whether a built-in stage can run as a group. None for a user's stage: it is not known."""
    if stage.no_engine:
        return True  # So that the error is about its missing engine, and not about its size.
    builtin = read_catalog().stages.get(stage.stage_type.text)
    return builtin.parallel if builtin else None


def _as_dict(arguments: Section) -> dict[str, Any]:
    value = arguments.data[_CONFIG]
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise arguments.wrong(
                _CONFIG, 'a mapping, or JSON such as {"ring_degree": 2}'
            ) from None
    if isinstance(value, Mapping):
        return dict(value)
    # An object has every field, whether or not the caller set it: keep those that were changed.
    defaults = dict(PARALLEL_DEFAULTS)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        defaults = {each.name: each.default for each in dataclasses.fields(value)} | defaults
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        fields = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    else:
        raise arguments.wrong(_CONFIG, "a mapping such as {cfg_parallel_size: 2}")
    fields.pop("world_size", None)  # vLLM-Omni's class computes it from the rest.
    return {name: item for name, item in fields.items() if item not in (None, defaults.get(name))}


def _read_degrees(section: Section, names: Sequence[str]) -> dict[str, int]:
    return {name: section.get(name, Count) for name in names if section.has(name)}


def _check_agreement(arguments: Mapping[str, Any], config: Section) -> None:
    for name in _PLAIN:
        if len({arguments.get(name), config.data.get(name)} - {None, 1}) > 1:
            both = f"{reprlib.repr(config.data[name])} here and {arguments[name]} beside it"
            raise config.error(name, f"{name} is {both}. Keep one.")
    product = _product(config.data, _SEQUENCE)
    if product > 1 and config.data.get("sequence_parallel_size") not in (None, product):
        raise config.wrong("sequence_parallel_size", f"ulysses_degree times ring_degree, {product}")


def _product(degrees: Mapping[str, Any], names: Sequence[str]) -> int:
    return math.prod(degrees.get(name) or 1 for name in names)
