"""Sampling parameters. Only the fields that the caller set override the pipeline file's."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.errors import InvalidRequest, suggest

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True)
class LoRARequest:
    """Names a LoRA adapter and where its weights are."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    trigger_words: str = ""
    """Put into the prompt of each request that uses the adapter."""
    trigger_position: Literal["before", "after"] = "before"

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        for name in ("lora_name", "lora_path"):
            if not isinstance(value := vars(self)[name], str) or not value:
                raise InvalidRequest(f"{name} must be text that is not empty, not {value!r}")
        if type(self.lora_int_id) is not int:
            raise InvalidRequest(f"lora_int_id must be a whole number, not {self.lora_int_id!r}")
        if not isinstance(self.trigger_words, str):
            raise InvalidRequest(f"trigger_words must be text, not {self.trigger_words!r}")
        if self.trigger_position not in ("before", "after"):
            wrong = self.trigger_position
            raise InvalidRequest(f"trigger_position must be 'before' or 'after', not {wrong!r}")


def _in_our_names(cls: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Translate vLLM-Omni's names for parameters, and refuse any that is then not a field."""
    names = cls.__dataclass_fields__.keys()
    if not given.keys() <= names:
        from orchestrator.config.vllm_omni import our_params  # Workers need not pay for the import.

        given = our_params(given, names)
    for name in (name for name in given if name not in names):
        raise InvalidRequest(f"{cls.__name__} has no {name!r}. {suggest(name, names)}")
    return given


class _AcceptsVllmOmniNames(type):
    """Lets a constructor take vLLM-Omni's names for parameters, without making fields of them."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        return super().__call__(*args, **_in_our_names(cls, given))


@dataclass(kw_only=True)
class Params(metaclass=_AcceptsVllmOmniNames):
    """Remembers which fields were set, by the constructor or afterwards."""

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_given"] = frozenset(given)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        state = vars(self)
        if name not in self.__dataclass_fields__:
            extra = {"extra_args": state["extra_args"]} if state.get("extra_args") else {}
            for each in _in_our_names(type(self), {name: value, **extra}).items():
                setattr(self, *each)
            return
        if name in state:  # Not the constructor's assignment, but a later one.
            state["_given"] = {*state.get("_given", state), name}
        state[name] = value

    def to_dict(self) -> dict[str, Any]:
        """The fields that were set, counting a default dict that was filled in place."""
        state = vars(self)
        given = state.get("_given", state)
        return {
            name: state[name]
            for name in self.__dataclass_fields__
            if name in given or (isinstance(state[name], dict) and state[name])
        }

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _check_number(
        self, name: str, kind: type, low: float = -math.inf, high: float = math.inf
    ) -> None:
        value = vars(self)[name]
        if value is None and self.__dataclass_fields__[name].default is None:
            return
        number: Any = value if isinstance(value, kind) and not isinstance(value, bool) else math.nan
        if not low <= number <= high or abs(number) == math.inf:
            what = "a whole number" if kind is Integral else "a number"
            if high < math.inf:
                what += f" from {low} to {high}"
            elif low > -math.inf:
                what += f" of at least {low}"
            raise InvalidRequest(f"{name} must be {what}, not {value!r}")

    def _check_adapter(self) -> None:
        self._check_type(
            "lora_request", "a LoRARequest, or an adapter's name or id", LoRARequest, str, int
        )
        self._check_number("lora_scale", Real)

    def _check_type(self, name: str, what: str, *kinds: type, items: type = object) -> None:
        value = vars(self)[name]
        if value is None and self.__dataclass_fields__[name].default is None:
            return
        listed = value if isinstance(value, list | tuple) else ()
        if not isinstance(value, kinds) or not all(isinstance(item, items) for item in listed):
            raise InvalidRequest(f"{name} must be {what}, not {value!r}")


@dataclass(kw_only=True)
class SamplingParams(Params):
    """How a language model picks its tokens."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    guidance_scale: float | None = None
    output_hidden_states: bool = False
    lora_request: LoRARequest | str | int | None = None
    lora_scale: float | None = None
    response_format: dict[str, Any] | None = None
    """This and the next three have the forms of OpenAI's chat completions."""
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_adapter()
        self._check_number("temperature", Real, 0)
        self._check_number("top_p", Real, 0, 1)
        self._check_number("top_k", Integral, -1)
        self._check_number("min_p", Real, 0, 1)
        self._check_number("max_tokens", Integral, 1)
        self._check_number("min_tokens", Integral, 0)
        self._check_number("repetition_penalty", Real, 1e-6)
        self._check_number("frequency_penalty", Real, -2, 2)
        self._check_number("presence_penalty", Real, -2, 2)
        self._check_number("seed", Integral, -(2**63), 2**64 - 1)
        self._check_number("n", Integral, 1)
        self._check_number("logprobs", Integral, 0)
        self._check_number("prompt_logprobs", Integral, 0)
        self._check_number("guidance_scale", Real)
        self._check_type("stop", "text or a list of texts", str, list, tuple, items=str)
        self._check_type("stop_token_ids", "a list of token ids", list, tuple, items=Integral)
        self._check_type("logit_bias", "a dict from token id to number", dict)
        self._check_type("chat_template_kwargs", "a dict", dict)
        self._check_type("tools", "a list of tools", list, tuple)
        for name in ("ignore_eos", "detokenize", "output_hidden_states", "parallel_tool_calls"):
            self._check_type(name, "true or false", bool)
        _check_response_format(self.response_format)
        _check_tools(self.tools or ())
        _check_tool_choice(self.tool_choice)


def _check_response_format(value: Any) -> None:
    match value:
        case None | {"type": "text" | "json_object"} if len(value or ()) <= 1:
            return
        case {"type": "json_schema", "json_schema": {"schema": dict()}}:
            return
    raise InvalidRequest(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}, '
        f"not {value!r:.200}"
    )


def _check_tools(tools: Iterable[Any]) -> None:
    names = set()
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name), **rest}} if name:
                if not isinstance(rest.get("parameters"), dict | None):
                    raise InvalidRequest(
                        f"tools[{index}].function.parameters must be a JSON schema"
                    )
                if name in names:
                    raise InvalidRequest(f"tools has two functions named {name!r}")
                names.add(name)
            case _:
                raise InvalidRequest(
                    f'tools[{index}] must be {{"type": "function", "function": {{"name": ..., '
                    f'"description": ..., "parameters": {{...}}}}}}, not {tool!r:.200}'
                )


def _check_tool_choice(value: Any) -> None:
    match value:
        case None | "auto" | "none" | "required":
            return
        case {"type": "function", "function": {"name": str()}}:
            return
    raise InvalidRequest(
        'tool_choice must be "auto", "none", "required" or '
        f'{{"type": "function", "function": {{"name": ...}}}}, not {value!r:.200}'
    )


@dataclass(kw_only=True)
class OmniDiffusionSamplingParams(Params):
    """What a diffusion model makes, and how. None leaves the choice to the model."""

    height: int | None = None
    width: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    seed: int | None = None
    num_outputs_per_prompt: int = 1
    num_frames: int | None = None
    fps: float | None = None
    extra_args: dict[str, Any] = field(default_factory=dict)
    lora_request: LoRARequest | str | int | None = None
    lora_scale: float | None = None

    def __post_init__(self) -> None:
        self._check_adapter()
        counts = ("height", "width", "num_inference_steps", "num_outputs_per_prompt", "num_frames")
        for name in counts:
            self._check_number(name, Integral, 1)
        self._check_number("guidance_scale", Real)
        self._check_number("true_cfg_scale", Real)
        self._check_number("seed", Integral, -(2**63), 2**64 - 1)
        self._check_number("fps", Real, 0.001)
        self._check_type("extra_args", "a dict", dict)
