"""From a `Run` message to the `Request` that a stage sees, by way of the pipeline's hooks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from types import SimpleNamespace
from typing import Any

from orchestrator.connectors.reader import Leases, read, unpack
from orchestrator.errors import InvalidRequest, suggest
from orchestrator.wire.completion import completions
from orchestrator.wire.messages import (
    EXPAND,
    ITEM,
    MEMBER,
    SPLIT,
    STREAM,
    Load,
    Payload,
    Progress,
    Run,
)
from orchestrator.wire.values import Output
from orchestrator.worker.request import Companion, Request

Hooks = dict[str, Callable[..., Any]]


class Intake:
    def __init__(
        self, load: Load, hooks: Hooks, params_type: Any, on_progress: Callable[[Progress], None]
    ) -> None:
        self.default_params = load.default_params
        self.params_type = params_type
        self.on_progress = on_progress
        self._sources = load.sources
        self._when = hooks.get("when")
        self._reshape = hooks.get("custom_process_input_func")
        self._expand = hooks.get("prompt_expand_func")
        self._collect = hooks.get("cfg_kv_collect_func")
        self._vllm_form = self._reshape is not None and _in_vllm_form(self._reshape)

    def prepare(self, request: WorkerRequest) -> bool:
        """Fill in the request's input. False if `when` skips it."""
        run = request._run
        mode = run.mode
        if mode == STREAM:
            request.streaming = True
            sources = []
        elif not run.inputs:
            prompt = request.prompt = request._read_prompt()
            request.input = prompt.get("prompt", prompt)
            sources = [Output(request.input)] if self._vllm_form else []
        elif (
            len(run.inputs) == 1 and type(only := run.inputs[0]) is Payload and not self._vllm_form
        ):
            request.input, sources = unpack(only, request._leases), []
            if type(source := request.input) is Output:
                request.input = source.value
                request._note(source)
        else:
            sources = [
                Output(None) if each is None else read(each, request._leases) for each in run.inputs
            ]
            request.input = sources[0].value if len(sources) == 1 else [s.value for s in sources]
            for source in sources:
                request._note(source)
        when = self._when
        if when and mode not in (ITEM, MEMBER, STREAM) and not when(request.input, request.prompt):
            return False
        if self._reshape is not None and mode not in (ITEM, EXPAND, STREAM):
            request.input = self._reshaped(request, request.input, sources)
        if self._collect is not None and mode != SPLIT:
            request._note(Output(None, params=_collected(self._collect(request))))
        if self.params_type is not None:
            _ = request.params  # Bad ones fail the request here, and not inside a batch.
        return True

    def chunk(self, request: WorkerRequest, decoded: Any) -> Any:
        """The value of one chunk of a streamed input."""
        source = decoded if type(decoded) is Output else Output(decoded)
        request._note(source)
        if self._reshape is None:
            return source.value
        return self._reshaped(request, source.value, [source])

    def items(self, request: WorkerRequest) -> list[Any]:
        if not isinstance(request.input, list | tuple):
            blame = TypeError if request._run.inputs else InvalidRequest
            raise blame(f"for_each needs a list as input, not a {type(request.input).__name__}")
        return list(request.input)

    def companions(self, request: WorkerRequest) -> list[Companion]:
        assert self._expand is not None
        made = self._expand(request.prompt, request.params)
        found = [made] if isinstance(made, Companion) else list(made or ())
        if not all(isinstance(each, Companion) for each in found):
            raise TypeError("prompt_expand_func must return a list of Companion(prompt, role)")
        for name in (name for each in found for name in (each.role, each.request_id_suffix)):
            if type(name) is not str or not name.isprintable():
                raise TypeError(f"a companion's role and id suffix must be plain text: {name!r}")
        for names in ({c.role for c in found}, {c.request_id_suffix for c in found}):
            if len(names) < len(found):
                raise ValueError("each companion needs a role and an id suffix of its own")
        return found

    def _reshaped(self, request: WorkerRequest, value: Any, sources: list[Output]) -> Any:
        assert self._reshape is not None
        if not self._vllm_form:
            return self._reshape(value, request.prompt)
        stages = [
            SimpleNamespace(stage_id=index, engine_outputs=None)
            for index in range(max(self._sources, default=-1) + 1)
        ]
        for stage_id, source in zip(self._sources, sources, strict=False):
            stages[stage_id].engine_outputs = [_engine_output(request.id, source)]
        made = self._reshape(stages, list(self._sources), request.prompt, False)
        if not isinstance(made, list) or len(made) != 1:
            raise TypeError("an input hook in vLLM-Omni's form must return a list of one input")
        return made[0]


class WorkerRequest(Request):
    """Decodes its prompt, meta, parameters and companions only if the stage asks for them."""

    input: Any = None

    def __init__(self, run: Run, leases: Leases, intake: Intake) -> None:
        self.id = run.request_id
        self._run = run
        self._leases = leases
        self._intake = intake

    def _read_prompt(self) -> dict[str, Any]:
        prompt = unpack(self._run.prompt, self._leases)
        return prompt if isinstance(prompt, dict) else {"prompt": prompt}

    prompt: Any = cached_property(_read_prompt)

    @cached_property
    def meta(self) -> dict[str, Any]:  # type: ignore[override]
        return self._read_notes(self._run.meta)

    @cached_property
    def companions(self) -> dict[str, Any]:  # type: ignore[override]
        companions = self._run.companions or {}
        return {role: read(value, self._leases).value for role, value in companions.items()}

    @cached_property
    def _overrides(self) -> dict[str, Any]:
        return self._read_notes(self._run.overrides)

    def _read_notes(self, notes: Payload | None) -> dict[str, Any]:
        return {} if notes is None else unpack(notes, self._leases)

    @cached_property
    def params(self) -> Any:
        run, params = self._run, unpack(self._intake.default_params)
        if run.params is not None:
            params.update(unpack(run.params))
        params.update(self._overrides)
        if run.mode == ITEM and isinstance(seed := params.get("seed"), Integral):
            params["seed"] = int(seed) + run.item
        return make_params(self._intake.params_type, params)

    def progress(self, done: int, total: int) -> None:
        if max(abs(done), abs(total)) >= 2**63:
            raise ValueError(f"progress takes two counts, not {done!r} and {total!r}")
        self._intake.on_progress(Progress(self._run.attempt_id, int(done), int(total)))

    def _note(self, source: Output) -> None:
        if source.meta:
            self.meta.update(source.meta)
        if source.params:
            self._overrides.update(source.params)
            vars(self).pop("params", None)


def make_params(params_type: Any, params: dict[str, Any]) -> Any:
    if params_type is None:
        return params
    for name in params:
        if name not in (names := params_type.__dataclass_fields__):
            raise InvalidRequest(f"there is no sampling parameter {name!r}. {suggest(name, names)}")
    try:
        return params_type(**params)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(str(error)) from None


def _collected(params: Any) -> dict[str, Any]:
    if not isinstance(params, dict | None):
        raise TypeError(f"cfg_kv_collect_func must return a dict, not a {type(params).__name__}")
    return params or {}


def _in_vllm_form(hook: Callable[..., Any]) -> bool:
    names = list(inspect.signature(hook).parameters.values())
    required = [each for each in names if each.default is each.empty]
    return len(names) >= 4 and (len(required) > 2 or names[0].name == "stage_list")


def _engine_output(request_id: str, source: Output) -> SimpleNamespace:
    return SimpleNamespace(
        request_id=request_id,
        value=source.value,
        meta=source.meta,
        outputs=completions(source.value, source.meta),
        prompt_token_ids=source.meta.get("prompt_token_ids", []),
        finished=True,
    )
