"""Turns each form in which callers give sampling parameters into one dict for each stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from orchestrator.api.params import OmniDiffusionSamplingParams, Params, SamplingParams
from orchestrator.engine.status import StartedPipeline, StartedStage
from orchestrator.errors import InvalidRequest, suggest

_CLASSES = {cls.__name__: cls for cls in (SamplingParams, OmniDiffusionSamplingParams)}


def default_params(stage: StartedStage) -> Any:
    """A new object with the pipeline file's parameters for a stage."""
    cls = _CLASSES.get(stage.traits.params_type or "", dict)
    return cls(**deepcopy(stage.spec.default_sampling_params))


def params_by_stage(info: StartedPipeline, given: Any) -> list[dict[str, Any]]:
    """`given` is a list by stage, a dict by stage name or by parameter, or a parameters object."""
    stages = info.stages
    if given is None or isinstance(given, Mapping):
        entries = _split_dict(stages, given or {})
    elif isinstance(given, list | tuple):
        if len(entries := list(given)) != len(stages):
            raise InvalidRequest(
                f"the list of sampling parameters has {len(given)} entries, and the pipeline "
                f"has {len(stages)} stages ({', '.join(stage.spec.name for stage in stages)}). "
                "Give one for each, with None to keep a stage's defaults."
            )
    elif _is_record(given):
        kind = type(given).__name__
        entries = [given if stage.traits.params_type == kind else None for stage in stages]
        if all(entry is None for entry in entries):
            raise InvalidRequest(
                f"no stage takes {kind}. Give a list with an entry for each stage, or a dict "
                "by stage name."
            )
    else:
        raise InvalidRequest(
            "sampling parameters must be a list with an entry for each stage, a dict by stage "
            f"name, or a parameters object, not {_kind(given)}"
        )
    return list(map(_checked, stages, entries))


def _split_dict(stages: Sequence[StartedStage], given: Mapping[Any, Any]) -> list[Any]:
    """The keys are stage names; or parameters, which go to every stage that can take them."""
    names = [stage.spec.name for stage in stages]
    declared = {name for stage in stages for name in stage.traits.param_names}
    if any(
        key in names or (key not in declared and (isinstance(value, Mapping) or _is_record(value)))
        for key, value in given.items()
    ):
        for key in (key for key in given if key not in names):
            raise InvalidRequest(f"there is no stage named {key!r}. {suggest(str(key), names)}")
        return [given.get(name) for name in names]
    for key in (key for key in given if not any(stage.takes(key) for stage in stages)):
        hint = suggest(str(key), declared)
        raise InvalidRequest(f"no stage takes the sampling parameter {key!r}. {hint}")
    return [{key: value for key, value in given.items() if stage.takes(key)} for stage in stages]


def _checked(stage: StartedStage, entry: Any) -> dict[str, Any]:
    label, traits = stage.spec.label, stage.traits
    if entry is None:
        return {}
    if isinstance(entry, Mapping):
        params = dict(entry)
    elif _is_record(entry) and traits.params_type in (None, type(entry).__name__):
        params = given_fields(entry)
    else:
        takes = f"{traits.params_type} or a dict" if traits.params_type else "a dict"
        raise InvalidRequest(f"{label} takes {takes}, not {_kind(entry)}")
    for key in (key for key in params if not stage.takes(key)):
        hint = suggest(str(key), traits.param_names)
        raise InvalidRequest(f"{label} has no sampling parameter {key!r}. {hint}")
    if params and (cls := _CLASSES.get(traits.params_type or "")) is not None:
        cls(**params)  # Its constructor checks the values.
    return params


def _kind(value: Any) -> str:
    if isinstance(value, type):
        return f"the type {value.__name__} itself"
    return f"a {type(value).__name__}"


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def given_fields(record: Any) -> dict[str, Any]:
    if isinstance(record, Params):
        return record.to_dict()
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}
