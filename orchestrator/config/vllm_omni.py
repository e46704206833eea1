"""All that is tolerated for the sake of vLLM-Omni's files and scripts (releases 0.16 to 0.18).

A key of theirs is translated into ours, or is listed once as having no effect.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from orchestrator.config.catalog import read_catalog
from orchestrator.config.graph import ConnectorSpec, StageSpec
from orchestrator.config.naming import find_stage, no_such_stage
from orchestrator.config.section import Section
from orchestrator.errors import suggest


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IDLE_TOP_KEYS = ("modes", "model_type")
_IDLE_STAGE_KEYS = ("is_comprehension", "tts_args", "custom_process_next_stage_input_func")
TOP_KEYS = ("connectors", "edges", *_IDLE_TOP_KEYS)
TOP_RUNTIME_KEYS = ("connectors", "edges", "enabled", "defaults")
STAGE_KEYS = ("input_connectors", "output_connectors", *_IDLE_STAGE_KEYS)
RUNTIME_KEYS = ("requires_multimodal_data",)

# The loader acts on these itself, so a constructor need not take them.
TRANSLATED_ENGINE_ARGS = _names("model_arch model_stage max_num_seqs")

ENGINE_ARGS = _names("""
    async_chunk async_scheduling block_size compilation_config cpu_offload_gb
    custom_process_next_stage_input_func data_parallel_size disable_custom_all_reduce
    disable_hybrid_kv_cache_manager disable_log_stats distributed_executor_backend
    enable_chunked_prefill enable_expert_parallel enable_prefix_caching enforce_eager
    engine_output_type gpu_memory_utilization hf_config_name hf_overrides kv_cache_dtype
    limit_mm_per_prompt load_format max_model_len max_num_batched_tokens mm_processor_cache_gb
    omni_kv_config pipeline_parallel_size scheduler_cls skip_mm_profiling skip_tokenizer_init
    stage_connector_spec swap_space tensor_parallel_size tokenizer_mode trust_remote_code
    worker_cls worker_type
""")

KEYWORDS = (ENGINE_ARGS - {"async_chunk"}) | _names("""
    boundary_ratio diffusion_load_format enable_cache_dit_summary enable_cpu_offload
    enable_diffusion_pipeline_profiler enable_layerwise_offload flow_shift init_sleep_seconds
    log_file log_requests max_num_seqs model_class_name output_modalities vae_use_slicing
    vae_use_tiling
""")

# Their scripts pass these as None when a flag is left out. Any other value must reach a stage.
OPTIONAL_KEYWORDS = _names("""
    cache_backend cache_config dtype lora_path lora_scale parallel_config quantization
    quantization_config
""")

SAMPLING_KEYS = _names("""
    allowed_token_ids bad_words best_of detokenize frequency_penalty ignore_eos
    include_stop_str_in_output logit_bias logprobs max_tokens min_p min_tokens n output_kind
    presence_penalty prompt_logprobs repetition_penalty seed skip_special_tokens
    spaces_between_special_tokens stop stop_token_ids temperature top_k top_p
    truncate_prompt_tokens
""")

_TELLTALES = _names("model_arch worker_cls worker_type scheduler_cls engine_output_type")
_THEIR_STAGE_TYPES = (None, "llm", "diffusion")
_HOOKS = ("custom_process_input_func", "prompt_expand_func", "cfg_kv_collect_func")
_SHARED_MEMORY = "SharedMemoryConnector"
_NETWORK_CONNECTORS = (
    "MooncakeConnector",
    "MooncakeStoreConnector",
    "MooncakeTransferEngineConnector",
    "YuanrongConnector",
)


def no_effect(kind: str, names: Iterable[str]) -> tuple[str, ...]:
    """The one notice for these names, or none if there are no names."""
    listed = ", ".join(sorted(set(names)))
    return (f"vLLM-Omni {kind} with no effect here: {listed}.",) if listed else ()


class Adapter:
    """Rewrites one resolved document into our keys, and remembers what it set aside."""

    def __init__(
        self, root: Section, stages: Mapping[int, Section], names: Mapping[int, str]
    ) -> None:
        self._root = root
        self._runtime = root.section("runtime")
        self._stages = stages
        self._names = names
        self._idle: set[str] = set()
        self._notices: list[str] = []
        self.recognised = any(
            stage.has("is_comprehension") or _TELLTALES & stage.section("engine_args").data.keys()
            for stage in stages.values()
        )

    def notices(self) -> tuple[str, ...]:
        return (*no_effect("keys", self._idle), *dict.fromkeys(self._notices))

    def translate(self) -> None:
        defaults = self._runtime.section("defaults")
        defaults.allow(("window_size", "max_inflight"))
        self._set_aside(defaults, defaults.data, "runtime.defaults.")
        self._set_aside(self._runtime, ["enabled"], "runtime.")
        self._set_aside(self._root, _IDLE_TOP_KEYS)
        first = self._stages[min(self._stages)].section("engine_args")
        if first.flag("async_chunk", False) and not self._root.has("async_chunk"):
            self._root.data["async_chunk"] = True
        first.data.pop("async_chunk", None)
        for stage in self._stages.values():
            self._set_aside(stage, _IDLE_STAGE_KEYS)
            self._set_aside(stage.section("runtime"), RUNTIME_KEYS, "runtime.")
            self._choose_engine(stage)
            self._translate_batch_size(stage)

    def connectors(self, stages: Sequence[StageSpec], threshold: int) -> dict[int, ConnectorSpec]:
        """How each stage's output travels. It is written once, so its edges share one way."""
        edges = {(source, s.stage_id) for s in stages for source in s.engine_input_source}
        self._check_edges(edges)
        defined = self._definitions()
        unused = set(defined)
        chosen: dict[int, list[ConnectorSpec]] = {stage.stage_id: [] for stage in stages}
        for section, key, edge in self._choices():
            self._require_edge(section, key, edge, edges)
            name = section.data[key]
            if isinstance(name, dict):
                definition = section.section(key)
            elif isinstance(name, str) and name in defined:
                definition = defined[name]
                unused.discard(name)
            else:
                hint = suggest(str(name), defined) if defined else "Add it to runtime.connectors."
                raise section.error(key, f"no connector is named {name!r}. {hint}")
            chosen[edge[0]].append(self._connector(definition, threshold))
        for name in unused:
            _connector_class(defined[name])
            self._idle.add(f"connectors.{name} (no edge uses it)")
        default = ConnectorSpec(threshold=threshold)
        return {
            stage_id: min(specs, key=lambda s: (s.kind != "tcp", s.threshold), default=default)
            for stage_id, specs in chosen.items()
        }

    def _set_aside(self, section: Section, keys: Iterable[str], prefix: str = "") -> None:
        self._idle.update(f"{prefix}{key}" for key in keys if key in section.data)

    def _choose_engine(self, stage: Section) -> None:
        engine_args = stage.section("engine_args")
        if stage.text("stage_type") not in _THEIR_STAGE_TYPES or not engine_args.has("model_arch"):
            return
        catalog = read_catalog()
        architecture, part = engine_args.text("model_arch"), engine_args.text("model_stage")
        parts = catalog.architectures.get(architecture or "", {})
        if part is None and not parts:
            self._idle.add("engine_args.model_arch")  # A whole model says what it is itself.
            return
        if part not in parts:
            if parts:
                key, hint = "model_stage", suggest(str(part), parts)
            else:
                key, hint = "model_arch", f"It has engines for {', '.join(catalog.architectures)}."
            raise engine_args.error(
                key,
                f"omni-run has no engine for the stage {part!r} of {architecture}. {hint} "
                "For another, set stage_type to your own file.py:Name.",
            )
        stage.data["stage_type"] = parts[part or ""]
        for key in _HOOKS:
            if stage.text(key) in catalog.absorbed_hooks:
                del stage.data[key]

    def _translate_batch_size(self, stage: Section) -> None:
        theirs = stage.section("engine_args").whole("max_num_seqs", None, least=1)
        runtime = stage.section("runtime")
        ours = runtime.whole("max_batch_size", theirs, least=1)
        stage.data["runtime"] = {**runtime.data, "max_batch_size": ours}
        if theirs not in (None, ours):
            self._idle.add("engine_args.max_num_seqs (runtime.max_batch_size wins)")

    def _definitions(self) -> dict[str, Section]:
        defined: dict[str, Section] = {}
        for holder in (self._root, self._runtime):
            if not isinstance(holder.data.get("connectors"), list):
                groups = [holder.section("connectors")]
            else:
                entries = holder.sections("connectors")
                defined |= {str(each.text("name")): each for each in entries if each.has("name")}
                groups = [each for each in entries if not each.has("name")]
            defined |= {str(name): group.section(name) for group in groups for name in group.data}
        return defined

    def _check_edges(self, edges: set[tuple[int, int]]) -> None:
        for entry in (*self._root.sections("edges"), *self._runtime.sections("edges")):
            entry.allow(("from", "to", "window_size"))
            if not (entry.has("from") and entry.has("to")):
                raise entry.error(None, "an edge needs both `from` and `to`.")
            source, reader = (self._stage(entry, key, entry.data[key]) for key in ("from", "to"))
            self._require_edge(entry, None, (source, reader), edges)
            self._set_aside(entry, ["window_size"], "edges.")

    def _choices(self) -> Iterable[tuple[Section, str, tuple[int, int]]]:
        """Each key that picks a connector, and the edge that it is for."""
        sides = {"input_connectors": "from_stage_", "output_connectors": "to_stage_"}
        for stage_id, stage in self._stages.items():
            for side, prefix in sides.items():
                section = stage.section(side)
                for key in filter(section.has, section.data):
                    if not str(key).startswith(prefix):
                        message = (
                            f"unknown key {key!r}. Write {prefix}N, with the other stage's id."
                        )
                        raise section.error(key, message)
                    other = self._stage(section, key, key.removeprefix(prefix))
                    inward = side == "input_connectors"
                    yield section, key, (other, stage_id) if inward else (stage_id, other)

    def _stage(self, section: Section, key: str, reference: object) -> int:
        stage_id = find_stage(reference, self._names)
        if stage_id is None:
            raise section.error(key, no_such_stage(reference, self._names))
        return stage_id

    def _require_edge(
        self, section: Section, key: str | None, edge: tuple[int, int], edges: set[tuple[int, int]]
    ) -> None:
        if edge not in edges:
            source, reader = (f"stage {each} ({self._names[each]})" for each in edge)
            raise section.error(
                key,
                f"{reader} does not read from {source}. "
                "Add that source to its engine_input_source, or remove this entry.",
            )

    def _connector(self, definition: Section, threshold: int) -> ConnectorSpec:
        name = _connector_class(definition)
        extra = definition.section("extra")
        if name in _NETWORK_CONNECTORS:
            self._notices.append(
                f"{name} is replaced by omni-run's own tcp connector; its `extra` has no effect."
            )
            return ConnectorSpec(kind="tcp", threshold=threshold)
        self._set_aside(extra, extra.data.keys() - {"shm_threshold_bytes"}, "connectors.extra.")
        return ConnectorSpec(threshold=extra.size("shm_threshold_bytes", threshold, least=0))


def _connector_class(definition: Section) -> str:
    definition.allow(("name", "extra"))
    known = (_SHARED_MEMORY, *_NETWORK_CONNECTORS)
    name = definition.text("name")
    if name is None:
        raise definition.error(None, f"a connector needs a `name`, such as {_SHARED_MEMORY}.")
    if name not in known:
        message = f"{name!r} is not built in, and your own connectors are not supported yet."
        raise definition.error("name", f"{message} {suggest(name, known)}")
    return name
