"""The keys of a pipeline file: a resolved document goes in, and a typed graph comes out."""

from __future__ import annotations

from msgspec.structs import replace

from orchestrator.config import groups, references, vllm_omni
from orchestrator.config.connectors import Wiring
from orchestrator.config.graph import OUTPUT_TYPES, Pipeline, StageRuntime, StageSpec
from orchestrator.config.naming import find_stage, name_stages, no_such_stage
from orchestrator.config.resources.devices import read_devices
from orchestrator.config.section import Section
from orchestrator.config.topology import check_size, settle
from orchestrator.errors import suggest

TOP_KEYS = ("stage_args", "runtime", "async_chunk", *vllm_omni.TOP_KEYS)
TOP_RUNTIME_KEYS = (
    "shm_threshold_bytes",
    "shm_limit",
    "merge_limit",
    "max_queued",
    "companion_timeout_s",
    "max_gpus",
)
_DERIVED = ("connector", "no_engine", "path")
STAGE_KEYS = tuple(key for key in StageSpec.__struct_fields__ if key not in _DERIVED)
RUNTIME_KEYS = StageRuntime.__struct_fields__

_NEEDS_A_PROCESS = ("timeout_s", "python", "env", "devices", "threads")
_HOMES = {
    **dict.fromkeys(TOP_RUNTIME_KEYS, "under the top-level runtime"),
    **dict.fromkeys(RUNTIME_KEYS, "under a stage's runtime"),
    **dict.fromkeys(STAGE_KEYS, "directly in an entry of stage_args"),
    **dict.fromkeys(("model", "dtype"), "under a stage's engine_args"),
    **dict.fromkeys(("max_tokens", "temperature", "seed"), "under default_sampling_params"),
}


def build(root: Section, base: Pipeline, *, inline: bool, threshold: int | None) -> Pipeline:
    """Fill `base`, which says where the document came from, with what the document says."""
    root.allow(TOP_KEYS, _HOMES)
    runtime = root.section("runtime")
    runtime.allow((*TOP_RUNTIME_KEYS, *vllm_omni.TOP_RUNTIME_KEYS), _HOMES)
    sections = root.sections("stage_args")
    if not sections:
        raise root.error("stage_args", "there are no stages. List them under `stage_args:`.")
    for section in sections:
        section.allow((*STAGE_KEYS, *vllm_omni.STAGE_KEYS), _HOMES)
        section.section("runtime").allow((*RUNTIME_KEYS, *vllm_omni.RUNTIME_KEYS), _HOMES)

    names = name_stages(sections)
    by_id = dict(zip(names, sections, strict=True))
    adapter = vllm_omni.Adapter(root, by_id)
    adapter.translate()
    stages = [_stage(by_id[key], key, names, base.folder, inline) for key in sorted(names)]
    stages = settle(stages, by_id, stream=root.flag("async_chunk", None))
    keywords = groups.normalise(Section.of_call(base.keywords))
    stages = groups.settle(adapter.mark_missing_engines(stages), by_id, keywords)
    check_size(stages, by_id)

    written = runtime.size("shm_threshold_bytes", base.shm_threshold_bytes, least=0)
    threshold = written if threshold is None else threshold
    connectors = Wiring(root, by_id, stages, adapter, base.folder).connectors(threshold)
    return replace(
        base,
        stages=tuple(replace(stage, connector=connectors[stage.stage_id]) for stage in stages),
        keywords=keywords,
        shm_threshold_bytes=threshold,
        shm_limit=runtime.size("shm_limit", None),
        merge_limit=runtime.size("merge_limit", base.merge_limit),
        max_queued=runtime.whole("max_queued", None, least=0),
        max_gpus=runtime.whole("max_gpus", None, least=0),
        companion_timeout_s=runtime.duration("companion_timeout_s", base.companion_timeout_s),
        notices=adapter.notices(),
        from_vllm_omni=adapter.recognised,
    )


def _stage(
    stage: Section, stage_id: int, names: dict[int, str], folder: str | None, inline: bool
) -> StageSpec:
    output_type = stage.text("final_output_type")
    if output_type is not None and output_type not in OUTPUT_TYPES:
        hint = suggest(output_type, OUTPUT_TYPES)
        raise stage.error("final_output_type", f"{output_type!r} is no output type. {hint}")
    stage.arguments("engine_args")  # Refuses keys that are not names.
    engine_args = groups.normalise(stage.section("engine_args"))
    return StageSpec(
        stage_id=stage_id,
        name=names[stage_id],
        stage_type=references.stage_type(stage, folder),
        engine_args=references.anchor_paths(engine_args, folder),
        default_sampling_params=stage.arguments("default_sampling_params"),
        engine_input_source=_sources(stage, stage_id, names),
        final_output=stage.flag("final_output", False),
        final_output_type=output_type,
        async_chunk=stage.flag("async_chunk", None),
        for_each=stage.flag("for_each", False),
        when=references.hook(stage, "when", folder),
        custom_process_input_func=references.hook(stage, "custom_process_input_func", folder),
        prompt_expand_func=references.hook(stage, "prompt_expand_func", folder),
        cfg_kv_collect_func=references.hook(stage, "cfg_kv_collect_func", folder),
        runtime=_runtime(stage.section("runtime"), names[stage_id], folder, inline),
        path=stage.path,
    )


def _sources(stage: Section, stage_id: int, names: dict[int, str]) -> tuple[int, ...]:
    key = "engine_input_source"
    if not stage.has(key):
        ids = list(names)
        return tuple(ids[: ids.index(stage_id)][-1:])
    written = stage.data[key]
    sources: list[int] = []
    for reference in written if isinstance(written, list) else [written]:
        if isinstance(reference, bool) or not isinstance(reference, int | str):
            raise stage.wrong(key, "a list of stage ids or names")
        source = find_stage(reference, names)
        if source is None:
            hint = " For the prompt, write []." if reference in ("prompt", -1) else ""
            raise stage.error(key, no_such_stage(reference, names) + hint)
        if source in sources:
            raise stage.error(key, f"{key} lists stage {source} ({names[source]}) twice. Keep one.")
        sources.append(source)
    return tuple(sources)


def _runtime(section: Section, name: str, folder: str | None, inline: bool) -> StageRuntime:
    default = StageRuntime()
    runtime = StageRuntime(
        process=section.flag("process", True) and not inline,
        num_replicas=section.whole("num_replicas", default.num_replicas, least=1),
        group_size=section.whole("group_size", default.group_size, least=1),
        devices=read_devices(section),
        threads=section.whole("threads", None, least=1),
        env=_environment(section),
        max_batch_size=section.whole("max_batch_size", None, least=1),
        batch_wait_ms=section.duration("batch_wait_ms", default.batch_wait_ms, zero=True),
        timeout_s=section.duration("timeout_s", None),
        max_retries=section.whole("max_retries", default.max_retries, least=0),
        max_restarts=section.whole("max_restarts", default.max_restarts, least=0),
        max_sessions=section.whole("max_sessions", None, least=1),
        memory=section.size("memory", None),
        device_memory=section.size("device_memory", None),
        python=references.interpreter(section, folder),
    )
    for key in () if runtime.process else _NEEDS_A_PROCESS:
        if getattr(runtime, key):
            raise section.error(
                key,
                f"{key} needs a worker process, and {name} runs inline. Give it a process, "
                f"or remove the key (--set {name}.runtime.{key}=null).",
            )
    return runtime


def _environment(runtime: Section) -> dict[str, str]:
    section = runtime.section("env")
    env = {}
    for name, value in runtime.arguments("env").items():
        if not name or "=" in name or not name.isprintable():
            raise section.error(name, f"{name!r} cannot name a variable. Write `NAME: value`.")
        if value is None:
            continue
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise section.wrong(name, "text or a number")
        env[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return env
