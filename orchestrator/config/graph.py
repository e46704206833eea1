"""A pipeline as frozen data: what the loader produces and everything else reads."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

OUTPUT_TYPES = ("text", "audio", "image", "video", "tensor", "data")
HOOKS = ("when", "custom_process_input_func", "prompt_expand_func", "cfg_kv_collect_func")


class CodeRef(msgspec.Struct, frozen=True, kw_only=True):
    """Where a stage or hook is defined. One of `file` and `module` is set."""

    text: str  # As the user wrote it.
    name: str
    file: str | None = None
    module: str | None = None
    extra: str | None = None  # The extra that a built-in stage needs.


class ConnectorSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How a stage's outputs of `threshold` bytes or more travel."""

    kind: Literal["shm", "tcp", "own"] = "shm"
    threshold: int = 65536
    code: CodeRef | None = None  # The user's own class, and the arguments of its constructor.
    args: dict[str, Any] = {}


class StageRuntime(msgspec.Struct, frozen=True, kw_only=True):
    process: bool = True
    num_replicas: int = 1
    group_size: int = 1
    devices: str | None = None
    threads: int | None = None
    env: dict[str, str] = {}
    max_batch_size: int | None = None
    batch_wait_ms: float = 0.0
    timeout_s: float | None = None
    max_retries: int = 1
    max_restarts: int = 5
    max_sessions: int | None = None
    memory: int | None = None
    device_memory: int | None = None
    python: str | None = None


class StageSpec(msgspec.Struct, frozen=True, kw_only=True):
    stage_id: int
    name: str
    stage_type: CodeRef
    engine_args: dict[str, Any] = {}
    default_sampling_params: dict[str, Any] = {}
    engine_input_source: tuple[int, ...] = ()  # Stage ids. Empty means the prompt.
    final_output: bool = False
    final_output_type: str | None = None
    async_chunk: bool | None = False  # None means "if the stage can take chunks".
    for_each: bool = False
    when: CodeRef | None = None
    custom_process_input_func: CodeRef | None = None
    prompt_expand_func: CodeRef | None = None
    cfg_kv_collect_func: CodeRef | None = None
    connector: ConnectorSpec = ConnectorSpec()
    runtime: StageRuntime = StageRuntime()
    no_engine: str | None = None  # Why only vLLM-Omni can run it, such as "of SomeModel".
    path: str = ""  # Its place in the document, such as "stage_args.1": a key of `origins`.

    @property
    def label(self) -> str:
        return f"stage {self.stage_id} ({self.name})"


class Pipeline(msgspec.Struct, frozen=True, kw_only=True):
    """A checked graph. `stages` are in the order of their ids, which need not be the flow's."""

    name: str
    stages: tuple[StageSpec, ...]
    folder: str | None = None  # Where the file lies; searched first for code.
    keywords: dict[str, Any] = {}  # For the constructors that take them.
    shm_threshold_bytes: int = 65536
    shm_limit: int | None = None
    merge_limit: int = 2 * 2**30
    max_queued: int | None = None
    max_gpus: int | None = None
    companion_timeout_s: float = 120.0
    notices: tuple[str, ...] = ()  # What was accepted and has no effect.
    document: dict[str, Any] = {}  # The file after overrides, its interpolations unresolved.
    origins: dict[str, str] = {}  # From a key's path to "file:line" or "--set ...", for messages.
    from_vllm_omni: bool = False  # The file was written for vLLM-Omni's engine.

    def where(self, path: str = "") -> str:
        return origin(self.origins, path) or self.name


def origin(origins: dict[str, str], path: str) -> str:
    """Where the key at `path` was written, or else the nearest key above it."""
    while path and path not in origins:
        path = path.rpartition(".")[0]
    return origins.get(path, "")


class StageTraits(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker learns by importing its stage, before any model loads."""

    arguments: tuple[str, ...] = ()  # The constructor's keywords.
    required: tuple[str, ...] = ()
    any_argument: bool = False  # It has **kwargs.
    takes_whole: bool = True
    takes_chunks: bool = False
    stepped: bool = False
    batches: bool = False
    fetches: bool = False
    sleeps: bool = False
    listens: bool = False
    output_type: str | None = None
    params_type: str | None = None  # The class's name.
    param_names: tuple[str, ...] = ()
