"""A JSON Schema of the pipeline file, for editors. The loader's own checks do not use it.

Keys, types and defaults come from the structs in `graph`. Only what a type cannot say is written
here: a key's meaning, and how it is spelled in a file where that differs from how it is kept.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import inspect

from orchestrator.config import connectors, limits, schema, vllm_omni
from orchestrator.config.catalog import stage_types
from orchestrator.config.graph import OUTPUT_TYPES, Pipeline, StageRuntime, StageSpec
from orchestrator.config.resources.devices import DEVICE

_Schema = dict[str, Any]

_MEANINGS = {
    "stage_args": "The stages.",
    "stage_id": "A number, unique in the file. Default: the stage's position.",
    "name": "For messages, sources and --set. Default: engine_args.model_stage, or the type.",
    "stage_type": "A built-in, file.py:Name or package.module:Name. Default: llm.",
    "engine_args": "The arguments of the stage's constructor.",
    "default_sampling_params": "The parameters of a request that does not set them.",
    "engine_input_source": "Ids or names of the stages to read; [] is the prompt. "
    "Default: the stage before.",
    "final_output": "Give the output to the caller. Default: the stages that nothing reads.",
    "final_output_type": "Default: the stage's own, or else the value decides.",
    "async_chunk": "Take the source's chunks as they come. At the top: in every stage that can.",
    "for_each": "Run once for each item of the input list, and gather the results in order.",
    "when": "A hook (value, prompt). False skips the stage.",
    "custom_process_input_func": "A hook (value, prompt) that reshapes the input.",
    "prompt_expand_func": "A hook (prompt, params) that returns companions. First stage only.",
    "cfg_kv_collect_func": "A hook (request) that turns its companions into parameters.",
    "input_connectors": "The connector of each edge into this stage, as from_stage_N: NAME.",
    "output_connectors": "The connector of each edge out of this stage, as to_stage_N: NAME.",
    "runtime": "How the work is run.",
    "process": "False runs the stage inside the orchestrator's process.",
    "num_replicas": "Independent copies; work goes to the least loaded.",
    "group_size": "Processes in one replica, joined by torch.distributed.",
    "devices": 'Indices into the visible GPUs, such as "0,1"; UUIDs; auto; or cpu. Default: all.',
    "threads": "Compute threads for each process. Default: a fair share.",
    "env": "Extra environment variables.",
    "max_batch_size": "The most requests at once. Default: the stage's own, or 1.",
    "batch_wait_ms": "How long a batch waits to fill.",
    "timeout_s": "The longest time inside the stage's code with no result or chunk.",
    "max_retries": "Reruns of a request that was alone in a worker when it died.",
    "max_restarts": "Failed starts or unexplained deaths in a row before a replica is given up.",
    "max_sessions": "Open sessions on one replica.",
    "memory": "The memory that the stage reserves, such as 2GiB.",
    "device_memory": "The GPU memory that the stage reserves, such as 8GiB.",
    "python": "Another interpreter, as a path or a name on PATH.",
    "shm_threshold_bytes": "Outputs of this size or more cross in shared memory.",
    "shm_limit": "The most shared memory to use, such as 4GiB.",
    "merge_limit": "The most bytes of chunks to hold for merging one output.",
    "max_queued": "Requests that a server or AsyncOmni lets wait before it answers overloaded.",
    "max_gpus": "The most GPUs to use on a host.",
    "companion_timeout_s": "How long a request waits for its companions.",
    "connectors": "Ways for outputs to travel, by a name that edges refer to.",
    "edges": "Checked against each engine_input_source.",
}
_IDLE = {"description": "vLLM-Omni's key. It has no effect here.", "doNotSuggest": True}
_SIZES = ("memory", "device_memory", "shm_threshold_bytes", "shm_limit", "merge_limit")
_MAY_BE_ZERO = (
    *("stage_id", "batch_wait_ms", "max_retries", "max_restarts"),
    *("shm_threshold_bytes", "max_queued", "max_gpus"),
)
_UNRESOLVED = r"\$\{|^\?\?\?$"
_CODE = r"^\S.*[:.][^:/\s]+$"


def json_schema() -> _Schema:
    """Draft 7, which is the one that editors know best."""
    links = {"connectors": _connectors(), "edges": _either("array", items=_edge())}
    sides = {
        side: _mapping({}, patternProperties={f"^{prefix}": _connector(or_name=True)})
        for side, prefix in connectors.SIDES.items()
    }
    runtime = _keys(_fields(StageRuntime, schema.RUNTIME_KEYS), vllm_omni.RUNTIME_KEYS)
    stage = _fields(StageSpec, schema.STAGE_KEYS) | sides | {"runtime": runtime}
    stages = _either("array", items=_keys(stage, vllm_omni.STAGE_KEYS), minItems=1)
    shared = _fields(Pipeline, schema.TOP_RUNTIME_KEYS) | links
    top = {
        "stage_args": stages | {"maxItems": limits.STAGES, "type": ["array", "string"]},
        "async_chunk": stage["async_chunk"],
        "runtime": _keys(shared, vllm_omni.TOP_RUNTIME_KEYS),
        **links,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "omni-run pipeline",
        "type": "object",
        "required": ["stage_args"],
        "properties": _keys(top, vllm_omni.TOP_KEYS)["properties"],
        "additionalProperties": False,
    }


def _fields(struct: type[msgspec.Struct], keys: Collection[str]) -> dict[str, _Schema]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    found = {}
    for field in (field for field in info.fields if field.name in keys):
        found[field.name] = _spelled(field.name) or _typed(field.name, field.type)
        if type(field.default) in (int, float) or field.default is True:
            found[field.name]["default"] = field.default
    return found


def _typed(key: str, kind: inspect.Type) -> _Schema:
    if isinstance(kind, inspect.UnionType):  # With None, which every key takes.
        kind = next(each for each in kind.types if not isinstance(each, inspect.NoneType))
    least: _Schema = {"minimum" if key in _MAY_BE_ZERO else "exclusiveMinimum": 0}
    if key in _SIZES:
        least |= {"patternErrorMessage": "Expected a size, such as 65536, 64MB or 2GiB."}
        return _either("integer", r"^[0-9]+(\.[0-9]+)? *([kKmMgGtT][iI]?[bB]|[bB])?$", **least)
    forms = {
        inspect.BoolType: _either("boolean", "^(true|false|yes|no)$"),
        inspect.IntType: _either("integer", "^[0-9]+$", **least),
        inspect.FloatType: _either("number", "^[0-9.]+([eE][-+]?[0-9]+)?$", **least),
        inspect.StrType: _either("string", r"\S"),
        inspect.DictType: _either("object"),
        inspect.StructType: _either("string", _CODE),
    }
    return forms[type(kind)]


def _spelled(key: str) -> _Schema | None:
    theirs = f"^({'|'.join(vllm_omni.OUTPUT_TYPES)})$"  # Accepted, and not offered.
    one = {"type": ["integer", "string"], "minimum": 0}
    devices = rf"^ *({DEVICE})( *, *({DEVICE}))* *$"
    listed = _either("integer", devices, minimum=0, items=one, minItems=1)
    listed["patternErrorMessage"] = 'Expected auto, cpu, or indices such as "0,1".'
    forms = {
        "stage_type": _choice(stage_types(), _either("string", r"^\S.*:[^:/\s]+$")),
        "final_output_type": _choice(OUTPUT_TYPES, _either("null", theirs)),
        "engine_input_source": {"type": ["array", "integer", "string", "null"], "items": one},
        "devices": _choice(("all", "auto", "cpu"), listed | {"type": ["array", *listed["type"]]}),
        "env": _either(
            "object", additionalProperties={"type": ["string", "number", "boolean", "null"]}
        ),
    }
    return forms.get(key)


def _connector(*, or_name: bool) -> _Schema:
    name = _choice(connectors.BUILT_IN, _either("string", _CODE))
    definition = _mapping({"name": name, "extra": _either("object")}, required=["name"])
    return definition | {"pattern": r"\S"} if or_name else definition


def _connectors() -> _Schema:
    named = _either("object", additionalProperties=_connector(or_name=False))
    entry = {"anyOf": [_connector(or_name=False), named]}
    return named | {"type": ["array", *named["type"]], "items": entry}


def _edge() -> _Schema:
    ends = {end: {"type": ["integer", "string"]} for end in ("from", "to")}
    return _mapping(ends | dict.fromkeys(vllm_omni.EDGE_KEYS, _IDLE), required=[*ends])


def _keys(ours: Mapping[str, _Schema], theirs: Collection[str]) -> _Schema:
    described = {key: {"description": _MEANINGS[key], **form} for key, form in ours.items()}
    return _mapping(described | {key: _IDLE for key in theirs if key not in ours})


def _mapping(properties: Mapping[str, Any], **more: Any) -> _Schema:
    return _either("object", properties=properties, additionalProperties=False, **more)


def _choice(names: Collection[str], otherwise: _Schema) -> _Schema:
    return {"anyOf": [{"enum": list(names)}, otherwise]}


def _either(kind: str, text: str | None = None, **more: Any) -> _Schema:
    """A value of this kind, text that spells one, an interpolation, or null for the default."""
    kinds = list(dict.fromkeys((kind, "string", "null")))
    pattern = f"{_UNRESOLVED}|{text}" if text else _UNRESOLVED
    # An editor would otherwise show the pattern itself.
    wrong = (
        "Not in the form that this key takes."
        if kind in ("string", "null")
        else f"Expected: {kind}."
    )
    return {"type": kinds, "pattern": pattern, "patternErrorMessage": wrong, **more}
