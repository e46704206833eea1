"""Checks a pipeline against the `StageTraits` that workers report once they import their stages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from orchestrator.config import vllm_omni
from orchestrator.config.builder import groups, references
from orchestrator.config.graph import Pipeline, StageSpec, StageTraits
from orchestrator.config.section import Section
from orchestrator.errors import ConfigError, nearest, suggest
from orchestrator.redaction import remember_secrets

_OMNI_KEYWORDS = (
    *("stage_configs_path", "overrides", "init_timeout", "stage_init_timeout", "batch_timeout"),
    *("shm_threshold_bytes", "worker_backend", "on_failure", "log_stats", "trace"),
    *("profile_dir", "ray_address", "stage_id", "omni_master_address", "omni_master_port"),
)


def bind(pipeline: Pipeline, traits: Mapping[int, StageTraits]) -> Pipeline:
    """Give each stage in `traits` the arguments that it takes, and refuse the rest."""
    binder = _Binder(pipeline, traits)
    binder.check_keywords()
    stages = tuple(
        binder.bind(stage, traits[stage.stage_id]) if stage.stage_id in traits else stage
        for stage in pipeline.stages
    )
    binder.note_ignored_streaming()
    binder.note_missing_engines()
    notices = tuple(dict.fromkeys((*pipeline.notices, *binder.notices())))
    return replace(pipeline, stages=stages, notices=notices)


def check_stage_arguments(
    pipeline: Pipeline, stage_id: int, traits: StageTraits, engine_args: Mapping[str, Any]
) -> dict[str, Any]:
    """`reload`'s new arguments, checked, with the paths that exist made absolute."""
    remember_secrets(engine_args)
    stage = next(stage for stage in pipeline.stages if stage.stage_id == stage_id)
    for name in engine_args:
        if not _takes(traits, name):
            hint = _misplaced(name, stage, traits) or suggest(name, traits.arguments)
            raise ConfigError(f"{stage.label} takes no {name!r}. {hint}")
    checked = groups.normalise(Section.of_call(_renamed(engine_args, traits)))
    wanted, ranks = groups.size(stage.engine_args | checked), stage.runtime.group_size
    if wanted not in (groups.size(stage.engine_args), ranks):
        raise ConfigError(
            f"{stage.label} has a group_size of {ranks}, and these arguments ask for {wanted}. "
            "A reload keeps its group: to change that, start the pipeline again."
        )
    # A caller's path is from the current folder, as in any call; failing that, as in the file.
    return references.anchor_paths(references.anchor_paths(checked, None), pipeline.folder)


def _takes(traits: StageTraits, name: str) -> bool:
    return traits.any_argument or vllm_omni.our_name(name, traits.arguments) in traits.arguments


def _renamed(arguments: Mapping[str, Any], traits: StageTraits) -> dict[str, Any]:
    """Replace vLLM-Omni's aliases. If both names are given, the later wins unless it is None."""
    renamed: dict[str, Any] = {}
    for name, value in arguments.items():
        ours = vllm_omni.our_name(name, traits.arguments)
        if value is not None or ours not in renamed:
            renamed[ours] = value
    return renamed


class _Binder:
    def __init__(self, pipeline: Pipeline, traits: Mapping[int, StageTraits]) -> None:
        self._pipeline = pipeline
        self._traits = traits
        self._ignored_arguments: set[str] = set()
        self._ignored_params: set[str] = set()
        self._notices: list[str] = []
        self._keywords = {
            name: value
            for name, value in pipeline.keywords.items()
            if value is not None or name not in vllm_omni.OPTIONAL_KEYWORDS
        }

    def notices(self) -> tuple[str, ...]:
        return (
            *vllm_omni.no_effect("arguments", self._ignored_arguments),
            *vllm_omni.no_effect("sampling parameters", self._ignored_params),
            *self._notices,
        )

    def check_keywords(self) -> None:
        stages = self._pipeline.stages
        if any(stage.stage_id not in self._traits for stage in stages):
            return  # The stage that could not be imported may take any of them.
        for name, value in self._keywords.items():
            takers = [stage for stage in stages if self._gets(stage, name)]
            if not takers and name in groups.asking_for_group(self._keywords):
                raise ConfigError(
                    f"No stage of {self._pipeline.name} can be split by {name}. Leave it out. A "
                    "stage of your own must take it, and have a runtime.group_size to match."
                )
            if not takers and name in vllm_omni.KEYWORDS:
                self._ignored_arguments.add(name)
            elif not takers:
                valid = {each for traits in self._traits.values() for each in traits.arguments}
                valid.update(filter(None, [nearest(name, _OMNI_KEYWORDS)]))
                hint = suggest(name, valid) if valid else "They take no arguments."
                raise ConfigError(f"No stage of {self._pipeline.name} takes {name!r}. {hint}")
            elif all(str(s.engine_args.get(name, value)) != str(value) for s in takers):
                self._notices.append(
                    f"The {name} argument has no effect: the pipeline sets its own. "
                    f"To change that, use --set {takers[0].name}.engine_args.{name}=VALUE."
                )

    def _gets(self, stage: StageSpec, keyword: str) -> bool:
        traits = self._traits[stage.stage_id]
        if keyword in groups.asking_for_group(self._keywords) and stage.runtime.group_size == 1:
            return keyword in traits.arguments  # A bare **kwargs does not say that it can be split.
        return _takes(traits, keyword)

    def note_missing_engines(self) -> None:
        for stage in self._pipeline.stages:
            if stage.no_engine:
                self._ignored_arguments |= vllm_omni.ENGINE_ARGS & stage.engine_args.keys()

    def note_ignored_streaming(self) -> None:
        # Only the top-level key leaves the choice open for a stage that reads from another.
        readers = [stage for stage in self._pipeline.stages if stage.engine_input_source]
        offered = [self._traits.get(s.stage_id) for s in readers if s.async_chunk is None]
        streams = any(stage.async_chunk for stage in readers)
        if offered and not streams and all(each and not each.takes_chunks for each in offered):
            self._notices.append("async_chunk has no effect: no stage takes its source's chunks.")

    def bind(self, stage: StageSpec, traits: StageTraits) -> StageSpec:
        if stage.async_chunk and not traits.takes_chunks:
            method = "feed" if traits.stepped else "process_chunk"
            message = f"cannot take chunks: it has no {method}. Remove its async_chunk."
            raise self._error(stage, "async_chunk", message)
        self._note_ignored_batching(stage, traits)
        return replace(
            stage,
            engine_args=self._engine_args(stage, traits),
            default_sampling_params=self._params(stage, traits),
            async_chunk=traits.takes_chunks if stage.async_chunk is None else stage.async_chunk,
            final_output_type=stage.final_output_type or traits.output_type,
        )

    def _engine_args(self, stage: StageSpec, traits: StageTraits) -> dict[str, Any]:
        bound = {name: value for name, value in self._keywords.items() if self._gets(stage, name)}
        for name, value in stage.engine_args.items():
            if _takes(traits, name):
                bound[name] = value
            elif name in groups.asking_for_group(stage.engine_args):
                message = f"cannot be split by {name}: its constructor does not take it. Remove it."
                raise self._error(stage, f"engine_args.{name}", message)
            elif name in vllm_omni.ENGINE_ARGS:
                self._ignored_arguments.add(name)
            elif value is None and name in vllm_omni.OPTIONAL_KEYWORDS:
                continue
            elif name not in vllm_omni.TRANSLATED_ENGINE_ARGS:
                hint = _misplaced(name, stage, traits) or suggest(name, traits.arguments)
                raise self._error(stage, f"engine_args.{name}", f"takes no {name!r}. {hint}")
        bound = _renamed(bound, traits)
        for name in traits.required:
            if name not in bound:
                fix = f"Add it there, or use --set {stage.name}.engine_args.{name}=VALUE."
                raise self._error(stage, "engine_args", f"needs {name!r} in engine_args. {fix}")
        if (wanted := groups.size(bound)) not in (1, stage.runtime.group_size):
            fix = f"Use --set {stage.name}.runtime.group_size={wanted}."
            name = groups.asking_for_group(bound)[0]
            message = f"takes {name}, which asks for {wanted} processes. {fix}"
            raise self._error(stage, "runtime.group_size", message)
        return bound

    def _params(self, stage: StageSpec, traits: StageTraits) -> dict[str, Any]:
        kept = {}
        for name, value in stage.default_sampling_params.items():
            if traits.params_type is None or name in traits.param_names:
                kept[name] = value
            elif self._pipeline.from_vllm_omni and name in vllm_omni.SAMPLING_KEYS:
                self._ignored_params.add(f"{stage.name}.{name}")
            else:
                message = f"has no sampling parameter {name!r}. {suggest(name, traits.param_names)}"
                raise self._error(stage, f"default_sampling_params.{name}", message)
        return kept

    def _note_ignored_batching(self, stage: StageSpec, traits: StageTraits) -> None:
        if traits.batches or traits.stepped:
            return
        asked = {
            "max_batch_size": (stage.runtime.max_batch_size or 1) > 1,
            "batch_wait_ms": stage.runtime.batch_wait_ms > 0,
        }
        for key in filter(asked.get, asked):
            self._notices.append(f"{key} has no effect on {stage.label}: it has no process_batch.")

    def _error(self, stage: StageSpec, key: str, message: str) -> ConfigError:
        return ConfigError(
            f"{self._pipeline.where(f'{stage.path}.{key}')}: {stage.label} {message}"
        )


def _misplaced(name: str, stage: StageSpec, traits: StageTraits) -> str | None:
    if name in traits.param_names:
        return "It belongs under default_sampling_params."
    return "It belongs under runtime." if name in stage.runtime.__struct_fields__ else None
