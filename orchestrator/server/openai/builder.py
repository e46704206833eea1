"""One OpenAI request as requests to a pipeline: who takes its fields, and whose output answers."""

from __future__ import annotations

import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from starlette.requests import Request

from orchestrator.api.params import OmniDiffusionSamplingParams, SamplingParams
from orchestrator.errors import InvalidRequest, suggest
from orchestrator.server.capacity import Reservation
from orchestrator.server.errors import invalid, log
from orchestrator.server.http.body import Fields
from orchestrator.server.models import Model
from orchestrator.server.openai.parts import Part, Targets, cannot_serve, interleave, parts_of
from orchestrator.server.pipeline_info import PipelineInfo, StageInfo
from orchestrator.server.state import RESERVATION, reader_of, state_of

MOST_COPIES = 64
_ABOUT_THE_CALLER = ("user", "safety_identifier", "metadata", "service_tier")
# The API gives these a meaning, so they are checked even for a stage that takes anything.
_CHECKED_BY: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "max_tokens", "seed"), SamplingParams),
    **dict.fromkeys(
        ("num_inference_steps", "guidance_scale", "num_frames"), OmniDiffusionSamplingParams
    ),
}


def find_model(request: Request, fields: Fields, suits: Callable[[PipelineInfo], object]) -> Model:
    name = fields.take("model", str, None)
    return state_of(request).models.find(name, lambda model: suits(model.info))


class RequestBuilder:
    def __init__(self, request: Request, model: Model, kinds: Sequence[str]) -> None:
        """For outputs of these types. The first type's stages get the first pick of the fields."""
        self.model = model
        self.reader = reader_of(request)
        self.targets: Targets = {}
        self._reservation: Reservation = request.scope[RESERVATION]
        self._timeout = state_of(request).settings.timeout
        self._params: list[dict[str, Any]] = [{} for _ in model.info.stages]
        for kind in kinds:
            if not (stages := model.info.finals_giving(kind)):
                gives = " and ".join(dict.fromkeys(str(each.kind) for each in model.info.finals))
                raise cannot_serve(model.name, f"it gives {gives}, not {kind}")
            self.targets[kind] = stages[-1:] if stages[-1].kind else stages

    @classmethod
    def of(cls, request: Request, fields: Fields, kind: str) -> RequestBuilder:
        """For outputs of one type, from the model that the fields name or that gives it."""
        return cls(
            request, find_model(request, fields, lambda info: info.finals_giving(kind)), [kind]
        )

    def stages_for(self, name: str) -> list[StageInfo]:
        """The stages that a field is for.

        They are the nearest to the answer that declares it, those before it of the same type, and
        any that take all. So `guidance_scale` for a picture passes by the writer of its prompt.
        """
        info = self.model.info
        paths = [info.upstream(stages) for stages in self.targets.values()]
        everyone = info.upstream(stage for stages in self.targets.values() for stage in stages)
        found = [stage for stage in everyone if stage.params_type is None]
        for path in [everyone] if name == "seed" else paths:
            if declared := [stage for stage in path if name in stage.param_names]:
                first = declared[0].params_type
                return found + [s for s in declared if s.params_type == first or name == "seed"]
        return found

    def declares(self, name: str) -> bool:
        return any(stage.params_type for stage in self.stages_for(name))

    def value_of(self, name: str) -> Any:
        """What the nearest stage will have for this parameter, if we can know."""
        stages_for = sorted(self.stages_for(name), key=lambda stage: stage.params_type is None)
        values = ((stage.defaults | self._params[stage.position]).get(name) for stage in stages_for)
        value = next((value for value in values if value is not None), None)
        if not isinstance(value, str | int | float | None):
            raise invalid(f"{name} may not be a {type(value).__name__}.", name)
        return value

    def give(self, name: str, value: Any, field: str | None = None) -> None:
        """Set a sampling parameter, unless the value is None. `field` is the client's word."""
        if value is None:
            return
        if not (stages_for := self.stages_for(name)):
            known = {name for stage in self.model.info.stages for name in stage.param_names}
            hint = "Leave it out." if field or name in known else suggest(name[:80], known)
            field = (field or name)[:80]
            raise invalid(f"The model {self.model.name!r} takes no {field!r} here. {hint}", field)
        if name in _CHECKED_BY:
            try:
                _CHECKED_BY[name](**{name: value})
            except InvalidRequest as error:
                raise invalid(str(error), field or name) from None
        for stage in stages_for:
            self._params[stage.position][name] = value

    def hint(self, name: str, value: Any) -> None:
        """Set a parameter that only advises the model, such as `reasoning_effort`.

        The answer is valid without it. So if no stage takes it, the request still runs, and the
        server logs that once for each model and parameter.
        """
        if value is None or self.stages_for(name):
            self.give(name, value)
        elif name not in self.model.ignored_hints:
            self.model.ignored_hints.add(name)
            log.warning(
                "The model %r has no use for %s, so it is ignored in this and later requests.",
                self.model.name,
                name,
            )

    async def give_rest(self, fields: Fields) -> None:
        """Each field that the route has not taken is a sampling parameter."""
        fields.drop(*_ABOUT_THE_CALLER)
        lora = fields.take("lora", Any, None)
        listed = fields.take("sampling_params_list", Any, None)
        rest = fields.rest()
        if "extra_params" in rest:
            rest["extra_args"] = rest.pop("extra_params")
        for name, value in (await self.reader.params(rest, "")).items():
            self.give(name, value)
        for name, value in ({} if lora is None else await self.reader.lora(lora)).items():
            self.give(name, value, "lora")
        if listed is not None:
            own = self.model.by_stage(await self.reader.params(listed))
            self._params = [given | more for given, more in zip(self._params, own, strict=True)]

    async def prompt(self, given: dict[str, Any]) -> Any:
        present = {key: value for key, value in given.items() if value is not None}
        return await self.reader.prompt(present, self.model.info, "")

    def run(self, prompts: Sequence[Any], copies: int = 1) -> AsyncGenerator[Part, None]:
        """The outputs as they come, for `copies` of each prompt, numbered in that order."""
        if len(prompts) * copies > MOST_COPIES:
            raise invalid(f"One request may ask for {MOST_COPIES} results, counting n.", "n")
        self._reservation.multiply(copies)
        if copies > 1 and self.stages_for("seed") and self.value_of("seed") is None:
            self.give("seed", secrets.randbits(31))
        streams = [
            self._stream(prompt, at * copies + copy, copy)
            for at, prompt in enumerate(prompts)
            for copy in range(copies)
        ]
        return streams[0] if len(streams) == 1 else interleave(streams)

    async def _stream(self, prompt: Any, index: int, copy: int) -> AsyncGenerator[Part, None]:
        typed = all(stages[0].kind for stages in self.targets.values())
        outputs = self.model.awake().generate(
            prompt,
            sampling_params_list=[self._of_copy(stage, copy) for stage in self.model.info.stages],
            output_modalities=list(self.targets) if typed else None,
            timeout=self._timeout,
        )
        async with (
            aclosing(outputs),
            aclosing(parts_of(outputs, self.targets, index, self.model.name)) as parts,
        ):
            async for part in parts:
                yield part

    def _of_copy(self, stage: StageInfo, copy: int) -> dict[str, Any]:
        """Copy i has `seed + i`, wherever the seed was set, or all would be alike."""
        params = self._params[stage.position]
        seed = params.get("seed", stage.defaults.get("seed"))
        return {**params, "seed": seed + copy} if copy and type(seed) is int else params
