"""What `Omni` and `AsyncOmni` have in common: starting, describing and closing a pipeline."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.api.options import Options
from orchestrator.api.stage_params import default_params
from orchestrator.config.load import PipelineSource
from orchestrator.engine.client import EngineClient
from orchestrator.engine.status import WorkerFailure

if TYPE_CHECKING:
    from typing_extensions import Self

OnFailure = Callable[[WorkerFailure], object]


@dataclass(frozen=True)
class StageInfo:
    stage_id: int
    name: str
    stage_type: str
    engine_input_source: list[int]
    final_output: bool
    final_output_type: str | None
    default_sampling_params: Any


class OmniBase:
    def __init__(self, model: PipelineSource | None = None, **kwargs: Any) -> None:
        """Start a pipeline: a bundled name, a YAML file, or a model's name or folder.

        Or write it in Python: a list is `stage_args`, and a dict is the whole file. Stage types and
        hooks may then be functions and classes.
        """
        callback = kwargs.pop("on_failure", None)
        self._engine = Options.parse(model, kwargs).make_engine()
        self._engine.start()
        weakref.finalize(self, self._engine.stop)  # This also runs when the interpreter exits.
        if callback is not None:
            self.on_failure(callback)

    @classmethod
    def from_engine(cls, engine: EngineClient) -> Self:
        """For the server, and not public API: wrap a started engine, which the caller closes."""
        omni = cls.__new__(cls)
        omni._engine = engine
        return omni

    @property
    def stage_list(self) -> list[StageInfo]:
        return [
            StageInfo(
                stage.spec.stage_id,
                stage.spec.name,
                stage.spec.stage_type.text,
                list(stage.spec.engine_input_source),
                stage.spec.final_output,
                stage.output_type if stage.spec.final_output else None,
                default_params(stage),
            )
            for stage in self._engine.info.stages
        ]

    @property
    def num_stages(self) -> int:
        return len(self._engine.info.stages)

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
        return self._engine.status().to_dict()

    def metrics(self) -> dict[str, Any]:
        """Totals and percentiles since the start, peak memory, and the bottleneck."""
        return self._engine.metrics()

    def on_failure(self, callback: OnFailure) -> OnFailure:
        """Have `callback` called, on another thread, whenever a worker dies or is given up."""
        if not callable(callback):
            raise TypeError(f"on_failure takes a function, not {callback!r}")
        self._engine.failure_callbacks.append(callback)
        return callback

    def close(self) -> None:
        """Abort what is in flight, and stop the workers. Calling it again does nothing."""
        self._engine.close()

    shutdown = close  # vLLM-Omni's name.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
