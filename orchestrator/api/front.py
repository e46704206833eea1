"""What `Omni` and `AsyncOmni` share: the engine's life, and what can be asked of it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from orchestrator.api.options import Options
from orchestrator.api.sampling import ParamSorter
from orchestrator.config.graph import ConnectorSpec
from orchestrator.connectors.writers import writer_for
from orchestrator.engine.loop import Engine
from orchestrator.engine.workers.failures import WorkerFailure, log
from orchestrator.errors import EngineDeadError, InvalidRequest, OmniError
from orchestrator.media.admission import InputMedia, check_media, read_by_any
from orchestrator.metrics.memory.plan import check_memory
from orchestrator.metrics.monitor import Monitor

if TYPE_CHECKING:
    from typing_extensions import Self

OnFailure = Callable[[WorkerFailure], object]
OnEngine = Callable[[Engine], object]


@dataclass(frozen=True)
class StageInfo:
    stage_id: int
    name: str
    stage_type: str
    engine_input_source: list[int]
    final_output: bool
    final_output_type: str | None
    default_sampling_params: Any


class Front:
    def __init__(self, model: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        """Start a pipeline: a bundled name, a YAML file, or a model's name or folder."""
        callback = kwargs.pop("on_failure", None)
        self._start(Options.parse(model, kwargs))
        if callback is not None:
            self.on_failure(callback)

    @classmethod
    def _from_options(cls, options: Options, on_engine: OnEngine | None = None) -> Self:
        """`on_engine` gets the engine before it starts, to watch that or to end it."""
        front = cls.__new__(cls)
        front._start(options, on_engine)
        return front

    def _start(self, options: Options, on_engine: OnEngine | None = None) -> None:
        placement = options.place()
        for warning in placement.warnings:
            log.warning("%s", warning)
        check_memory(options.pipeline, placement)
        engine = self._engine = Engine(options.setup(placement))
        if on_engine is not None:
            on_engine(engine)
        engine.start()
        weakref.finalize(self, engine.close)  # Also at the interpreter's exit.
        pipeline, loader = engine.startup.pipeline, engine.startup.loader
        self._options = options
        self._placement = placement
        self._monitor = Monitor(engine)
        self._stages = pipeline.stages
        self._types = [
            spec.final_output_type or loader.output_types[spec.stage_id] for spec in self._stages
        ]
        self._sorter = ParamSorter(self._stages, loader.traits)
        first = [loader.traits[s.stage_id] for s in self._stages if not s.engine_input_source]
        self._first_listens = any(traits.listens for traits in first)
        self._only_listens = self._first_listens and len(first) == len(self._stages)
        self._first_converses = any(traits.params_type == "SamplingParams" for traits in first)
        spec = ConnectorSpec(threshold=pipeline.shm_threshold_bytes)
        self._connector = writer_for(spec, engine.lend)
        self._plans: dict[frozenset[str] | None, tuple[int, ...]] = {}
        self._call_names = map(f"{os.urandom(4).hex()}-{{}}".format, count())

    @property
    def stage_list(self) -> list[StageInfo]:
        return [
            StageInfo(
                spec.stage_id,
                spec.name,
                spec.stage_type.text,
                list(spec.engine_input_source),
                spec.final_output,
                self._types[position] if spec.final_output else None,
                self._sorter.defaults(position),
            )
            for position, spec in enumerate(self._stages)
        ]

    @property
    def num_stages(self) -> int:
        return len(self._stages)

    @property
    def default_sampling_params_list(self) -> list[Any]:
        """The pipeline file's parameters, as new objects to change and pass to `generate`."""
        return [stage.default_sampling_params for stage in self.stage_list]

    @property
    def output_modalities(self) -> list[str | None]:
        """Each stage's final output type; None where it is not final, or the value decides."""
        return [stage.final_output_type for stage in self.stage_list]

    def status(self) -> dict[str, Any]:
        """What is in flight, and the state of each worker."""
        return self._engine.call(self._engine.status)

    def metrics(self) -> dict[str, Any]:
        """Totals and percentiles since the start, peak memory, and the bottleneck."""
        return self._monitor.snapshot()

    def on_failure(self, callback: OnFailure) -> OnFailure:
        """Have `callback` called, on another thread, whenever a worker dies or is given up."""
        if not callable(callback):
            raise TypeError(f"on_failure takes a function, not {callback!r}")
        self._engine.notifier.callbacks.append(callback)
        return callback

    def close(self) -> None:
        """Abort what is in flight, and stop the workers. Calling it again does nothing."""
        try:
            self._monitor.take_last_look()
        finally:
            self._engine.close()

    shutdown = close  # vLLM-Omni's name.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _abort(self, request_id: str | Iterable[str]) -> None:
        many = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        ids = list(request_id) if many else [request_id]
        if not all(isinstance(each, str) for each in ids):
            raise InvalidRequest(f"abort takes a request's id or a list of ids, not {request_id!r}")
        scheduler = self._engine.scheduler
        self._engine.act(lambda: [*map(scheduler.abort_id, ids)])  # type: ignore[arg-type]

    def _check_awake(self) -> None:
        self._engine.check_open()
        if self._engine.controller.sleep.sleeping:
            raise OmniError("the pipeline is asleep. Call wake_up() first.")

    def _check_health(self) -> None:
        self._engine.check_open()
        stages = zip(
            self._stages, self._engine.call(self._engine.scheduler.snapshot).stages, strict=True
        )
        if reasons := [f"{s.label}: {each.unavailable}" for s, each in stages if each.unavailable]:
            raise EngineDeadError("\n".join(reasons))

    def _input_media(self) -> InputMedia:
        return read_by_any(self._engine.startup.loader.input_media.values())

    def _check_media(self, kinds: list[str], finals: tuple[int, ...]) -> None:
        """Refuse a prompt's media unless a stage that runs for it reads them."""
        check_media(kinds, self._input_media())
        by_stage = self._engine.startup.loader.input_media
        needed = [self._stages[position].stage_id for position in finals]
        sources = {spec.stage_id: spec.engine_input_source for spec in self._stages}
        for stage_id in needed:
            needed += [each for each in sources[stage_id] if each not in needed]
        running = [by_stage[stage_id] for stage_id in needed if stage_id in by_stage]
        check_media(kinds, read_by_any(running), "the part of this pipeline that modalities chose")

    def _finals_for(self, modalities: Any) -> tuple[int, ...]:
        wanted = None
        if modalities is not None:
            names = [modalities] if isinstance(modalities, str) else modalities
            if not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
                raise InvalidRequest(f"modalities must be a list such as ['text'], not {names!r}")
            wanted = frozenset(names)
        if (plan := self._plans.get(wanted)) is None:
            plan = self._plans[wanted] = tuple(self._finals(wanted))
        return plan

    def _finals(self, wanted: frozenset[str] | None) -> list[int]:
        finals = [position for position, spec in enumerate(self._stages) if spec.final_output]
        if wanted is None:
            return finals
        offered = sorted({kind for position in finals if (kind := self._types[position])})
        if not wanted or wanted.difference(offered):
            hint = f"Choose from: {', '.join(offered)}. " if offered else ""
            if any(self._types[position] is None for position in finals):
                hint += "Give each final stage a final_output_type, to be able to choose it."
            missing = ", ".join(sorted(wanted.difference(offered))) or "an empty list"
            raise InvalidRequest(f"modalities: no final stage gives {missing}. {hint}".rstrip())
        return [position for position in finals if self._types[position] in wanted]
