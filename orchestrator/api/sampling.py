"""Sorts the forms in which callers give sampling parameters into a dict for each stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.api.params import OmniDiffusionSamplingParams, Params, SamplingParams
from orchestrator.config.graph import StageSpec, StageTraits
from orchestrator.errors import InvalidRequest, suggest

_OURS = {cls.__name__: cls for cls in (SamplingParams, OmniDiffusionSamplingParams)}


class ParamSorter:
    def __init__(self, stages: Sequence[StageSpec], traits: Mapping[int, StageTraits]) -> None:
        self._stages = stages
        self._traits = [traits[spec.stage_id] for spec in stages]

    def defaults(self, position: int) -> Any:
        """A new object with the pipeline file's parameters for one stage."""
        from copy import deepcopy

        cls = _OURS.get(self._traits[position].params_type or "", dict)
        return cls(**deepcopy(self._stages[position].default_sampling_params))

    def sort(self, given: Any) -> list[dict[str, Any]]:
        count = len(self._stages)
        if given is None:
            return [{} for _ in range(count)]
        if isinstance(given, list | tuple):
            if len(given) != count:
                raise InvalidRequest(
                    f"the list of sampling parameters has {len(given)} entries, and the pipeline "
                    f"has {count} stages ({', '.join(spec.name for spec in self._stages)}). "
                    "Give one for each, with None to keep a stage's defaults."
                )
            entries = list(given)
        elif isinstance(given, Mapping):
            entries = self._by_name(given) if self._names_stages(given) else self._by_key(given)
        elif _is_record(given):
            kind = type(given).__name__
            entries = [given if each.params_type == kind else None for each in self._traits]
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
        return [self._checked(position, entry) for position, entry in enumerate(entries)]

    def _names_stages(self, given: Mapping[Any, Any]) -> bool:
        names = {spec.name for spec in self._stages}
        declared = {name for each in self._traits for name in each.param_names}
        return any(
            key in names or (key not in declared and (isinstance(v, Mapping) or _is_record(v)))
            for key, v in given.items()
        )

    def _by_name(self, given: Mapping[Any, Any]) -> list[Any]:
        names = [spec.name for spec in self._stages]
        for key in given:
            if key not in names:
                raise InvalidRequest(f"there is no stage named {key!r}. {suggest(str(key), names)}")
        return [given.get(name) for name in names]

    def _by_key(self, given: Mapping[Any, Any]) -> list[Any]:
        """Plain parameters, such as `{"seed": 1}`, go to every stage that can take them."""
        entries = [
            {k: v for k, v in given.items() if each.params_type is None or k in each.param_names}
            for each in self._traits
        ]
        for key in given:
            if not any(key in entry for entry in entries):
                names = {name for each in self._traits for name in each.param_names}
                hint = suggest(str(key), names)
                raise InvalidRequest(f"no stage takes the sampling parameter {key!r}. {hint}")
        return entries

    def _checked(self, position: int, entry: Any) -> dict[str, Any]:
        label, traits = self._stages[position].label, self._traits[position]
        if entry is None:
            return {}
        if isinstance(entry, Mapping):
            params = dict(entry)
        elif _is_record(entry) and traits.params_type in (None, type(entry).__name__):
            params = given_fields(entry)
        else:
            takes = f"{traits.params_type} or a dict" if traits.params_type else "a dict"
            raise InvalidRequest(f"{label} takes {takes}, not {_kind(entry)}")
        for key in params if traits.params_type else ():
            if key not in traits.param_names:
                hint = suggest(str(key), traits.param_names)
                raise InvalidRequest(f"{label} has no sampling parameter {key!r}. {hint}")
        if (cls := _OURS.get(traits.params_type or "")) is not None:
            cls(**params)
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
