"""Applies a stage's hooks, such as `when`, and its `input_template` to a decoded request."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from orchestrator.errors import ConfigError
from orchestrator.wire.chat import is_chat
from orchestrator.wire.completion import completions
from orchestrator.wire.messages import EXPAND, ITEM, MEMBER, SPLIT, STREAM, Load
from orchestrator.wire.values import Drop, Output
from orchestrator.worker.request import Companion
from orchestrator.worker.runners.task import WorkerRequest

Hooks = dict[str, Callable[..., Any]]  # By their key in the pipeline file.
_ARGUMENTS = {"prompt_expand_func": ("prompt", "params"), "cfg_kv_collect_func": ("request",)}
_VLLM_ARGUMENTS = ("stage_list", "engine_input_source", "prompt", "requires_multimodal_data")


class InputHooks:
    def __init__(self, hooks: Hooks, load: Load) -> None:
        self._source_ids = load.sources
        self._starts_loop = load.starts_loop
        self._when = hooks.get("when")
        self._transform = hooks.get("custom_process_input_func")
        self._expand = hooks.get("prompt_expand_func")
        self._collect = hooks.get("cfg_kv_collect_func")
        self._vllm_form = self._transform is not None and _has_vllm_signature(self._transform)
        self._template = None
        if load.input_template is not None:
            from orchestrator.worker.runners.template import InputTemplate

            self._template = InputTemplate(load.input_template, reads_prompt=not load.sources)

    def apply(self, request: WorkerRequest, sources: list[Any]) -> bool:
        """Run the hooks that come before the stage. False if `when` skips the request."""
        mode, when = request._run.mode, self._when
        is_whole = mode not in (ITEM, MEMBER, STREAM)
        if when and is_whole and not is_true("when", when(request.input, request.prompt)):
            return False
        if mode not in (ITEM, EXPAND, STREAM):
            request.input = self.transform(request, request.input, sources)
        if self._template is not None and mode not in (SPLIT, EXPAND):
            is_companion = mode == MEMBER and request._run.item > 0  # It has none of the columns.
            # A chat that a loop sends back already holds the first round's text.
            continues_chat = self._starts_loop and request.round and is_chat(request.input)
            if not is_companion and not continues_chat:
                self._template.apply(request)
        if self._collect is not None and mode != SPLIT:
            if not isinstance(params := self._collect(request), dict | None):
                kind = type(params).__name__
                raise TypeError(f"cfg_kv_collect_func must return a dict, not a {kind}")
            request._absorb(Output(None, params=params or {}))
        if request._context.params_type is not None:
            _ = request.params  # Bad ones fail the request here, and not inside a batch.
        return True

    def transform(self, request: WorkerRequest, value: Any, sources: list[Any]) -> Any:
        """An input or a chunk after `custom_process_input_func`. It was made from `sources`."""
        if self._transform is None:
            return value
        if not self._vllm_form:
            return self._transform(value, request.prompt)
        stages = [
            SimpleNamespace(stage_id=index, engine_outputs=None)
            for index in range(max(self._source_ids, default=-1) + 1)
        ]
        for stage_id, source in zip(self._source_ids, sources, strict=False):
            output = source if isinstance(source, Output) else Output(source)
            stages[stage_id].engine_outputs = [_as_vllm_output(request.id, output)]
        inputs = self._transform(stages, list(self._source_ids), request.prompt, False)
        if not isinstance(inputs, list) or len(inputs) != 1:
            raise TypeError("an input hook in vLLM-Omni's form must return a list of one input")
        return inputs[0]

    def companions(self, request: WorkerRequest) -> list[Companion]:
        assert self._expand is not None
        result = self._expand(request.prompt, request.params)
        found = [result] if isinstance(result, Companion) else list(result or ())
        if not all(isinstance(each, Companion) for each in found):
            raise TypeError("prompt_expand_func must return a list of Companion(prompt, role)")
        for name in (name for each in found for name in (each.role, each.request_id_suffix)):
            if type(name) is not str or not name.isprintable():
                raise TypeError(f"a companion's role and id suffix must be plain text: {name!r}")
        for names in ({c.role for c in found}, {c.request_id_suffix for c in found}):
            if len(names) < len(found):
                raise ValueError("each companion needs a role and an id suffix of its own")
        return found


def is_true(hook: str, verdict: Any) -> bool:
    """What `when` or `until` has answered. A `Drop` or a coroutine would always count as true."""
    if type(verdict) is bool:
        return verdict
    if type(verdict) is Drop:
        raise TypeError(f"`{hook}` must return true or false. Return the Drop from a stage.")
    if inspect.iscoroutine(verdict):
        verdict.close()
        raise TypeError(f"`{hook}` can't be async. Await that in a stage, and test its result.")
    return bool(verdict)


def check_signature(name: str, hook: Callable[..., Any]) -> None:
    """Refuse a hook that can't take the arguments that it will be called with."""
    arguments: tuple[str, ...] = _ARGUMENTS.get(name, ("value", "prompt"))
    try:
        signature = inspect.signature(hook, follow_wrapped=False)  # A decorator may add some.
    except ValueError:  # A function written in C may not tell.
        return
    if name == "custom_process_input_func" and _has_vllm_signature(hook):
        arguments = _VLLM_ARGUMENTS
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ConfigError(
            f"its {name} hook is called with ({', '.join(arguments)}), but takes "
            f"({', '.join(signature.parameters)}). Give it those parameters."
        ) from None


def _has_vllm_signature(hook: Callable[..., Any]) -> bool:
    """vLLM-Omni's hooks take (stage_list, engine_input_source, prompt, requires_multimodal)."""
    parameters = list(inspect.signature(hook).parameters.values())
    required = [each for each in parameters if each.default is each.empty]
    return len(parameters) >= 4 and (len(required) > 2 or parameters[0].name == "stage_list")


def _as_vllm_output(request_id: str, source: Output) -> SimpleNamespace:
    return SimpleNamespace(
        request_id=request_id,
        value=source.value,
        meta=source.meta,
        outputs=completions(source.value, source.meta),
        prompt_token_ids=source.meta.get("prompt_token_ids", []),
        finished=True,
    )
