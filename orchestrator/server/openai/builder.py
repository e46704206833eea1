"""Turns one OpenAI request into requests to a pipeline.

A route parses its body into a subclass of `OpenAIRequest`, and makes a `RequestBuilder` for the
output types that it needs. The builder picks the stages that give those types, and hands each
sampling parameter to the stages that it is meant for. `run` then submits one pipeline request for
each prompt and each of `n`, and yields their outputs as `OutputPart`s.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

import msgspec
from starlette.requests import Request

from orchestrator.api.params import OmniDiffusionSamplingParams, SamplingParams
from orchestrator.api.stage_params import params_by_stage
from orchestrator.engine.status import StartedStage
from orchestrator.errors import suggest
from orchestrator.server.capacity import Reservation
from orchestrator.server.errors import client_error, invalid, log
from orchestrator.server.models import Model
from orchestrator.server.openai.parts import Parts, Targets, cannot_serve, interleave, parts_of
from orchestrator.server.payloads.prompts import PromptReader
from orchestrator.server.pipeline_info import PipelineInfo
from orchestrator.server.state import RESERVATION, state_of

MAX_RESULTS = 64
# These set the form of the answer, so they go only to the stage that writes it.
_ANSWER_PARAMS = ("response_format", "tools", "tool_choice", "parallel_tool_calls")
# The API defines these parameters, so they are validated even for a stage that accepts any.
_CHECKED_BY: dict[str, type] = {
    **dict.fromkeys(
        ("temperature", "top_p", "max_tokens", "seed", *_ANSWER_PARAMS), SamplingParams
    ),
    **dict.fromkeys(
        ("num_inference_steps", "guidance_scale", "num_frames"), OmniDiffusionSamplingParams
    ),
}


class OpenAIRequest(msgspec.Struct, kw_only=True):
    """The fields of every route. One that a route does not declare is a sampling parameter."""

    IGNORED: ClassVar[tuple[str, ...]] = ("user", "safety_identifier", "metadata", "service_tier")
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that are refused, unless they have one of these values, which ask for nothing."""

    model: str | None = None
    lora: Any = None
    sampling_params_list: Any = None
    extra: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.IGNORED:
            self.extra.pop(name, None)
        for name, harmless in self.UNSUPPORTED.items():
            if name in self.extra and self.extra.pop(name) not in harmless:
                raise invalid(f"{name} is not supported. Leave it out.", name)


def find_model(
    request: Request, name: str | None, suits: Callable[[PipelineInfo], object]
) -> Model:
    return state_of(request).models.find(name, lambda model: suits(model.info))


class RequestBuilder:
    def __init__(self, request: Request, model: Model, kinds: Sequence[str]) -> None:
        """`kinds` are the output types. A parameter goes to the first whose stages declare it."""
        server = state_of(request)
        self._reservation: Reservation = request.scope[RESERVATION]
        self._timeout = server.settings.timeout
        self._params = {stage: dict[str, Any]() for stage in model.info.stages}
        self.model = model
        self.reader = PromptReader(server.sources, self._reservation.charge)
        self.targets: Targets = {}
        for kind in kinds:
            if not (stages := model.info.finals_giving(kind)):
                gives = dict.fromkeys(str(each.output_type) for each in model.info.finals)
                raise cannot_serve(model.name, f"it gives {' and '.join(gives)}, not {kind}")
            self.targets[kind] = stages[-1:] if stages[-1].output_type else stages

    @classmethod
    def for_output(cls, request: Request, body: OpenAIRequest, kind: str) -> RequestBuilder:
        """For one output type, from the model that the body names or the only one that gives it."""
        model = find_model(request, body.model, lambda info: info.finals_giving(kind))
        return cls(request, model, [kind])

    def stages_for(self, name: str) -> list[StartedStage]:
        """The stages that a sampling parameter goes to.

        These are the stage nearest the output that declares it, earlier stages with the same
        parameter class, and stages that accept any parameter. So an image's `guidance_scale` skips
        the language model that writes its prompt. `seed` goes to every stage that declares it.
        """
        if name in _ANSWER_PARAMS:
            return self._writers_declaring(name)
        info = self.model.info
        paths = [info.upstream(stages) for stages in self.targets.values()]
        all_stages = info.upstream(stage for stages in self.targets.values() for stage in stages)
        found = [stage for stage in all_stages if stage.traits.params_type is None]
        for path in [all_stages] if name == "seed" else paths:
            if declared := [stage for stage in path if name in stage.traits.param_names]:
                nearest = declared[0].traits.params_type
                alike = [stage for stage in declared if stage.traits.params_type == nearest]
                return found + (declared if name == "seed" else alike)
        return found

    def _writers_declaring(self, name: str) -> list[StartedStage]:
        """The stages that may give the text, with their prefill stages, if all declare `name`.

        An earlier language model is left alone: made to call a tool, it would hand on no text.
        """
        writers = self.targets.get("text", [])
        if not all(name in stage.traits.param_names for stage in writers):
            return []
        sources = (self.model.info.stages[at] for stage in writers for at in stage.sources)
        return writers + [stage for stage in sources if stage.is_prefill]

    def declares(self, name: str) -> bool:
        return any(stage.traits.params_type for stage in self.stages_for(name))

    def value_of(self, name: str) -> Any:
        """The parameter's value in the stage nearest the output: as set so far, or its default."""
        stages = sorted(self.stages_for(name), key=lambda stage: stage.traits.params_type is None)
        values = (self._value_in(stage, name) for stage in stages)
        value = next((value for value in values if value is not None), None)
        if not isinstance(value, str | int | float | None):
            raise invalid(f"{name} may not be a {type(value).__name__}.", name)
        return value

    def set_param(self, name: str, value: Any, field: str | None = None) -> None:
        """Sets a sampling parameter, unless it is None. Errors call it `field`, if given."""
        if value is None:
            return
        if not (stages := self.stages_for(name)):
            known = {name for stage in self.model.info.stages for name in stage.traits.param_names}
            hint = "Leave it out." if field or name in known else suggest(name[:80], known)
            if name in _ANSWER_PARAMS:
                hint = (
                    "The stage that gives the answer's text does not declare it. Leave it out, or "
                    "give it to another stage in sampling_params_list."
                )
            field = (field or name)[:80]
            raise invalid(f"The model {self.model.name!r} takes no {field!r} here. {hint}", field)
        if name in _CHECKED_BY:
            with client_error(field or name):
                _CHECKED_BY[name](**{name: value})
        for stage in stages:
            self._params[stage][name] = value

    def hint(self, name: str, value: Any) -> None:
        """Set a parameter that only advises the model, such as `reasoning_effort`.

        The answer is valid without it. So if no stage takes it, the request still runs, and the
        server logs that once for each model and parameter.
        """
        if value is None or self.stages_for(name):
            self.set_param(name, value)
        elif name not in self.model.ignored_hints:
            self.model.ignored_hints.add(name)
            log.warning(
                "The model %r has no use for %s, so it is ignored in this and later requests.",
                self.model.name,
                name,
            )

    async def set_extra_params(self, body: OpenAIRequest) -> None:
        """Sets the fields that the route does not declare, `lora`, and `sampling_params_list`."""
        if "extra_params" in body.extra:
            body.extra["extra_args"] = body.extra.pop("extra_params")
        for name, value in (await self.reader.params(body.extra, "")).items():
            self.set_param(name, value)
        if body.lora is not None:
            for name, value in (await self.reader.lora(body.lora)).items():
                self.set_param(name, value, "lora")
        if body.sampling_params_list is not None:
            given = await self.reader.params(body.sampling_params_list)
            own = params_by_stage(self.model.info.started, given)
            for params, more in zip(self._params.values(), own, strict=True):
                params.update(more)

    async def run(self, given: Sequence[dict[str, Any]], copies: int = 1) -> Parts:
        """Reads the prompts, and returns a generator that runs `copies` of each when iterated."""
        if len(given) * copies > MAX_RESULTS:
            raise invalid(f"One request may ask for {MAX_RESULTS} results, counting n.", "n")
        present = ({key: item for key, item in each.items() if item is not None} for each in given)
        prompts = [await self.reader.prompt(each, self.model.info, "") for each in present]
        self._reservation.multiply(copies)
        if copies > 1 and self.stages_for("seed") and self.value_of("seed") is None:
            self.set_param("seed", secrets.randbits(31))
        streams = [
            self._stream(prompt, at * copies + copy, copy)
            for at, prompt in enumerate(prompts)
            for copy in range(copies)
        ]
        return streams[0] if len(streams) == 1 else interleave(streams)

    async def _stream(self, prompt: Any, index: int, copy: int) -> Parts:
        typed = all(stages[0].output_type for stages in self.targets.values())
        outputs = self.model.awake().generate(
            prompt,
            sampling_params_list=[
                self._params_for_copy(stage, copy) for stage in self.model.info.stages
            ],
            output_modalities=list(self.targets) if typed else None,
            timeout=self._timeout,
        )
        async with (
            aclosing(outputs),
            aclosing(parts_of(outputs, self.targets, index, self.model.name)) as parts,
        ):
            async for part in parts:
                yield part

    def _value_in(self, stage: StartedStage, name: str) -> Any:
        return self._params[stage].get(name, stage.spec.default_sampling_params.get(name))

    def _params_for_copy(self, stage: StartedStage, copy: int) -> dict[str, Any]:
        """Copy i gets `seed + i`, wherever the seed was set, so that the copies differ."""
        params = self._params[stage]
        seed = self._value_in(stage, "seed")
        return {**params, "seed": seed + copy} if copy and type(seed) is int else params
